"""The three forms in which a route joins a prior to the data: a `basis`, a `kernel` matrix, or a `triangle`."""
