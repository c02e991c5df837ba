"""Arithmetic on sizes, which stay Python integers when they are known at trace time."""

from typing import TypeAlias

from keras import ops

from keras_attn.ops.tensors import Tensor, dtype_of, shape_of

Size: TypeAlias = int | Tensor

USUAL_ROWS = 32
"""What a batch is taken to hold where a graph must choose without knowing: `fit`'s default."""


def choose(condition: bool | Tensor, yes: Size, no: Size) -> Size:
    if isinstance(condition, bool):
        return yes if condition else no
    return ops.where(condition, yes, no)


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else ops.minimum(a, b)


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else ops.maximum(a, b)


def parts_needed(total: Size, most: Size) -> Size:
    """How many parts of size `most` hold `total`. At least one, so that loops always run."""
    return larger((total + most - 1) // most, 1)


def even_parts(total: Size, most: Size) -> tuple[Size, Size]:
    """The number and size of equal parts that hold `total`. A part holds from 1 to `most`."""
    count = parts_needed(total, larger(most, 1))
    return count, parts_needed(total, count)


def rounded_count(count: Tensor, most: Size, per_doubling: int = 8, least_step: int = 8) -> Tensor:
    """`count` rounded up to one of few sizes, but to no more than `most`.

    oneDNN takes milliseconds to make its kernel for a new shape, which is more than most products.
    """
    steps = ops.convert_to_tensor([least_step * 2**power for power in range(24)], "int32")
    step = ops.max(ops.where(steps <= count // per_doubling, steps, least_step))
    return ops.minimum((count + step - 1) // step * step, most)


def pad_axis(x: Tensor, axis: int, size: Size) -> Tensor:
    """`x` with zeros appended along `axis`, up to `size`."""
    missing = size - shape_of(x)[axis]
    if isinstance(missing, int) and not missing:
        return x
    # On a CPU, TensorFlow joins tensors several times faster than it pads them.
    shape = [missing if i == axis else n for i, n in enumerate(shape_of(x))]
    return ops.concatenate([x, ops.zeros(shape, dtype_of(x))], axis=axis)
