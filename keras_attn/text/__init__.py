"""Users' files, named corpora, the tokenizer, and batches grouped by length."""
