"""`model.explain`: a text model's rows, a batch at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_attn.explain import classification, translation
from keras_attn.explain.explanation import Explanation, Explanations
from keras_attn.models.translator import Translator
from keras_attn.text.batches import sorted_batches

_BATCH_TOKENS = 2000  # Small, since every head's whole matrix is kept.


def explain(
    model: Any, texts: list[str], inputs: Any, lengths: np.ndarray, *options: Any
) -> Explanations:
    """Explain the encoded `inputs` of `texts`. `options` are those of a translator's search."""
    kind = translation if isinstance(model, Translator) else classification
    found: dict[int, Explanation] = {}
    for batch, rows in batches(inputs, lengths):
        explained = kind.explain_batch(model, [texts[row] for row in rows], batch, *options)
        found.update(zip(rows, explained, strict=True))
    return Explanations(found[row] for row in range(len(texts)))


def batches(inputs: Any, lengths: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Right-padded batches of rows of similar length, each with its rows' numbers."""
    return sorted_batches(inputs, lengths, max_rows=128, max_tokens=_BATCH_TOKENS)
