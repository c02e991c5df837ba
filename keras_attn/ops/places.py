"""Pooling, convolving and resizing that take no notice of padding.

Each `x` is `(batch, *places, width)`, with one to three axes of places and zeros at its padding.
Each mask is `(batch, *places)`, or None.
"""

from keras import ops

from keras_attn.ops.masks import real_first, real_lengths, real_positions, take_steps, zero_unless
from keras_attn.ops.tensors import Tensor, at_least_one, dtype_of, shape_of, wide_dtype, widen


def count_places(x: Tensor, mask: Tensor | None) -> Tensor:
    """`(batch, 1)`: the number of real places in each row, in at least float32."""
    dtype = wide_dtype(dtype_of(x))
    real = ops.ones(shape_of(x)[:-1], dtype) if mask is None else ops.cast(mask, dtype)
    return ops.expand_dims(ops.sum(real, _places(x)), 1)


def mean_of_places(x: Tensor, counts: Tensor) -> Tensor:
    """`(batch, width)`, and zeros for a row with no real place."""
    return ops.cast(ops.sum(widen(x), _places(x)) / ops.maximum(counts, 1), dtype_of(x))


def max_of_places(x: Tensor, mask: Tensor | None, counts: Tensor) -> Tensor:
    """`(batch, width)`, and zeros for a row with no real place."""
    if mask is not None:
        # Just below the row's lowest, as a huge number would use up the range of an int8 export.
        floor = -1 - ops.stop_gradient(largest(-x, _places(x)))
        x = ops.where(ops.expand_dims(mask, -1), x, ops.expand_dims(floor, _places(x)))
    return zero_unless(counts > 0, largest(x, _places(x)))


def largest(x: Tensor, axis: int | tuple[int, ...]) -> Tensor:
    """`ops.max`, which alone would refuse an `x` with no places."""
    if 0 in tuple(x.shape):
        return ops.sum(x, axis)
    return ops.max(x, axis, initial=None if all(x.shape[1:]) else float("-inf"))


def convolve(x: Tensor, mask: Tensor | None, kernel: Tensor) -> Tensor:
    """A convolution that keeps the size. In a sequence, it reaches across any padding."""
    if 0 in tuple(x.shape):
        return ops.zeros((*shape_of(x)[:-1], kernel.shape[-1]), dtype_of(x))
    if mask is None or len(x.shape) > 3:
        return ops.conv(x, kernel, padding="same", data_format="channels_last")
    together = convolve(take_steps(x, real_first(mask)), None, kernel)
    return take_steps(together, real_positions(mask))


def resize_like(x: Tensor, mask: Tensor | None, like: Tensor, like_mask: Tensor | None) -> Tensor:
    """`x` at the places of `like`, by linear interpolation along each axis.

    Given both masks, the real part of `x` is stretched over the real part of `like`.
    """
    by_real = mask is not None and like_mask is not None
    for axis in _places(x):
        if by_real or x.shape[axis] is None or x.shape[axis] != like.shape[axis]:
            lines = [
                _real_lines(y, real if by_real else None, axis)
                for y, real in ((x, mask), (like, like_mask))
            ]
            x = ops.swapaxes(_resize_steps(ops.swapaxes(x, 1, axis), *lines), 1, axis)
    return x


def _places(x: Tensor) -> tuple[int, ...]:
    return tuple(range(1, len(x.shape) - 1))


def _real_lines(x: Tensor, mask: Tensor | None, axis: int) -> Tensor:
    """`(batch, size)`: the rows, or columns, of a grid that hold a real place."""
    if mask is None:
        return ops.ones((shape_of(x)[0], shape_of(x)[axis]), "bool")
    others = tuple(other for other in _places(x) if other != axis)
    return ops.any(mask, others) if others else mask


def _resize_steps(x: Tensor, mask: Tensor, wanted: Tensor) -> Tensor:
    dtype = wide_dtype(dtype_of(x))
    have, need = (ops.maximum(real_lengths(real)[:, None], 1) for real in (mask, wanted))
    middles = ops.cast(real_positions(wanted), dtype) + 0.5
    at = ops.maximum(middles * ops.cast(have, dtype) / ops.cast(need, dtype) - 0.5, 0)
    below = ops.cast(at, "int32")
    share = ops.cast(at - ops.cast(below, dtype), dtype_of(x))
    share = ops.expand_dims(share, tuple(range(2, len(x.shape))))
    x = at_least_one(take_steps(x, real_first(mask)))
    first, second = (take_steps(x, ops.minimum(n, have - 1)) for n in (below, below + 1))
    return first + share * (second - first)
