"""What the axes of a layer's weights are, and which of their steps are padding."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.masking import first_given
from keras_attn.layers.core.query import Prepared
from keras_attn.layers.core.recording import Use
from keras_attn.layers.hierarchical import HierarchicalAttention

_NOT_VALUES = ("mask", "bias", "cache")
_ROW_NAMES = {"hops": "hop", "episodes": "episode", "groups": "group"}

Kind: TypeAlias = Literal["pooling", "self", "cross"]


@dataclasses.dataclass(frozen=True, eq=False)
class Map:
    """One use of a layer, for a batch.

    Attributes:
        kind: "pooling" has a single query; "self" and "cross" have a sequence of them.
        weights: `(batch, heads, queries, keys)`.
        keys, queries: `(batch, keys)` and `(batch, queries)`, and False at padding.
        head_name: What a head is, such as "hop". Empty if the layer has no such axis.
        grid: The rows and columns of the keys, if the layer was given a grid.
        values: What the layer attended over, if that is known.
        on_queries: Whether this is self-attention among another layer's queries: a decoder's.
        channels: `(batch, channels, keys)`, if the model ran each channel as a row of its batch.
    """

    name: str
    layer: keras.Layer
    kind: Kind
    weights: np.ndarray
    keys: np.ndarray
    queries: np.ndarray
    head_name: str = ""
    grid: tuple[int, ...] | None = None
    values: Any = None
    on_queries: bool = False
    channels: np.ndarray | None = None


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
    queries, values, key = _sides(use.arguments)
    parts = [np.asarray(x, "float32") for x in keras.tree.flatten(use.weights)]
    if any(x.ndim < 2 for x in parts):
        return None
    if isinstance(use.layer, HierarchicalAttention):
        return [DocumentMap(name, parts[0], _real(queries.mask, parts[0].shape), parts[1])]
    if isinstance(use.layer, keras.layers.Attention) and len(queries.steps) != 1:
        return None  # Keras's layer treated one of the axes as a second batch axis.

    names = [f"{name} {n}" for n in range(1, len(parts) + 1)] if parts[1:] else [name]
    own = queries._replace(mask=first_given(queries.mask, values.mask))
    fitting = [math.prod(x.steps) == parts[-1].shape[-1] for x in (queries, values)]
    is_own = any(same_values(queries.tensor, x) for x in (values.tensor, key))
    if is_own or values.tensor is None or fitting == [True, False]:
        found = [(x, own, own) for x in names]
    elif len(parts) == 2:
        found = [(f"{name} (self)", queries, queries), (f"{name} (cross)", queries, values)]
    else:
        found = [(x, queries, values) for x in names]
    maps: list[Any] = [_map(use, part, *x) for part, x in zip(parts, found, strict=True)]
    return None if None in maps else maps


def _sides(arguments: dict[str, Any]) -> tuple[_Side, _Side, Any]:
    """The queries, the values and the key among a call's arguments."""
    name = "query" if "query" in arguments else next(iter(arguments), "")
    query = arguments.get(name)
    given = {
        other: x
        for other, x in arguments.items()
        if other != name and not any(word in other for word in _NOT_VALUES)
        if isinstance(x, Prepared) or len(getattr(x, "shape", ())) > 2
    }
    if isinstance(query, list | tuple):  # Keras's `Attention`.
        tensors, masks = ([*(x or ()), None, None, None] for x in (query, arguments.get("mask")))
        return _Side(tensors[0], masks[0]), _Side(tensors[1], masks[1]), tensors[2]

    names = ("padding_mask", "mask", f"{name}_mask")
    queries = _Side(query, first_given(*map(arguments.get, names)))
    name = "value" if "value" in given else next(iter(given), "")
    value = given.get(name)
    if isinstance(value, Prepared):
        return queries, _Side(ops.swapaxes(value.value, 1, 2)[:, :, 0], value.mask), None
    names = (f"{name}_mask", "value_mask", "key_mask")
    return queries, _Side(value, first_given(*map(arguments.get, names))), given.get("key")


def same_values(one: Any, other: Any) -> bool:
    """By value, since Keras converts each argument by itself."""
    if one is other or one is None or other is None:
        return one is other
    if one.shape != other.shape:
        return False
    one, other = (ops.convert_to_numpy(x).astype("float32") for x in (one, other))
    return np.array_equal(one, other, equal_nan=True)


def _map(use: Use, weights: np.ndarray, name: str, queries: _Side, values: _Side) -> Map | None:
    if weights.ndim > 4 and weights.shape[2:] == (*queries.steps, *values.steps):
        weights = weights.reshape(*weights.shape[:2], math.prod(queries.steps), -1)
    if weights.ndim > 4 or not weights.size:
        return None
    if weights.ndim == 3 and weights.shape[2] == 1 and values.steps == weights.shape[1:2]:
        weights = weights[..., 0]  # Hand-written layers often take the softmax of (B, T, 1).

    head_name = next((x for key, x in _ROW_NAMES.items() if hasattr(use.layer, key)), "head")
    # Our pooling layers have learnt `queries`.
    pools = hasattr(use.layer, "queries") or not queries.steps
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
    kind: Kind
    if queries is values and query_count == key_count and not (pools or key_count == 1):
        kind, asking = "self", keys
    elif query_count == 1:
        kind, asking = "pooling", np.ones((batch, 1), bool)
    else:
        kind, asking = "cross", _real(queries.mask, (batch, query_count))
    is_grid = len(values.steps) == 2 and math.prod(values.steps) == key_count
    grid = values.steps if is_grid else None
    return Map(name, use.layer, kind, weights, keys, asking, head_name, grid, values.tensor)


def _real(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The mask in that shape; or all True, if there is none for these steps."""
    if mask is None or math.prod(mask.shape) != math.prod(shape):
        return np.ones(shape, bool)
    return ops.convert_to_numpy(mask).astype(bool).reshape(shape)
