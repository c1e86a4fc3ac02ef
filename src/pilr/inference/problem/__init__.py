"""Runs, each with a forward model and its readings. It knows no optimiser."""
