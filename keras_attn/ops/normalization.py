"""Normalisation over the last axis, computed in at least float32."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_attn.ops.tensors import Tensor, dtype_of, sizes_for_reshape, widen


def normalize(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, own_gradient: bool) -> Tensor:
    """`gamma (x - mean) / √(variance + epsilon) + beta`.

    Its `own_gradient` takes half the passes of a derived one, but no export can hold it.
    """
    width = x.shape[-1]

    def standardize(rows: Tensor) -> tuple[Tensor, Tensor]:
        centred = rows - ops.mean(rows, axis=1, keepdims=True)
        inverse = ops.rsqrt(ops.mean(ops.square(centred), axis=1, keepdims=True) + epsilon)
        return centred * inverse, inverse

    def plain(rows: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return ops.add(standardize(rows)[0] * gamma, beta)

    @ops.custom_gradient
    def of_rows(rows: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, Callable]:
        def gradient(upstream: Tensor) -> Any:
            # From `rows` again, for second derivatives. A graph merges the two computations.
            standard, inverse = standardize(rows)
            product, shares = upstream * standard, ops.expand_dims(gamma / width, 1)
            removed = standard * ops.matmul(product, shares) + ops.matmul(upstream, shares)
            return (upstream * gamma - removed) * inverse, ops.sum(product, 0), ops.sum(upstream, 0)

        return plain(rows, gamma, beta), gradient

    rows = widen(ops.reshape(x, (-1, width)))
    gamma, beta = (ops.cast(weight, dtype_of(rows)) * 1 for weight in (gamma, beta))
    result = (of_rows if own_gradient else plain)(rows, gamma, beta)
    return ops.cast(ops.reshape(result, sizes_for_reshape(x)), dtype_of(x))
