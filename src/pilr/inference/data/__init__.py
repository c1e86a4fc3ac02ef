"""The readings, their noise and their units."""
