"""What a text model refuses, or warns of."""

import warnings
from collections.abc import Sized
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.ops.tensors import dtype_of
from keras_attn.text.inputs import as_sample_weights
from keras_attn.text.tokenizer import Tokenizer


class NoEffect(UserWarning):
    """An option was given that the rest of the model's options leave unused."""


def size_if_used(name: str, value: int | None, default: int, unused_with: str | None) -> int:
    """An option's size, with a warning if it was given though another option leaves it unused."""
    if value is not None and unused_with:
        warnings.warn(f"`{name}` has no effect with {unused_with}. Leave it out.", NoEffect, 3)
    return checks.size(name, default if value is None else value)


def own_tokenizer(tokenizer: Any) -> Tokenizer:
    """Refuse anything else, a pretrained encoder's too."""
    if not isinstance(tokenizer, Tokenizer):
        raise ValueError(
            "`tokenizer` must be a `keras_attn.Tokenizer`, as from `Tokenizer.train(texts)`. "
            f"Received: a {type(tokenizer).__name__}"
        )
    return tokenizer


def check_ids(ids: Any) -> None:
    """Refuse strings in the place of token ids."""
    if _holds_strings(ids):
        raise ValueError(
            "A text model's `call` takes token ids, but got strings. Train on "
            "`model.dataset(...)`, and predict with `model.classify` or `model.translate`."
        )


def _holds_strings(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        x = x.flat[:1].tolist()
    if isinstance(x, list | tuple):
        return bool(x) and _holds_strings(x[0])
    if ops.is_tensor(x) or keras.backend.is_keras_tensor(x):
        return dtype_of(x) == "string"
    return isinstance(x, str | bytes) or hasattr(x, "str")  # A pandas column of strings has it.


def check_paired(**columns: Sized) -> None:
    """Refuse columns of different lengths."""
    if len({len(column) for column in columns.values()}) > 1:
        counts = " and ".join(f"{len(column):,} {name}" for name, column in columns.items())
        raise ValueError(f"Each row needs one of each, but there are {counts}.")


def check_rows(**columns: Sized) -> None:
    """Refuse a dataset of no rows, or of columns of different lengths."""
    check_paired(**columns)
    for name, column in columns.items():
        if not len(column):
            raise ValueError(f"`{name}` is empty. A dataset needs at least one row.")


def weights_part(sample_weight: Any, rows: Sized) -> tuple[np.ndarray, ...]:
    """What follows the targets in a dataset of `rows`: their weights, or nothing."""
    if sample_weight is None:
        return ()
    weights = as_sample_weights(sample_weight)
    check_paired(texts=rows, sample_weight=weights)
    return (weights,)
