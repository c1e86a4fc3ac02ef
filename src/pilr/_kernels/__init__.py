"""Numba kernels for tabulation and stencils. None depends on an equation, so each compiles once."""
