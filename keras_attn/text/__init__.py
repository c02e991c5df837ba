"""Strings to ids: the tokenizer, sentences, and batches grouped by length."""
