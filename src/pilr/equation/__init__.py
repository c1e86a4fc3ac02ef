"""How an equation is stated, and its translation to a pointwise function. The only user of SymPy."""

from pilr.equation.integral import Integral
from pilr.equation.matern import Matern
from pilr.equation.perrun import PerRun
from pilr.equation.statement import Condition, Equation, Unknown, UnknownField

__all__ = ["Condition", "Equation", "Integral", "Matern", "PerRun", "Unknown", "UnknownField"]
