"""Windows that follow a chaotic solution, and their joining."""
