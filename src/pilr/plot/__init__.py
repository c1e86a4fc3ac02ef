"""Pictures. Each function draws on the matplotlib axes that it is given, or on new ones, and returns them."""

from pilr.plot.fitted import fit, fits, slices
from pilr.plot.questions import profile, residuals, unknown
from pilr.plot.theory import errors, singular_values

__all__ = ["errors", "fit", "fits", "profile", "residuals", "singular_values", "slices", "unknown"]
