"""`model.explain`: a text model's rows, a batch at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_attn.explain.explanation import Explanation, Explanations
from keras_attn.text.batches import sorted_batches

_BATCH_TOKENS = 2000  # Small, since every head's whole matrix is kept.


def explain(
    explain_batch: Callable, texts: list[str], inputs: Any, lengths: np.ndarray
) -> Explanations:
    """Run `explain_batch(texts, batch)` over the encoded `inputs` of `texts`."""
    found: dict[int, Explanation] = {}
    for batch, rows in batches(inputs, lengths):
        explained = explain_batch([texts[row] for row in rows], batch)
        found.update(zip(rows, explained, strict=True))
    return Explanations(found[row] for row in range(len(texts)))


def batches(inputs: Any, lengths: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Right-padded batches of rows of similar length, each with its rows' numbers."""
    return sorted_batches(inputs, lengths, max_rows=128, max_tokens=_BATCH_TOKENS)
