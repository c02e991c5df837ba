"""Pretrained word vectors, from a file or a Hugging Face model."""
