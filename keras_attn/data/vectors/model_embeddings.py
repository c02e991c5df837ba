from keras_attn.data.vectors import read_embedding  # noqa: F401
