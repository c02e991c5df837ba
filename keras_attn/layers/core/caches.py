"""The key and value cache of step-by-step decoding."""

from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import mask_of
from keras_attn.ops.guards import refuse_where
from keras_attn.ops.masks import real_lengths
from keras_attn.ops.tensors import Tensor, shape_of

Cache = dict[str, Any]
"""Decoding state: a nest of batch-first tensors whose shapes stay the same from step to step."""

Index = int | Tensor | None


def run_step(
    layer: Any, x: Tensor, cache: Cache, index: Index, mask: Tensor | None
) -> tuple[Tensor, Cache]:
    """Check the arguments of a layer's `step`, and hand its `_step` a sequence."""
    layer._require_built("step")
    mask = mask_of(x, mask)
    x = layer._as_input("x", x, layer.width, checks.SEQUENCE, checks.STEP)
    mask = checks.padding_mask("mask", mask, x)
    if len(x.shape) == 3:
        return layer._step(x, cache, index, mask)
    y, cache = layer._step(x[:, None], cache, index, mask if mask is None else mask[:, None])
    return y[:, 0], cache


def first_slot(x: Tensor, cache: Cache, index: Index) -> tuple[Tensor, Tensor]:
    """`x`, unless it does not fit, and the slot of its first step."""
    rows, room = cache["mask"].shape
    checks.same_axes("x", x.shape[:1], "cache", (rows,), "batch size")
    if index is None:
        index = ops.max(cache["used"], initial=0)
    first = ops.cast(ops.convert_to_tensor(checks.position("index", index)), "int32")
    message = (
        f"The cache has room for {room or 'too few'} steps, and these do not fit. "
        "Pass a larger `max_length` to `init_cache`."
    )
    if isinstance(index, int) and None not in (room, x.shape[1]) and index + x.shape[1] > room:
        raise ValueError(message)
    outside = ops.logical_or(first < 0, first + shape_of(x)[1] > shape_of(cache["mask"])[1])
    return refuse_where(outside, x, message), first


def real_steps_in(cache: Cache | list[Cache]) -> Tensor:
    """`(batch,)`: how many real tokens the cache of a layer, block or stack holds."""
    first = cache[0] if isinstance(cache, list) and cache else cache
    if not (isinstance(first, dict) and "mask" in first):
        raise ValueError("`start` must be an integer, an integer tensor, or a cache for `step`.")
    return real_lengths(first["mask"])


def write(stored: Tensor, new: Tensor, slots: Tensor, axis: int) -> Tensor:
    """Put `new[i]` where `slots == i`. `slice_update` would need XLA, which TF Serving lacks."""
    steps = shape_of(new)[axis]
    if new.shape[axis] != 1:
        new = ops.take(new, ops.clip(slots, 0, steps - 1), axis=axis)
    written = ops.logical_and(slots >= 0, slots < steps)
    trailing = (1,) * (len(stored.shape) - axis - 1)
    return ops.where(ops.reshape(written, (-1, *trailing)), new, stored)
