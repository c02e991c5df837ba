"""The forms that users' files come in. `keras_attn.text.readers` chooses among them."""
