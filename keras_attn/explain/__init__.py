"""Any model's attention and what decided its answer: reading, showing and testing them."""
