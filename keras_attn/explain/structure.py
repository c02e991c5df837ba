"""What several uses of layers are together: a decoder's steps, a document, a stack."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from keras_attn.explain.maps import DocumentMap, Map, maps_of, same_values
from keras_attn.explain.overlays import coarser
from keras_attn.layers.core.recording import Use


def arranged(
    uses: dict[str, Use], rows: int, channels: int, grid: tuple[int, int] | None = None
) -> tuple[list[Map | DocumentMap], list[str]]:
    """The maps of a batch of `rows`, and the names of the layers that give none.

    `channels` are those of the series, which a model may run as separate rows.
    """
    found = {key: maps_of(key, use) for key, use in uses.items()}
    maps = _with_loops_joined([one for key in found for one in found[key] or ()])
    maps = [_from_windows(one, rows, grid) for one in _with_documents(maps, rows)]
    maps = [_unfolded(one, rows, channels) for one in maps]
    fitting = [one for one in maps if _batch(one) == rows]
    left_out = [key for key in found if found[key] is None]
    left_out += [one.name for one in maps if _batch(one) != rows]
    return _with_sides(fitting), left_out


def chain(one: Map) -> tuple:
    """Equal for the layers of one stack. A cross-attention's second use starts another."""
    use = one.name.partition(":")[2].partition(" ")[0]
    steps = ((mask.shape, mask.tobytes()) for mask in (one.keys, one.queries))
    return (one.kind, one.on_queries, one.stack or use, *steps)


def _batch(one: Map | DocumentMap) -> int:
    return len(one.weights if isinstance(one, Map) else one.words)


def _pools(one: Any) -> bool:
    return isinstance(one, Map) and one.kind == "pooling"


def _uses(first: Map, maps: list[Any]) -> list[Map]:
    """The uses of a layer that pools, on inputs of one shape."""
    alike = (x for x in maps if _pools(x) and x.weights.shape == first.weights.shape)
    return [x for x in alike if x.layer is first.layer]


def _replaced(maps: list[Any], parts: list[Map], whole: Any) -> list[Any]:
    rest = {id(part) for part in parts[1:]}
    return [whole if x is parts[0] else x for x in maps if id(x) not in rest]


def _with_loops_joined(maps: list[Any]) -> list[Any]:
    """A decoder's loop asks one query at a time of the same values. Those are one alignment."""
    for first in filter(_pools, maps):
        steps = _uses(first, maps)
        if len(steps) > 1 and all(same_values(x.values, first.values) for x in steps):
            weights = np.concatenate([x.weights for x in steps], axis=2)
            queries = np.ones((len(weights), len(steps)), bool)
            whole = dataclasses.replace(first, kind="cross", weights=weights, queries=queries)
            maps = _replaced(maps, steps, whole)
    return maps


def _with_documents(maps: list[Any], rows: int) -> list[Any]:
    """Words pooled for each of n sentences, and then a pooling of n keys, are a document.

    The sentences come one use at a time, as in `TimeDistributed`, or as rows of one batch.
    """
    poolings = [x for x in maps if _pools(x)]
    for first, last in itertools.combinations(poolings, 2):
        uses = _uses(first, maps)
        count = last.weights.shape[-1]
        if last.layer is first.layer or _batch(last) != rows or count < 2:
            continue
        if any(x is last for x in maps) and len(uses) * _batch(first) == rows * count:
            shape = (rows, count, -1)
            words = np.stack([x.weights.mean(axis=(1, 2)) for x in uses], axis=1).reshape(shape)
            real = np.stack([x.keys for x in uses], axis=1).reshape(shape)
            name = f"{first.name} and {last.name}"
            whole = DocumentMap(name, words, real, last.weights.mean(axis=(1, 2)))
            maps = _replaced(maps, [*uses, last], whole)
    return maps


def _unfolded(one: Any, rows: int, channels: int) -> Any:
    """One row of several: each channel of a series, as in PatchTST, or each text of a pair."""
    if not isinstance(one, Map) or _batch(one) <= rows or _batch(one) % rows:
        return one
    weights, keys, queries = (
        x.reshape(rows, -1, *x.shape[1:]) for x in (one.weights, one.keys, one.queries)
    )
    if keys.shape[1] != channels and keys.sum(axis=1).max() > 1:
        return one
    asking = queries[..., None].astype("float32")
    received = (weights.mean(axis=2) * asking).sum(axis=2) / np.maximum(asking.sum(axis=2), 1)
    return dataclasses.replace(
        one,
        weights=weights.sum(axis=1) / np.maximum(asking.sum(axis=1), 1)[:, None],
        keys=keys.max(axis=1),
        queries=queries.max(axis=1),
        channels=received if keys.shape[1] == channels else None,
    )


def _from_windows(one: Any, rows: int, grid: tuple[int, int] | None) -> Any:
    """What each patch of a grid receives, where square windows of it ran as rows of the batch."""
    if not (grid and isinstance(one, Map) and one.kind == "self" and _batch(one) > rows):
        return one
    batch, heads, _, keys = one.weights.shape
    side, own = math.isqrt(keys), coarser(grid, batch // rows * keys)
    if not own or side**2 != keys or batch % rows or own[0] % side or own[1] % side:
        return one
    shape = (rows, own[0] // side, own[1] // side, heads, side, side)
    received = one.weights.mean(axis=2).reshape(shape).transpose(0, 3, 1, 4, 2, 5)
    # In Swin's last window, the patches that a shift wrapped round are hidden from the first one.
    seen = (one.weights[batch // rows - 1 :: batch // rows, :, 0] > 1e-30).any(axis=(0, 1))
    shift = [side - x.sum() for x in (seen.reshape(side, side).any(axis=axis) for axis in (1, 0))]
    weights = np.roll(received.reshape(rows, heads, *own), shift, (2, 3)) * rows / batch
    real = np.ones((rows, math.prod(own)), bool)
    weights = weights.reshape(rows, heads, 1, -1)
    return Map(one.name, one.use, one.layer, "pooling", weights, real, real[:, :1], "head", own)


def _with_sides(maps: list[Any]) -> list[Any]:
    """Mark a decoder's self-attention: it is over the steps that ask a cross-attention.

    Where the keys of that look just the same, only a causal layer is taken for a decoder.
    """
    crosses = [x for x in maps if isinstance(x, Map) and x.kind == "cross"]

    def on_queries(one: Map) -> bool:
        def likeness(steps: np.ndarray) -> int:
            return (steps.shape == one.keys.shape) + np.array_equal(steps, one.keys)

        as_queries = max((likeness(x.queries) for x in crosses), default=0)
        as_keys = max((likeness(x.keys) for x in crosses), default=0)
        if as_queries != as_keys or not as_queries:
            return as_queries > as_keys
        return any(x.layer is one.layer for x in crosses) or not np.triu(one.weights, 1).any()

    return [
        dataclasses.replace(x, on_queries=on_queries(x))
        if isinstance(x, Map) and x.kind == "self"
        else x
        for x in maps
    ]
