"""Sinusoids, rotary angles and ALiBi, computed in at least float32."""

import numpy as np
from keras import ops

from keras_attn.ops.tensors import Tensor, dtype_of, wide_dtype

BASE = 10000.0


def _angles(positions: Tensor, width: int, dtype: str, base: float = BASE) -> Tensor:
    """`p / base^(2i / width)` for each position p and each pair of features i."""
    dtype = wide_dtype(dtype)
    rates = ops.convert_to_tensor(base ** (-np.arange(0, width, 2) / width), dtype)
    return ops.expand_dims(ops.cast(positions, dtype), -1) * rates


def sinusoids(positions: Tensor, width: int, dtype: str) -> Tensor:
    """`(batch, steps)` positions to `(batch, steps, width)`: sine, cosine, sine, ..."""
    angles = _angles(positions, width, dtype)
    pairs = ops.stack([ops.sin(angles), ops.cos(angles)], axis=-1)
    interleaved = ops.reshape(pairs, (*ops.shape(positions), 2 * angles.shape[-1]))
    return ops.cast(interleaved[..., :width], dtype)


def rotate(x: Tensor, positions: Tensor, base: float = BASE) -> Tensor:
    """Turn feature i of each head's first half with feature i of its second (Su et al. 2021).

    Args:
        x: `(batch, heads, steps, width)`, with an even width.
        positions: `(batch, steps)`.
    """
    dtype = dtype_of(x)
    angles = ops.expand_dims(_angles(positions, x.shape[-1], dtype, base), 1)
    sin, cos = ops.cast(ops.sin(angles), dtype), ops.cast(ops.cos(angles), dtype)
    first, second = ops.split(x, 2, axis=-1)
    return ops.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def alibi(distances: Tensor, heads: int, dtype: str) -> Tensor:
    """`(n,)` distances to `(n, heads)`: `-slope · |distance|` (Press et al. 2022)."""
    below = 2 ** (heads.bit_length() - 1)  # The slopes are made for a power of two.
    powers = np.concatenate([np.arange(1, below + 1), np.arange(heads - below) + 0.5])
    slopes = ops.convert_to_tensor(2 ** (-8 * powers / below), wide_dtype(dtype))
    return -slopes * ops.expand_dims(ops.cast(ops.abs(distances), wide_dtype(dtype)), 1)
