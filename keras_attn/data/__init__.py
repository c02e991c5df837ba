"""Files to rows: readers, named corpora and word vectors."""
