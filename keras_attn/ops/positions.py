"""Sinusoids, rotary angles and ALiBi, computed in at least float32."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_attn.ops import backend
from keras_attn.ops.tensors import Tensor, dtype_of, shape_of, wide_dtype

BASE = 10000.0


def _angles(positions: Sequence[Tensor], width: int, dtype: str, base: float = BASE) -> Tensor:
    """`p / base^(2i / width)` for each pair of features i. A grid's axes share the pairs out."""
    dtype, angles, pairs = wide_dtype(dtype), [], (width + 1) // 2
    if pairs < len(positions):
        raise ValueError(
            f"Positions along {len(positions)} axes need {2 * len(positions)} features, but there "
            f'are {width}. Use more, or pass `grid_positions="flat"`.'
        )
    for own, p in zip(np.array_split(np.arange(pairs), len(positions)), positions, strict=True):
        share = width if len(positions) == 1 else 2 * len(own)
        rates = ops.convert_to_tensor(base ** (-np.arange(0, share, 2) / share), dtype)
        angles.append(ops.expand_dims(ops.cast(p, dtype), -1) * rates)
    return angles[0] if len(angles) == 1 else ops.concatenate(angles, axis=-1)


def sinusoids(positions: Tensor | Sequence[Tensor], width: int, dtype: str) -> Tensor:
    """`(batch, steps)` positions, or those along each axis, to sine, cosine, sine and so on."""
    positions = positions if isinstance(positions, list | tuple) else [positions]
    angles = _angles(positions, width, dtype)
    pairs = ops.stack([ops.sin(angles), ops.cos(angles)], axis=-1)
    interleaved = ops.reshape(pairs, (*shape_of(positions[0]), 2 * angles.shape[-1]))
    return ops.cast(interleaved[..., :width], dtype)


def rotate(x: Tensor, positions: Sequence[Tensor], width: int, base: float = BASE) -> Tensor:
    """Turn feature i of each head with feature `i + width / 2` (Su et al. 2021).

    Args:
        x: `(batch, heads, steps, features)`. Those past the even `width` stay as they are.
        positions: `(batch, steps)` along each axis.
    """
    dtype, left = dtype_of(x), x.shape[-1] - width
    angles = ops.expand_dims(_angles(positions, width, dtype, base), 1)
    sin, cos = ops.cast(ops.sin(angles), dtype), ops.cast(ops.cos(angles), dtype)
    first, second, *rest = backend.split(x, [width // 2] * 2 + [left] * (left > 0), axis=-1)
    return ops.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=-1)


def alibi(distances: Tensor, heads: int, dtype: str) -> Tensor:
    """`(n,)` distances to `(n, heads)`: `-slope · |distance|` (Press et al. 2022)."""
    below = 2 ** (heads.bit_length() - 1)  # The slopes are made for a power of two.
    powers = np.concatenate([np.arange(1, below + 1), np.arange(heads - below) + 0.5])
    slopes = ops.convert_to_tensor(2 ** (-8 * powers / below), wide_dtype(dtype))
    return -slopes * ops.expand_dims(ops.cast(ops.abs(distances), wide_dtype(dtype)), 1)
