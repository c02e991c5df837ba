"""The weights of a stack of layers, for one text."""

import functools
from collections.abc import Sequence

import numpy as np

from keras_attn.explain.views import Matrices
from keras_attn.explain.words import Word, word_matrix


def unpadded(layers: Sequence[np.ndarray], row: int, queries: int, keys: int) -> np.ndarray:
    """One row of each layer's right-padded batch, as `(layers, heads, queries, keys)`."""
    return np.stack([layer[row, :, :queries, :keys] for layer in layers]).astype("float32")


def rollout(stack: np.ndarray) -> np.ndarray:
    """How much of each input reaches each output of the last layer (Abnar and Zuidema 2020).

        rollout = A_L ... A_1,  A_l = (mean of layer l's heads + I) / 2

    The identity stands for the residual connection.
    """
    steps = (stack.mean(axis=1) + np.eye(stack.shape[-1], dtype=stack.dtype)) / 2
    return functools.reduce(lambda below, layer: layer @ below, steps)


def self_attention_view(title: str, stack: np.ndarray, words: list[Word]) -> Matrices:
    """The layers and heads by word. Rollout is taken over the pieces, as the model mixes them."""
    texts = [word.text for word in words]
    rolled = word_matrix(rollout(stack), words, words) if len(stack) > 1 else None
    return Matrices(title, texts, texts, word_matrix(stack, words, words), rolled, folded=True)
