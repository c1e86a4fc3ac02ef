"""The paper's experiments, through the public interface alone."""

from pilr.paper.experiments import EXPERIMENTS
from pilr.paper.protocol import run

__all__ = ["EXPERIMENTS", "run"]
