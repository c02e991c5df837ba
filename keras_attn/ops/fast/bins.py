"""Skipping padding where shapes must be fixed: short rows share a bin as long as a whole row.

The bins are worked on a few at a time, in one shape, by a loop that stops where they are empty.
"""

from collections.abc import Callable

from keras import ops

from keras_attn.ops import backend, loops, target, turns
from keras_attn.ops.backend import shape_of
from keras_attn.ops.masks import clear_masked, real_lengths, real_positions
from keras_attn.ops.sizes import USUAL_ROWS, even_parts, parts_needed
from keras_attn.ops.tensors import Tensor, Tensors, dtype_of

LEAST_WORK = 2**25
"""Steps times the square of their width, below which the loop is not worth compiling."""

_TURNS, _FEWEST_ROWS = 16, 8
_FULL = 0.75


def bins_pay(x: Tensor, mask: Tensor | None) -> bool:
    """Whether XLA compiles this `(batch, steps, width)` for a CPU, and it is large enough."""
    where, (batch, steps, width) = target.current(), x.shape
    if mask is None or where.by_length or where.longest == 0 or where.export:
        return False
    # A bare `jax.grad` traces floats too, but would compile the loop at every call.
    compiled = where.compiled or (backend.on("jax") and not backend.has_values(~mask))
    batch = USUAL_ROWS if batch is None else batch
    if not (compiled and isinstance(batch, int) and isinstance(steps, int)):
        return False
    return (
        batch >= _FEWEST_ROWS and batch * steps * width**2 >= LEAST_WORK and backend.has_only_cpus()
    )


def in_bins(forward: Callable, x: Tensor, mask: Tensor, others: Tensors, width: int) -> Tensor:
    """`forward(turn, bins, mask, ids, others)` on the real tokens of `x`, in the layout of `x`.

    `ids` tell a bin's rows apart, and the result is `width` wide. The gradient runs it again,
    so a batch that would fill most bins goes through `forward` as it is, with no ids.
    """
    batch, steps, _ = shape_of(x)
    count, at_once = even_parts(batch, parts_needed(batch, _TURNS))
    room, lengths = count * at_once * steps, real_lengths(mask)
    starts = _starts(lengths, steps)
    slots = ops.where(mask, ops.expand_dims(starts, 1) + real_positions(mask), room)
    # Each slot's token, counted from 1, so that an empty slot has 0.
    numbers = ops.arange(batch * steps, dtype="int32") + 1
    tokens = ops.cast(ops.segment_sum(numbers, ops.reshape(slots, (-1,)), room + 1), "int32")
    tokens = ops.reshape(tokens[:room], (count, at_once, steps))

    def places(turn: Tensor, _: int) -> Tensors:
        return {"x": ops.maximum(loops.gather(tokens, turn) - 1, 0)}

    def work(turn: Tensor, parts: Tensors) -> Tensors:
        own = loops.gather(tokens, turn)
        return {"y": forward(turn, parts["x"], own > 0, (own - 1) // steps, parts)}

    needed = parts_needed(ops.max(starts + lengths), at_once * steps)
    spoils = ops.any(ops.logical_and(mask, ~ops.all(ops.isfinite(x), -1)))  # The rest of its bin.
    full = ops.cast(needed, "float32") > _FULL * ops.cast(count, "float32")
    full = ops.cast(ops.logical_or(full, spoils), "int32")
    blank = {"y": ops.zeros((at_once, steps, width), dtype_of(x))}
    loop = turns.Turns(count, places, work, needed=needed * (1 - full), blank=blank)
    found = turns.map_recomputing(loop, {**others, "x": ops.reshape(x, (-1, x.shape[2]))})["y"]
    y = clear_masked(
        loops.gather(ops.reshape(found, (-1, width)), ops.minimum(slots, room - 1)), mask
    )
    return loops.switch(full, [lambda: y, lambda: forward(0, x, mask, None, others)])


def _starts(lengths: Tensor, steps: int) -> Tensor:
    """Where each row begins among all slots: longest first, each in the first bin with room."""
    order = ops.argsort(-lengths)
    bins = ops.arange(shape_of(lengths)[0], dtype="int32")

    def place(used: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        fits = ops.where(used + length <= steps, bins, shape_of(lengths)[0])
        chosen = ops.cast(ops.equal(bins, ops.min(fits)), "int32")
        return used + chosen * length, ops.sum(chosen * (bins * steps + used))

    _, starts = loops.scan(place, ops.zeros_like(lengths), loops.gather(lengths, order))
    return loops.gather(starts, ops.argsort(order))
