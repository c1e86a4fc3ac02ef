"""Rows on a grid: their stencils, their levels and modes, and the same rows on another grid."""
