"""The warnings and errors that are particular to pilr."""


class AmbiguousRankWarning(UserWarning):
    """The singular values show no clear gap, so a rank or dimension is in doubt."""


class AccuracyWarning(UserWarning):
    """A result is less accurate, or less determined, than it looks."""


class StabilityWarning(UserWarning):
    """A stepped scheme amplifies errors that the equation itself would not."""


class InconsistentError(ValueError):
    """No coefficients satisfy all the constraints."""
