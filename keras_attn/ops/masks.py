"""Boolean masks, where True means "real" or "attend", and the positions that they imply."""

import functools

from keras import ops

from keras_attn.ops import target
from keras_attn.ops.backend import is_shape_only, shape_of
from keras_attn.ops.tensors import Tensor, dtype_of


def all_of(*masks: Tensor | None) -> Tensor | None:
    """AND the masks that are given, with broadcasting. None if none is."""
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(ops.logical_and, given) if given else None


def mask_or_ones(mask: Tensor | None, x: Tensor, axis: int = 1) -> Tensor:
    """`mask`, or a `(batch, steps)` mask that keeps every step along `axis` of `x`."""
    if mask is not None:
        return mask
    shape = shape_of(x)
    return ops.ones((shape[0], shape[axis]), "bool")


def non_empty(mask: Tensor | None, x: Tensor, axis: int = 1) -> Tensor | None:
    """`(batch,)`: the rows with a real step along `axis` of `x`. None if all are known to be."""
    if mask is None and x.shape[axis]:
        return None
    return ops.any(mask_or_ones(mask, x, axis), axis=1)


def clear_masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the masked vectors of `x`, even if they hold NaN or infinity."""
    if mask is None:
        return x
    return zero_unless(ops.expand_dims(mask, -1), x)


def zero_unless(kept: Tensor, x: Tensor) -> Tensor:
    """`x` where `kept`, and zero elsewhere, even in place of NaN or infinity."""
    zero = ops.zeros((), dtype_of(x))
    if target.current().export == "onnx":
        # tf2onnx turns a choice into products, which keep NaN, unless the choice is about NaN.
        return ops.where(ops.isnan(ops.where(kept, 0.0, float("nan"))), zero, x)
    return ops.where(kept, x, zero)


def zero_masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the masked vectors of a finite `x`. Cheaper than `clear_masked`."""
    if mask is None:
        return x
    return x * ops.cast(ops.expand_dims(mask, -1), dtype_of(x))


def real_positions(mask: Tensor) -> Tensor:
    """For each step, the number of real steps before it, so padding takes up no position."""
    counts = ops.cast(mask, "int32")
    return ops.cumsum(counts, axis=-1) - counts


def real_first(mask: Tensor) -> Tensor:
    """The order of the steps that puts all the padding last."""
    steps = shape_of(mask)[1]
    late = steps * ops.cast(ops.logical_not(mask), "int32")
    return ops.cast(ops.argsort(ops.arange(steps, dtype="int32") + late, axis=1), "int32")


def take_steps(x: Tensor, steps: Tensor) -> Tensor:
    """`x[row, steps[row]]` for each row."""
    batch, length, *rest = shape_of(x)
    starts = ops.expand_dims(ops.arange(batch, dtype="int32") * length, 1)
    return ops.take(ops.reshape(x, (batch * length, *rest)), starts + ops.cast(steps, "int32"), 0)


def segment_positions(segments: Tensor, mask: Tensor) -> Tensor:
    """For each step, the number of real steps before it that have its id in `segments`."""
    if segments.shape[1] == 0 or is_shape_only(segments):  # `segment_sum` needs values.
        return segments
    batch, steps = shape_of(segments)
    row_starts = ops.expand_dims(ops.arange(batch, dtype="int32") * steps, 1)
    # A stable sort brings each text together, wherever its steps lie.
    order = ops.argsort(segments, axis=1)
    ids, counted = take_steps(segments, order), real_positions(take_steps(mask, order))
    begins = ops.not_equal(ids, ops.concatenate([ids[:, :1], ids[:, :-1]], axis=1))
    texts = ops.cumsum(ops.cast(begins, "int32"), axis=1)
    flat = (ops.reshape(x, (-1,)) for x in (ops.where(begins, counted, 0), row_starts + texts))
    before = ops.reshape(ops.cast(ops.segment_sum(*flat, batch * steps), "int32"), (batch, steps))
    return take_steps(counted - take_steps(before, texts), ops.argsort(order, axis=1))


def real_lengths(mask: Tensor) -> Tensor:
    return ops.sum(ops.cast(mask, "int32"), axis=-1)


def as_column(start: int | Tensor) -> Tensor:
    """A position, shared or one for each row, in a shape that adds to `(batch, steps)`."""
    return ops.reshape(ops.cast(ops.convert_to_tensor(start), "int32"), (-1, 1))


def mean_of_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Average `(batch,)` values over the rows that `rows` keeps; 0 if it keeps none."""
    kept = ops.cast(rows, dtype_of(values))
    return ops.sum(values * kept) / ops.maximum(ops.sum(kept), 1.0)


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean of a finite `(batch, steps, width)` over its real steps; 0 if there are none."""
    shares = (
        ops.cast(mask, "float32") / ops.cast(ops.maximum(real_lengths(mask), 1), "float32")[:, None]
    )
    return ops.sum(x * ops.cast(shares, dtype_of(x))[..., None], axis=1)
