"""Small tensor helpers that every mechanism uses."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_attn.ops import target
from keras_attn.ops.backend import Tensor as Tensor
from keras_attn.ops.backend import shape_of as shape_of
from keras_attn.ops.kept import keep

Tensors: TypeAlias = dict[str, Tensor]
"""Tensors by name."""

Shape: TypeAlias = tuple[Any, ...]
"""A static shape: integers, and None where a size is unknown when tracing."""


def dtype_of(x: Tensor) -> str:
    """The name of a tensor's dtype, the same on every backend."""
    return keras.backend.standardize_dtype(x.dtype)


def wide_dtype(dtype: str) -> str:
    """The dtype for softmax and positions: float32, unless `dtype` is wider."""
    return "float64" if dtype == "float64" else "float32"


def widen(x: Tensor) -> Tensor:
    """Cast to at least float32."""
    return ops.cast(x, wide_dtype(dtype_of(x)))


def sizes_for_reshape(x: Tensor) -> Shape:
    """`shape_of(x)`, but with -1 for a lone unknown size, which spares a graph several ops."""
    known = tuple(x.shape)
    if known.count(None) != 1 or 0 in known or known[-1] is None:
        return shape_of(x)
    return tuple(-1 if size is None else size for size in known)


def linear(
    x: Tensor, kernel: Tensor, bias: Tensor | None = None, activation: Callable | None = None
) -> Tensor:
    """`activation(x @ kernel + bias)` over the last axis, in the dtype of `x`.

    It is one 2-D product: given a 3-D tensor, TensorFlow builds a gradient of the kernel for
    each row of the batch. `activation` sees that matrix, so that TensorFlow can fuse the two.
    """
    dtype = dtype_of(x)
    kernel, flat = ops.cast(kernel, dtype), target.current().export != "onnx"
    if flat:
        product = keep(ops.matmul(ops.reshape(x, (-1, kernel.shape[0])), kernel))
    else:  # tf2onnx would merge the last reshape wrongly with the next.
        product = ops.matmul(x, ops.reshape(kernel, (*[1] * (len(x.shape) - 2), *kernel.shape)))
    if bias is not None:
        product = ops.add(product, ops.cast(bias, dtype))  # Unlike `+`, this is `BiasAdd`.
    if activation is not None:
        product = activation(product)
    return ops.reshape(product, (*sizes_for_reshape(x)[:-1], kernel.shape[1])) if flat else product


def at_least_one(x: Tensor, axis: int = 1) -> Tensor:
    """`x`, with one entry of zeros along `axis` if it has none: recurrent loops need one."""
    if x.shape[axis]:
        return x
    shape = list(shape_of(x))
    shape[axis] = 1 if x.shape[axis] == 0 else ops.maximum(1 - shape[axis], 0)
    return ops.concatenate([x, ops.zeros(shape, dtype_of(x))], axis=axis)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """`(batch, steps, heads * width)` to `(batch, heads, steps, width)`."""
    if heads == 1:
        return ops.expand_dims(x, 1)
    batch, steps, width = sizes_for_reshape(x)
    if x.shape[1] == 1:
        return ops.reshape(x, (batch, heads, 1, width // heads))
    return ops.transpose(ops.reshape(x, (batch, steps, heads, width // heads)), (0, 2, 1, 3))


def merge_heads(x: Tensor) -> Tensor:
    """`(batch, heads, steps, width)` to `(batch, steps, heads * width)`."""
    batch, heads, steps, width = sizes_for_reshape(x)
    by_step = x if x.shape[2] == 1 else ops.transpose(x, (0, 2, 1, 3))
    return ops.reshape(by_step, (batch, steps, heads * width))


def grouped_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply head by head, where neighbouring heads of `left` may share one of `right`.

    Args:
        left: `(batch, heads, rows, inner)`.
        right: `(batch, groups, inner, columns)`; `groups` divides `heads`.
    """
    if left.shape[1] == right.shape[1]:
        return ops.matmul(left, right)
    batch, heads, rows, inner = shape_of(left)
    _, groups, _, columns = shape_of(right)
    stacked = ops.reshape(left, (batch, groups, heads // groups * rows, inner))
    return ops.reshape(ops.matmul(stacked, right), (batch, heads, rows, columns))
