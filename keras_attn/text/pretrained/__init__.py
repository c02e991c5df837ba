"""Hugging Face checkpoints as this library's layers."""
