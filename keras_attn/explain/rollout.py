"""The weights of a stack of self-attention layers, followed from the first to the last."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.explain.views import checked_weights


def attention_rollout(weights: Any) -> np.ndarray:
    """How much of each input step reaches each output of the last layer (Abnar and Zuidema 2020).

        rollout = A_L ... A_1,  A_l = (mean of layer l's heads + I) / 2

    Args:
        weights: The self-attention of each layer, from first to last, as `(batch, heads, steps,
            steps)` or `(batch, steps, steps)`: a list, or the dict of `attention_weights`. Weights
            that are not square, such as a pooling's, are skipped.

    Returns:
        `(batch, steps, steps)`, outputs by inputs. A row sums to 1, or to 0 if it was masked.

    Example:
        >>> keras_attn.attention_rollout([np.full((1, 2, 2), 0.5)]).tolist()
        [[[0.75, 0.25], [0.25, 0.75]]]
    """
    layers = square_layers(weights, ranks=(3, 4))
    if len({(len(x), x.shape[-1]) for x in layers.values()}) > 1:
        shapes = {key: x.shape for key, x in layers.items()}
        raise ValueError(
            "A rollout follows one stack, but these layers differ in their rows or steps. Pass a "
            f"list of one stack's weights. Received: shapes {shapes}"
        )
    stack = [checked_weights(x if x.ndim == 4 else x[:, None]) for x in layers.values()]
    return rollout(stack) * np.expand_dims(stack[-1].any(axis=(1, 3)), -1)


def square_layers(weights: Any, ranks: tuple[int, ...]) -> dict[Any, np.ndarray]:
    """The entries that can be self-attention. That of a block with a memory is its first."""
    if not isinstance(weights, Mapping):
        weights = dict(enumerate(weights if isinstance(weights, list | tuple) else [weights]))
    found, shapes = {}, {}
    for key, entry in weights.items():
        is_pair = isinstance(entry, tuple) and len(entry) == 2
        parts = keras.tree.flatten(entry[0] if is_pair else entry)
        for number, layer in enumerate(parts):
            name = (key, number) if parts[1:] else key
            shape = tuple(getattr(layer, "shape", ()))
            shapes[name if shape else key] = shape
            if len(shape) in ((4,) if is_pair else ranks) and shape[-1] == shape[-2]:
                found[name] = ops.convert_to_numpy(layer)
    if not found:
        raise ValueError(
            "`weights` must hold self-attention, (batch, heads, steps, steps) for each layer. "
            f"`explain_model` draws any other. Received: shapes {shapes}"
        )
    return found


def rollout(stack: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Of each layer's `(..., heads, steps, steps)`. The identity is the residual connection."""
    steps = ((x.mean(axis=-3) + np.eye(x.shape[-1], dtype=x.dtype)) / 2 for x in stack)
    return functools.reduce(lambda below, layer: layer @ below, steps)
