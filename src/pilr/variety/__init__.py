"""An equation on a basis: assembly, dimension, sampling and stepping."""

from pilr.variety.core import Variety
from pilr.variety.dimension import Dimension

__all__ = ["Dimension", "Variety"]
