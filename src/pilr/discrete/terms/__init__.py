"""Terms: rows with their Jacobians. Equations, conditions and measurements are all terms."""

from pilr.discrete.terms.term import FormTerm, Integration, Term

__all__ = ["FormTerm", "Integration", "Term"]
