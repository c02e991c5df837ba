"""Skipping padding where shapes must be fixed: short rows share a bin as long as a whole row.

The bins are worked on a few at a time, in one shape, by a loop that stops where they are empty.
"""

from collections.abc import Callable

from keras import ops

from keras_attn.ops import backend, early_end, loops, target
from keras_attn.ops.masks import clear_masked, real_lengths, real_positions
from keras_attn.ops.sizes import USUAL_ROWS, even_parts, parts_needed, smaller
from keras_attn.ops.tensors import Tensor, Tensors, shape_of

LEAST_WORK = 2**25
"""Steps times the square of their width, below which the loop is not worth compiling."""

_FEWEST_TURNS, _FEWEST_ROWS = 8, 8
_TURN = 1024  # Steps at a time, whose scores stay in the cache.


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

    `ids` tell a bin's rows apart, and the result is `width` wide.
    """
    batch, steps, _ = shape_of(x)
    count, at_once = even_parts(batch, smaller(parts_needed(batch, _FEWEST_TURNS), _TURN // steps))
    room, lengths = count * at_once * steps, real_lengths(mask)
    # A NaN would spoil the rest of its bin, so then each row takes a whole one.
    spoils = ops.any(ops.logical_and(mask, ~ops.all(ops.isfinite(x), -1)))
    starts = _starts(ops.where(spoils, steps, lengths), steps)
    slots = ops.where(mask, ops.expand_dims(starts, 1) + real_positions(mask), room)
    # Each slot's token, counted from 1, so that an empty slot has 0.
    numbers = ops.arange(batch * steps, dtype="int32") + 1
    tokens = ops.cast(ops.segment_sum(numbers, ops.reshape(slots, (-1,)), room + 1), "int32")
    tokens = ops.reshape(tokens[:room], (count, at_once, steps))
    rows = (tokens - 1) // steps

    def work(turn: Tensor, tensors: Tensors) -> Tensor:
        ids = loops.gather(rows, turn)
        return forward(turn, tensors["x"], ids >= 0, ids, tensors)

    bins = loops.gather(ops.reshape(x, (-1, x.shape[2])), ops.maximum(tokens - 1, 0))
    needed = parts_needed(ops.max(starts + lengths), at_once * steps)
    found = early_end.map_first(needed, work, others | {"x": bins}, width)
    found = ops.reshape(found, (-1, width))
    return clear_masked(loops.gather(found, ops.minimum(slots, room - 1)), mask)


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
