"""The forms that users' files come in. `keras_attn.data.readers` chooses among them."""
