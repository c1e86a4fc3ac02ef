"""What a finished fit can be asked: errors, bands, intervals and forecasts."""
