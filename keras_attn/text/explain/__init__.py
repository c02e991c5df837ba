"""The former names of what is in `keras_attn.text.explaining`."""
