"""Randomness from a seed that is a tensor, so that a gradient can draw the same again."""

from keras import ops

from keras_attn.ops import backend
from keras_attn.ops.tensors import Tensor, dtype_of, shape_of


def vary_seed(seed: Tensor, *, stream: int = 0, step: int | Tensor = 0) -> Tensor:
    """A seed unrelated to `seed`, for another use (`stream`) or another `step` of a loop."""
    offsets = ops.stack([ops.convert_to_tensor(n, "int32") for n in (stream, step)])
    return seed + ops.cast(offsets * 1_000_003, dtype_of(seed))


def drop(x: Tensor, rate: float, seed: Tensor | None) -> Tensor:
    """Inverted dropout. With no seed, as in inference, `x` itself."""
    if not rate or seed is None:
        return x
    kept = backend.bernoulli(shape_of(x), 1.0 - rate, seed)
    return x * (ops.cast(kept, dtype_of(x)) * (1.0 / (1.0 - rate)))
