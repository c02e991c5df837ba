"""Windowed attention in time linear in the length.

Queries whose windows lie close together form a band, which holds only the keys that they can
reach. Each band then is a row of a smaller attention.
"""

from keras import ops

from keras_attn.ops.attention import Attended, Core, Operands, Recipe
from keras_attn.ops.fast import layout
from keras_attn.ops.masks import mask_or_ones, real_lengths, real_positions
from keras_attn.ops.rules import Band
from keras_attn.ops.sizes import Size, choose, larger, pad_axis, parts_needed
from keras_attn.ops.tensors import Tensor, at_least_one, shape_of


def band_size(window: int) -> int:
    """The number of queries in a band. Fewer waste less work, and more copy fewer keys."""
    return min(max(window, 16), 128)


def band_of(operands: Operands) -> Band | None:
    """The narrowest that any rule has. None also if a rule has tensors that bands cannot pick."""
    for rule in operands.rules:
        if any(
            x not in ("bq", "bk") and set(x) & set("bqk") for x in layout.axes_of(rule).values()
        ):
            return None
    bands = [band for rule in operands.rules if (band := rule.band())]
    return min(bands, key=lambda band: band.radius, default=None)


def bands_pay(band: Band, queries: Size, keys: Size) -> bool | Tensor:
    """Whether bands score less than half of the pairs that the whole matrix has."""
    window, size = band.radius, band_size(band.radius)
    slots = queries + size + (0 if band.ordered else keys)
    return keys // (2 * (size + 2 * window)) * queries > slots


def attend_in_bands(core: Core, recipe: Recipe, operands: Operands) -> Attended:
    """Run `core` on the bands of `band_of`. Where they do not pay, a row is one band."""
    band = band_of(operands)
    assert band
    centres, window, ordered = band
    batch, queries, keys = layout.sizes_of(operands).values()
    banded = bands_pay(band, queries, keys)
    size = choose(banded, band_size(window), larger(queries, 1))
    span = choose(banded, band_size(window) + 2 * window, larger(keys, 1))

    slots = ops.broadcast_to(ops.arange(queries, dtype="int32"), (batch, queries))
    bands = parts_needed(queries, size)
    lowest = ops.clip(ops.cast(ops.stop_gradient(centres), "int32"), 0, keys)
    lowest = ops.broadcast_to(lowest, (batch, queries))
    if not ordered:
        # Sort the queries, and leave a band's gap wherever a new stretch of keys starts.
        lowest = lowest // size * size
        ranks = ops.cast(ops.argsort(ops.argsort(lowest, axis=1), axis=1), "int32")
        slots = choose(banded, ranks + lowest, slots)
        bands = bands + choose(banded, keys // size, 0)

    def in_slots(values: Tensor) -> Tensor:
        return ops.reshape(_put(values, slots, bands * size), (batch, bands, size))

    # An empty slot holds query 0, whose result there is never read.
    query_index = in_slots(ops.zeros_like(slots) + ops.arange(queries, dtype="int32"))
    lowest = in_slots(lowest)[:, :, 0] if ordered else ops.max(in_slots(lowest), axis=2)
    first = ops.maximum(lowest - window, 0) * choose(banded, 1, 0)
    key_index, key_mask = _real_keys_from(first, span, operands)

    def in_bands(x: Tensor, axes: str) -> Tensor:
        index = query_index if "q" in axes else key_index
        if axes in ("bq", "bk"):
            return _pick(ops.broadcast_to(x, (batch, shape_of(x)[1])), index)
        if axes not in layout.OPERANDS.values():
            return x
        return _fold(x, bands, size) if ordered and "q" in axes else _pick_heads(x, index)

    folded = layout.each(operands, in_bands).with_key_mask(
        ops.reshape(key_mask, (batch * bands, span))
    )
    results = layout.by_name(core(recipe, folded))
    if ordered:
        return Attended(**{name: _unfold(x, batch, bands, queries) for name, x in results.items()})
    return Attended(**{name: _from_slots(x, slots, bands) for name, x in results.items()})


def _real_keys_from(first: Tensor, span: Size, operands: Operands) -> tuple[Tensor, Tensor]:
    """`(batch, bands, span)`: the indices of the real keys from position `first`, and a mask."""
    keys = shape_of(operands.key)[2]
    real = mask_or_ones(operands.padding.keys, operands.key, axis=2)
    real_keys = ops.cast(real, "int32") * ops.arange(keys, dtype="int32")
    by_position = _put(real_keys, ops.where(real, real_positions(real), 0), larger(keys, 1))
    positions = ops.expand_dims(first, 2) + ops.arange(span, dtype="int32")
    exists = positions < ops.expand_dims(real_lengths(real), (1, 2))
    index = _pick(by_position, ops.where(exists, positions, 0))
    return ops.reshape(index, shape_of(positions)), exists


def _fold(x: Tensor, bands: Size, size: Size) -> Tensor:
    """`(batch, heads, queries, width)` in bands of neighbours, which is quicker than picking."""
    batch, heads, _, width = shape_of(x)
    by_step = pad_axis(_swap(x), 1, bands * size)
    return _swap(ops.reshape(by_step, (batch * bands, size, heads, width)))


def _unfold(x: Tensor, batch: Size, bands: Size, queries: Size) -> Tensor:
    _, heads, size, *rest = shape_of(x)
    return _swap(ops.reshape(_swap(x), (batch, bands * size, heads, *rest))[:, :queries])


def _swap(x: Tensor) -> Tensor:
    """Exchange heads and steps. A graph cancels this against the layer's own transpositions."""
    return ops.transpose(x, (0, 2, 1, 3)[: len(x.shape)])


def _put(values: Tensor, places: Tensor, size: Size) -> Tensor:
    """`(batch, size)` zeros, with `(batch, steps)` integers added at their places."""
    batch = shape_of(places)[0]
    flat = ops.reshape(_column(batch) * size + places, (-1,))
    table = ops.segment_sum(ops.reshape(values, (-1,)), flat, batch * size)
    return ops.reshape(ops.cast(table, "int32"), (batch, size))


def _pick_heads(x: Tensor, index: Tensor) -> Tensor:
    """`(batch, heads, steps, width)` at `(batch, bands, n)` steps, with a row for each band."""
    x = at_least_one(_swap(x))
    batch, steps, heads, width = shape_of(x)
    lines = ops.expand_dims(index, 2) + ops.reshape(_column(batch) * steps, (batch, 1, 1, 1))
    picked = ops.take(ops.reshape(x, (-1, width)), lines * heads + _column(heads), axis=0)
    return ops.reshape(picked, (batch * shape_of(index)[1], heads, shape_of(index)[2], width))


def _pick(x: Tensor, index: Tensor) -> Tensor:
    """`(batch, steps)` at `(batch, bands, n)` steps: `(batch * bands, n)`."""
    return ops.squeeze(_pick_heads(ops.expand_dims(x, (1, 3)), index), (1, 3))


def _from_slots(x: Tensor, slots: Tensor, bands: Size) -> Tensor:
    """`(batch * bands, heads, n, ...)` to `(batch, heads, queries, ...)`."""
    batch = shape_of(slots)[0]
    _, heads, size, *rest = shape_of(x)
    band = ops.expand_dims(_column(batch) * bands + slots // size, 2)
    head = ops.arange(heads, dtype="int32")
    places = (band * heads + head) * size + ops.expand_dims(slots % size, 2)
    return _swap(ops.take(ops.reshape(x, (-1, *rest)), places, axis=0))


def _column(size: Size) -> Tensor:
    return ops.expand_dims(ops.arange(size, dtype="int32"), 1)
