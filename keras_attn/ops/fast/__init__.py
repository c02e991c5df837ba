"""Other ways to the result of `ops.attention.attend`. `paths` chooses among them."""
