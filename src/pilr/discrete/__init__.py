"""Equations, conditions and measurements as terms: rows on a basis, with their Jacobians."""
