"""Sublayers that are not attention, and the built-in scores."""
