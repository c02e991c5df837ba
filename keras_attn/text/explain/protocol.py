"""The attention of the text models, sorted by what it means. Every array is batch-first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class ClassifierMaps(NamedTuple):
    """The attention of a classifier.

    Attributes:
        tokens: The weight that the decision gives each token: the shape of the ids, with or
            without an axis of rows after the batch.
        row_name: What a row is, such as "hop".
        encoder: Each layer's `(batch, heads, steps, steps)` self-attention, from the first.
    """

    tokens: np.ndarray
    row_name: str = ""
    encoder: Sequence[np.ndarray] = ()


class TranslatorMaps(NamedTuple):
    """The attention of a translator: each layer's `(batch, heads, queries, keys)`, from the first.

    Attributes:
        alignment: From the target to the source.
        encoder, decoder: Self-attention in the source, and in the target so far.
    """

    alignment: Sequence[np.ndarray]
    encoder: Sequence[np.ndarray] = ()
    decoder: Sequence[np.ndarray] = ()
