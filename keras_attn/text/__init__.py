"""The text models and what only they need: tokenizers, batches, training and serving."""
