"""Finding the padding mask that a step of someone else's model has dropped."""
