from keras_attn.data.vectors import read_vector_file  # noqa: F401
