"""The Gauss-Newton Hessian, and steps under it."""
