"""What a fit checks about itself."""
