"""Numba's kernels for tabulation and Adam, and the tapes and stencil tables that they share with cpp/.

No kernel depends on an equation, so each compiles once.
"""
