"""Fits in all the coefficients w, under the smoothness norm or none, on the routes of `linalg`."""
