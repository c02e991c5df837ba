"""Reading attention weights out of any model, showing them, and testing them by deletion."""
