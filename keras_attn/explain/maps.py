"""What the axes of a layer's weights are, and which of their steps are padding."""

import dataclasses
import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.masking import first_given, mask_of
from keras_attn.layers.core.recording import Axes, Use

_NOT_VALUES = ("mask", "bias", "cache")


@dataclasses.dataclass(frozen=True, eq=False)
class Map:
    """One array of one use of a layer, for a batch.

    Attributes:
        kind: "pooling" has a single query; "self" and "cross" have a sequence of them. The keys
            of "channels" are features, and not steps.
        use: The key of the layer's use in `attention_weights`.
        weights: `(batch, heads, queries, keys)`.
        keys, queries: `(batch, keys)` and `(batch, queries)`, and False at padding.
        head_name: What a head is, such as "hop". Empty if the layer has no such axis.
        grid: The rows and columns of the keys, if the layer was given a grid.
        values: What the layer attended over, if that is known.
        on_queries: Whether this is self-attention among another layer's queries: a decoder's.
        channels: `(batch, channels, keys)`, if the model ran each channel as a row of its batch.
        rollout: `(batch, queries, keys)` through the layers before it, if there are any.
        stack: Equal for layers that run one after another.
        is_last: Whether no later attention reads its steps.
        reach: `(batch, queries)`, and False where the model's output does not depend on the result.
        on_channels: Whether the keys are the channels of a series, as in iTransformer.
    """

    name: str
    use: str
    layer: keras.Layer
    kind: str
    weights: np.ndarray
    keys: np.ndarray
    queries: np.ndarray
    head_name: str = ""
    grid: tuple[int, ...] | None = None
    values: Any = None
    on_queries: bool = False
    channels: np.ndarray | None = None
    rollout: np.ndarray | None = None
    stack: str = ""
    is_last: bool = True
    reach: np.ndarray | None = None
    on_channels: bool = False


class DocumentMap(NamedTuple):
    """`(batch, sentences, words)` weights and mask, and `(batch, sentences)` weights."""

    name: str
    words: np.ndarray
    real: np.ndarray
    sentences: np.ndarray


class _Side(NamedTuple):
    """The tensor of the queries or of the values, and its mask. Either may be unknown."""

    tensor: Any
    mask: Any

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(getattr(self.tensor, "shape", ())[1:-1])


def maps_of(name: str, use: Use) -> list[Map | DocumentMap] | None:
    """The maps in one use's weights, or None if their axes are not understood."""
    parts = [np.asarray(x, "float32") for x in keras.tree.flatten(use.weights)]
    if declared := getattr(use.layer, "weight_axes", ())[: len(parts)]:
        found = [(axes, *_declared_sides(use.arguments, axes)) for axes in declared]
    elif not (found := _guessed(use, parts)):
        return None
    if found[0][0].kind == "words":
        return [DocumentMap(name, parts[0], _real(found[0][2].mask, parts[0].shape), parts[1])]
    kinds = [axes.kind for axes, *_ in found]
    ends = [f"({x})" if kinds.count(x) == 1 else n for n, x in enumerate(kinds, 1)]
    names = [f"{name} {end}" for end in ends] if parts[1:] else [name]
    arrays = zip(names, parts, found, strict=True)
    maps: list[Any] = [_map(name, use, own, part, *sides) for own, part, sides in arrays]
    return None if None in maps else maps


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
    if (
        own
        or values.tensor is None
        or any(same_values(queries.tensor, x) for x in (values[0], key))
    ):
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
    """The queries, the values and the key among a call's arguments."""
    name = "query" if "query" in arguments else next(iter(arguments), "")
    query = arguments.get(name)
    if isinstance(query, list | tuple):  # Keras's `Attention`.
        tensors, masks = ([*(x or ()), None, None, None] for x in (query, arguments.get("mask")))
        return _Side(tensors[0], masks[0]), _Side(tensors[1], masks[1]), tensors[2]
    given = {
        other: x
        for other, x in arguments.items()
        if other != name and not any(word in other for word in _NOT_VALUES)
        if len(getattr(x, "shape", ())) > 2
    }
    names = ("padding_mask", "mask", f"{name}_mask")
    queries = _Side(query, first_given(*map(arguments.get, names)))
    name = "value" if "value" in given else next(iter(given), "")
    mask = first_given(*map(arguments.get, (f"{name}_mask", "value_mask", "key_mask")))
    return queries, _Side(given.get(name), mask), given.get("key")


def same_values(one: Any, other: Any) -> bool:
    """By value, since Keras converts each argument by itself."""
    if one is other or one is None or other is None:
        return one is other
    if one.shape != other.shape:
        return False
    one, other = (ops.convert_to_numpy(x).astype("float32") for x in (one, other))
    return np.array_equal(one, other, equal_nan=True)


def _map(
    key: str, use: Use, name: str, weights: np.ndarray, axes: Axes, queries: _Side, values: _Side
) -> Map | None:
    if axes.kind in ("channels", "places"):
        return _gate(Map(name, key, use.layer, axes.kind, weights, weights, weights), values)
    if weights.ndim > 4 and weights.shape[2:] == (*queries.steps, *values.steps):
        weights = weights.reshape(*weights.shape[:2], math.prod(queries.steps), -1)
    if weights.ndim > 4 or not weights.size:
        return None
    if weights.ndim == 3 and weights.shape[2] == 1 and values.steps == weights.shape[1:2]:
        weights = weights[..., 0]  # Hand-written layers often take the softmax of (B, T, 1).

    head_name, pools = axes.rows, axes.kind == "pooling" or not queries.steps
    if weights.ndim == 2 or (weights.ndim == 3 and pools):
        weights = weights[..., None, :]
    if weights.ndim == 3:
        weights, head_name = weights[:, None], ""

    batch, _, query_count, key_count = weights.shape
    keys = _real(values.mask, (batch, key_count))
    seen = use.arguments.get("attention_mask")
    if len(getattr(seen, "shape", ())) > 2 and not name.endswith("(cross)"):
        seen = ops.convert_to_numpy(seen).astype(bool)
        keys = keys & _real(seen.any(axis=tuple(range(1, seen.ndim - 1))), keys.shape)
    if queries is values and query_count == key_count and not (pools or key_count == 1):
        kind, asking = "self", keys
    elif query_count == 1:
        kind, asking = "pooling", np.ones((batch, 1), bool)
    else:
        kind, asking = "cross", _real(queries.mask, (batch, query_count))
    is_grid = len(values.steps) == 2 and math.prod(values.steps) == key_count
    grid = values.steps if is_grid else None
    return Map(name, key, use.layer, kind, weights, keys, asking, head_name, grid, values.tensor)


def _gate(one: Map, values: _Side) -> Map:
    """A gate's places are drawn as a pooling's keys, and a volume a slice at a time."""
    batch, steps = len(one.weights), values.steps if one.kind == "places" else ()
    real = _real(values.mask if steps else None, one.weights.shape)
    shape = (batch, steps[0] if steps[2:] else 1, 1, -1)
    return dataclasses.replace(
        one,
        kind="pooling" if steps else "channels",
        weights=(one.weights * real).reshape(shape),
        keys=real.reshape(shape).max(axis=(1, 2)),
        queries=np.ones((batch, 1), bool),
        head_name="slice" * (len(steps) > 2),
        grid=steps[-2:] if steps[1:] else None,
        values=values.tensor,
    )


def _real(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The mask in that shape; or all True, if there is none for these steps."""
    if mask is None or math.prod(mask.shape) != math.prod(shape):
        return np.ones(shape, bool)
    return ops.convert_to_numpy(mask).astype(bool).reshape(shape)
