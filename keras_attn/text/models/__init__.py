"""Whole text models, their training defaults, and beam search."""
