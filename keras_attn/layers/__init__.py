"""The layers, one mechanism a module. `keras_attn` itself exports their names."""
