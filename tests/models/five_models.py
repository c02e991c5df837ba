"""The five text models, as small as they come, and one batch for each."""

import functools

import keras
import numpy as np

import keras_attn as ka

TEXTS = ["good food", "the food was bad", "food"]


@functools.cache
def tokenizer():
    return ka.Tokenizer.train(TEXTS)


def make(name, labels=(1, 2, 3), **options):
    keras.utils.set_random_seed(0)
    options = {"width": 8, "dropout": 0, **options}
    if name == "transformer":
        return ka.TransformerTranslator(tokenizer(), num_layers=1, ff_dim=4, **options)
    if name == "recurrent":
        return ka.RecurrentTranslator(tokenizer(), units=4, **options)
    kind, own = {
        "text": (ka.TextClassifier, {}),
        "document": (ka.DocumentClassifier, {"sentence_dropout": 0}),
        "aspect": (ka.AspectClassifier, {"episodes": 1}),
    }[name]
    return kind(tokenizer(), labels, units=4, token_dropout=0, **own, **options)


def batch(name):
    """Three rows of three steps, so that a mix-up of the two axes passes in silence."""
    ids = np.array([[270, 271, 3], [265, 3, 0], [272, 266, 3]], "int32")
    if name in ("transformer", "recurrent"):
        return (ids, np.where(ids, np.roll(ids, 1, axis=0) | 1, 0).astype("int32")), ids
    inputs = {"document": ids[:, None], "aspect": (ids, np.eye(3, dtype="int32")[[0, 0, 1]])}
    return inputs.get(name, ids), np.arange(3)
