"""The key and value cache of step-by-step decoding."""

from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import mask_of
from keras_attn.layers.core.steps import SEQUENCE, STEP
from keras_attn.ops.tensors import Tensor

Cache = dict[str, Any]
"""Decoding state: a nest of batch-first tensors whose shapes stay the same from step to step."""


def run_step(
    layer: Any, x: Tensor, cache: Cache, index: int | Tensor, mask: Tensor | None
) -> tuple[Tensor, Cache]:
    """Check the arguments of a layer's `step`, and hand its `_step` a sequence."""
    layer._require_built("step")
    mask = mask_of(x, mask)
    x = layer._as_input("x", x, layer.width, SEQUENCE, STEP)
    mask = checks.padding_mask("mask", mask, x)
    if len(x.shape) == 3:
        return layer._step(x, cache, index, mask)
    y, cache = layer._step(x[:, None], cache, index, mask if mask is None else mask[:, None])
    return y[:, 0], cache


def check_room(x: Tensor, cache: Cache, index: int | Tensor) -> None:
    """Refuse steps that are known not to fit."""
    rows, room = cache["mask"].shape
    checks.same_axes("x", x.shape[:1], "cache", (rows,), "batch size")
    if ops.is_tensor(checks.position("index", index)) or room is None:
        return
    if index > room - (x.shape[1] or 1):
        raise ValueError(
            f"The cache has room for {room} steps, so {x.shape[1]} more do not fit at "
            f"index={index}. Pass a larger `max_length` to `init_cache`."
        )


def write(stored: Tensor, new: Tensor, slots: Tensor, axis: int) -> Tensor:
    """Put `new[i]` where `slots == i`. `slice_update` would need XLA, which TF Serving lacks."""
    steps = ops.shape(new)[axis]
    if new.shape[axis] != 1:
        new = ops.take(new, ops.clip(slots, 0, steps - 1), axis=axis)
    written = ops.logical_and(slots >= 0, slots < steps)
    trailing = (1,) * (len(stored.shape) - axis - 1)
    return ops.where(ops.reshape(written, (-1, *trailing)), new, stored)
