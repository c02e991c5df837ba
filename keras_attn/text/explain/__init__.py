"""How the text models show themselves to `keras_attn.explain`."""
