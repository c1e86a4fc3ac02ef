"""What a statement holds beside its text: known functions, logged inputs, laws and unknowns."""
