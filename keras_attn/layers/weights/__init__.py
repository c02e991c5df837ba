"""Weights by name, and Keras's layers brought in."""
