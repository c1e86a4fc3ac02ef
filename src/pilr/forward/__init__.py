"""A stepped PDE as a map from its unknowns and free values to its solution, with the tangent and the adjoint."""
