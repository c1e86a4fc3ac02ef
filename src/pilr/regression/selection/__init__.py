"""Choosing the terms of an equation by their evidence."""

from pilr.regression.selection.terms import select_terms

__all__ = ["select_terms"]
