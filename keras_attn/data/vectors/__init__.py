"""Pretrained word vectors, from a file or a Hugging Face model."""

from keras_attn.data.vectors.model_embeddings import read_embedding
from keras_attn.data.vectors.vector_files import read_vector_file

__all__ = ["read_embedding", "read_vector_file"]
