"""What the axes of each layer's weights are, and what several uses of layers are together."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.masking import first_given, mask_of
from keras_attn.layers.core.recording import Axes, Use

_LIKELY_LEADING = (0, 1, 2, 5, *range(3, 17))  # A class token; DeiT's second; DINOv2's registers.


@dataclasses.dataclass(eq=False)
class Map:
    """One array of one use of a layer, for a batch. Each later stage fills in more of it.

    "self" and "cross" have a sequence of queries, and the other kinds have one. The keys of a
    "pooling" are steps, those of "channels" features, and those of a "document" all its words.
    """

    name: str
    use: str  # Its key in `attention_weights`.
    layer: keras.Layer
    kind: str
    weights: np.ndarray  # (batch, heads, queries, keys)
    keys: np.ndarray  # (batch, keys), and False at padding.
    queries: np.ndarray
    head_name: str = ""  # Such as "hop". Empty if the layer has no such axis.
    grid: tuple[int, ...] | None = None  # The keys' rows and columns, or sentences and words.
    values: Any = None  # What the layer attended over.
    on_queries: bool = False  # Whether it is among another layer's queries, as a decoder's is.
    channels: np.ndarray | None = None  # (batch, channels, keys), if each ran as a row.
    rollout: np.ndarray | None = None  # (batch, queries, keys), through any layers before it.
    stack: str = ""  # Equal for layers that run one after another.
    is_last: bool = True  # Whether no later attention reads its steps.
    reach: Any = True  # (batch, queries), and False where the output does not depend on the result.
    on_channels: bool = False  # Whether the keys are a series' channels, as in iTransformer.
    key_names: Any = None  # For each row.
    query_names: Any = None


class _Side(NamedTuple):
    """The tensor of the queries or of the values, and its mask. Either may be unknown."""

    tensor: Any
    mask: Any

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(getattr(self.tensor, "shape", ())[1:-1])


def maps_of(uses: dict[str, Use], rows: int, channels: int, grid: Any = None) -> tuple[list, list]:
    """The maps of a batch of `rows`, and the names of the layers that give none."""
    sized = (key for key, use in uses.items() if keras.tree.flatten(use.weights)[0].size)
    found = {key: _own_maps(key, uses[key]) for key in sized}
    maps = _with_documents(_with_loops_joined([x for own in found.values() for x in own]), rows)
    for one in maps:
        if grid and one.kind == "self" and len(one.weights) > rows:
            _place_windows(one, rows, grid)
        if len(one.weights) > rows and len(one.weights) % rows == 0:
            _unfold(one, rows, channels)
    left_out = [key for key in found if not found[key]]
    left_out += [one.name for one in maps if len(one.weights) != rows]
    maps = [one for one in maps if len(one.weights) == rows]
    for one in (x for x in maps if x.kind == "self"):
        one.on_queries = _decodes(one, [x for x in maps if x.kind == "cross"])
    return maps, left_out


def rollout(stack: Iterable[np.ndarray]) -> np.ndarray:
    """Of each layer's `(..., heads, steps, steps)`. The identity is the residual connection."""
    steps = ((x.mean(axis=-3) + np.eye(x.shape[-1], dtype=x.dtype)) / 2 for x in stack)
    return functools.reduce(lambda below, layer: layer @ below, steps)


def grid_of(one: Map, image: Any, given: tuple[int, int] | None) -> tuple[int, ...] | None:
    """The rows and columns of the last keys, if they lie on an image of that shape."""
    keys = one.keys.shape[1]
    if one.grid or image is None or one.on_queries:
        return one.grid
    if given:
        return given if keys >= math.prod(given) else _coarser(given, keys)
    ratio = image[0] / image[1]
    for patches in (keys - leading for leading in _LIKELY_LEADING if keys > 2 * leading + 1):
        rows, columns = (round(math.sqrt(patches * x)) for x in (ratio, 1 / ratio))
        if rows * columns == patches:
            return rows, columns
    return None


def _coarser(grid: tuple[int, int], cells: int) -> tuple[int, int] | None:
    """The grid after its patches were merged, as between Swin's stages, down to so many cells."""
    factor = math.isqrt(math.prod(grid) // cells) or 1
    is_whole = factor**2 * cells == math.prod(grid) and math.gcd(*grid) % factor == 0
    return (grid[0] // factor, grid[1] // factor) if is_whole else None


def _own_maps(key: str, use: Use) -> list[Map]:
    """None at all if the axes of the weights are not understood."""
    parts = [np.asarray(x, "float32") for x in keras.tree.flatten(use.weights)]
    declared = getattr(use.layer, "weight_axes", ())[: len(parts)]
    found = [(x, *_declared_sides(use.arguments, x)) for x in declared] or _guessed(use, parts)
    kinds = [axes.kind for axes, *_ in found]
    if kinds[:1] == ["words"]:
        real = _real(found[0][2].mask, parts[0].shape)
        return [_document(key, use.layer, parts[0], parts[1], real)]
    ends = [f"({x})" if kinds.count(x) == 1 else n for n, x in enumerate(kinds, 1)]
    names = [f"{key} {end}" for end in ends] if parts[1:] else [key]
    maps: list[Any] = [_map(key, use, names[n], parts[n], *x) for n, x in enumerate(found)]
    return maps if all(maps) else []


def _declared_sides(arguments: dict[str, Any], axes: Axes) -> tuple[_Side, _Side]:
    def side(name: str, *others: str) -> _Side:
        names = ["mask"] * (name == next(iter(arguments))) + [f"{name}_mask", *others]
        x, mask = arguments.get(name), first_given(*map(arguments.get, names))
        return _Side(x, mask_of(x, mask) if ops.is_tensor(x) else mask)

    values = side(axes.keys, "key_mask")
    if prepared := arguments.get("prepared"):
        values = _Side(ops.swapaxes(prepared.value, 1, 2)[:, :, 0], prepared.mask)
    if axes.kind != "cross":
        return values, values
    return _paired(side(axes.queries), values, arguments.get("key"))


def _paired(queries: _Side, values: _Side, key: Any, own: bool = False) -> tuple[_Side, _Side]:
    """One side twice, if the queries attend to themselves."""
    if own or values.tensor is None or any(_same(queries.tensor, x) for x in (values.tensor, key)):
        queries = values = queries._replace(mask=first_given(queries.mask, values.mask))
    return queries, values


def _guessed(use: Use, parts: list[np.ndarray]) -> list[tuple[Axes, _Side, _Side]]:
    """For a layer that declares no axes: from the shapes of its weights and of its arguments."""
    queries, values, key = _guessed_sides(use.arguments)
    # Keras's `Attention` treats any further axis as a second batch axis.
    is_batched = isinstance(use.layer, keras.layers.Attention) and len(queries.steps) != 1
    if is_batched or any(x.ndim < 2 for x in parts):
        return []
    fitting = [math.prod(x.steps) == parts[-1].shape[-1] for x in (queries, values)]
    queries, values = _paired(queries, values, key, own=fitting == [True, False])
    if queries is not values and len(parts) == 2:
        return [(Axes("self"), queries, queries), (Axes("cross"), queries, values)]
    return [(Axes("cross"), queries, values)] * len(parts)


def _guessed_sides(arguments: dict[str, Any]) -> tuple[_Side, _Side, Any]:
    name = "query" if "query" in arguments else next(iter(arguments), "")
    query = arguments.get(name)
    if isinstance(query, list | tuple):  # Keras's `Attention`.
        tensors, masks = ([*(x or ()), None, None, None] for x in (query, arguments.get("mask")))
        return _Side(tensors[0], masks[0]), _Side(tensors[1], masks[1]), tensors[2]
    others = (x for x in arguments if x != name and not re.search("mask|bias|cache", x))
    given = {x: arguments[x] for x in others if len(getattr(arguments[x], "shape", ())) > 2}
    names = "padding_mask", "mask", f"{name}_mask"
    queries = _Side(query, first_given(*map(arguments.get, names)))
    name = "value" if "value" in given else next(iter(given), "")
    mask = first_given(*map(arguments.get, (f"{name}_mask", "value_mask", "key_mask")))
    return queries, _Side(given.get(name), mask), given.get("key")


def _same(one: Any, other: Any) -> bool:
    """By value, since Keras converts each argument by itself."""
    if one is other or one is None or other is None or one.shape != other.shape:
        return one is other
    one, other = (ops.convert_to_numpy(x).astype("float32") for x in (one, other))
    return np.array_equal(one, other, equal_nan=True)


def _map(
    key: str, use: Use, name: str, weights: np.ndarray, axes: Axes, queries: _Side, values: _Side
) -> Map | None:
    make, steps = functools.partial(Map, name, key, use.layer, values=values.tensor), values.steps
    single = np.ones((len(weights), 1), bool)
    if axes.kind == "channels":
        return make("channels", weights[:, None, None], np.ones(weights.shape, bool), single)
    if axes.kind == "places":  # A gate's are drawn as a pooling's keys, a volume slice by slice.
        real = _real(values.mask, weights.shape)
        shape = (len(weights), steps[0] if steps[2:] else 1, 1, -1)
        keys, grid = real.reshape(shape).max(axis=(1, 2)), steps[-2:] if steps[1:] else None
        weights, head_name = (weights * real).reshape(shape), "slice" * (len(steps) > 2)
        return make("pooling", weights, keys, single, head_name, grid)

    if weights.ndim > 4 and weights.shape[2:] == (*queries.steps, *steps):
        weights = weights.reshape(*weights.shape[:2], math.prod(queries.steps), -1)
    if weights.ndim > 4:
        return None
    if weights.ndim == 3 and weights.shape[1:] == (*steps, 1):
        weights = weights[..., 0]  # Hand-written layers often take the softmax of (B, T, 1).
    head_name, pools = axes.rows, axes.kind == "pooling" or not queries.steps
    if weights.ndim == 2 or (weights.ndim == 3 and pools):
        weights = weights[..., None, :]
    if weights.ndim == 3:
        weights, head_name = weights[:, None], ""

    batch, _, query_count, key_count = weights.shape
    keys, seen = _real(values.mask, (batch, key_count)), use.arguments.get("attention_mask")
    if len(getattr(seen, "shape", ())) > 2 and not name.endswith("(cross)"):
        seen = ops.convert_to_numpy(seen).astype(bool)
        keys = keys & _real(seen.any(axis=tuple(range(1, seen.ndim - 1))), keys.shape)
    kind, asking = "cross", _real(queries.mask, (batch, query_count))
    if query_count == 1:
        kind, asking = "pooling", single
    elif queries is values and query_count == key_count and not pools:
        kind, asking = "self", keys
    grid = steps if len(steps) == 2 and math.prod(steps) == key_count else None
    return make(kind, weights, keys, asking, head_name, grid, stack=key.partition(":")[2])


def _real(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The mask in that shape; or all True, if there is none for these steps."""
    if mask is None or math.prod(mask.shape) != math.prod(shape):
        return np.ones(shape, bool)
    return ops.convert_to_numpy(mask).astype(bool).reshape(shape)


def _document(name: str, layer: Any, words: Any, sentences: Any, real: np.ndarray) -> Map:
    weights = (words * sentences[..., None]).reshape(len(words), 1, 1, -1)
    keys, single = real.reshape(len(words), -1), np.ones((len(words), 1), bool)
    return Map(name, name, layer, "document", weights, keys, single, grid=words.shape[1:])


def _uses(first: Map, maps: list[Map]) -> list[Map]:
    """The uses of a layer that pools, on inputs of one shape."""
    alike = (x for x in maps if x.layer is first.layer and x.weights.shape == first.weights.shape)
    return [x for x in alike if x.kind == first.kind == "pooling"]


def _with_loops_joined(maps: list[Map]) -> list[Map]:
    """A decoder's loop asks one query at a time of the same values. Those are one alignment."""
    for first in maps:
        steps = _uses(first, maps)
        if steps[1:] and all(_same(x.values, first.values) for x in steps):
            first.weights = np.concatenate([x.weights for x in steps], axis=2)
            first.kind, first.queries = "cross", np.hstack([x.queries for x in steps])
            maps = [x for x in maps if x not in steps[1:]]
    return maps


def _with_documents(maps: list[Map], rows: int) -> list[Map]:
    """Words pooled for each of n sentences, and then a pooling of n keys, are a document.

    The sentences come one use at a time, as in `TimeDistributed`, or as rows of one batch.
    """
    for first, last in itertools.combinations([x for x in maps if x.kind == "pooling"], 2):
        batch, count = last.keys.shape
        if last.layer is first.layer or batch != rows or count < 2 or last not in maps:
            continue
        uses, shape = _uses(first, maps), (rows, count, -1)
        if len(uses) * len(first.keys) == rows * count:
            words = np.stack([x.weights.mean(axis=(1, 2)) for x in uses], axis=1).reshape(shape)
            real, name = np.stack([x.keys for x in uses], axis=1), f"{first.name} and {last.name}"
            whole = _document(name, first.layer, words, last.weights.mean(axis=(1, 2)), real)
            maps = [whole if x is last else x for x in maps if x not in uses]
    return maps


def _unfold(one: Map, rows: int, channels: int) -> None:
    """One row of several: each channel of a series, as in PatchTST, or each text of a pair."""
    parts = one.weights, one.keys, one.queries
    weights, keys, queries = (x.reshape(rows, -1, *x.shape[1:]) for x in parts)
    asking = queries[..., None].astype("float32")
    if keys.shape[1] == channels:
        one.channels = (weights.mean(axis=2) * asking).sum(2) / np.maximum(asking.sum(2), 1)
    if keys.shape[1] == channels or keys.sum(axis=1).max() <= 1:
        one.weights = weights.sum(axis=1) / np.maximum(asking.sum(axis=1), 1)[:, None]
        one.keys, one.queries = keys.max(axis=1), queries.max(axis=1)


def _place_windows(one: Map, rows: int, grid: tuple[int, int]) -> None:
    """What each patch of a grid receives, where square windows of it ran as rows of the batch."""
    batch, heads, _, keys = one.weights.shape
    side, own = math.isqrt(keys), _coarser(grid, batch // rows * keys)
    if not own or side**2 != keys or batch % rows or math.gcd(*own) % side:
        return
    shape = (rows, own[0] // side, own[1] // side, heads, side, side)
    received = one.weights.mean(axis=2).reshape(shape).transpose(0, 3, 1, 4, 2, 5)
    # In Swin's last window, the patches that a shift wrapped round are hidden from the first one.
    seen = (one.weights[batch // rows - 1 :: batch // rows, :, 0] > 1e-30).any(axis=(0, 1))
    shift = [side - seen.reshape(side, side).any(axis=axis).sum() for axis in (1, 0)]
    weights = np.roll(received.reshape(rows, heads, *own), shift, (2, 3)) * rows / batch
    one.kind, one.weights, one.grid = "pooling", weights.reshape(rows, heads, 1, -1), own
    one.keys, one.queries = np.ones((rows, math.prod(own)), bool), np.ones((rows, 1), bool)


def _decodes(one: Map, crosses: list[Map]) -> bool:
    """Whether a self-attention is over the steps that ask a cross-attention.

    Where the keys of that look just the same, only a causal layer is taken for a decoder.
    """

    def likeness(steps: np.ndarray) -> int:
        return (steps.shape == one.keys.shape) + np.array_equal(steps, one.keys)

    as_queries = max((likeness(x.queries) for x in crosses), default=0)
    as_keys = max((likeness(x.keys) for x in crosses), default=0)
    if as_queries != as_keys or not as_queries:
        return as_queries > as_keys
    return any(x.layer is one.layer for x in crosses) or not np.triu(one.weights, 1).any()
