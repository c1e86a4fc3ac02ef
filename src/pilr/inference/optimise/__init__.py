"""Levenberg-Marquardt, and the loop of tuning and reweighting around it."""
