"""One row of a map, without its padding, and with a name for each step."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attn.explain.maps import Map
from keras_attn.explain.views import named_rows

_NEGLIGIBLE = 1e-6


class _Padding(str):
    """A label that no token of the caller's is, however that is spelt."""


PADDING = _Padding("<pad>")


class Steps(NamedTuple):
    """The steps shown on one axis: their places in the batch, and their names or numbers."""

    places: np.ndarray
    labels: list[str]
    named: bool

    def captions(self, noun: str) -> list[str]:
        """The labels, with the `noun` before a bare number."""
        return self.labels if self.named else [f"{noun} {label}" for label in self.labels]

    @property
    def padding(self) -> np.ndarray:
        """True at the steps that the caller's tokens left out."""
        return np.array([label is PADDING for label in self.labels], bool)


class Cut(NamedTuple):
    """One row of a map. `weights` is `(heads, queries, keys)`, of the steps that are shown."""

    source: Map
    row: int
    weights: np.ndarray
    queries: Steps
    keys: Steps

    @property
    def own_weights(self) -> np.ndarray:
        """Without the axes that the layer's own weights lack."""
        weights = self.weights[:, 0] if self.source.kind == "pooling" else self.weights
        return weights if self.source.head_name else weights[0]

    def in_place(self, weights: np.ndarray) -> np.ndarray:
        """`(..., shown keys)` with zeros for the masked keys, so that each keeps its place."""
        full = np.zeros((*weights.shape[:-1], self.source.keys.shape[1]), "float32")
        full[..., self.keys.places] = weights
        return full

    def rows(self) -> dict[str, np.ndarray]:
        """A pooling's weights for each head, hop, group or episode."""
        return named_rows(self.source.head_name, self.weights[:, 0])


def token_rows(argument: str, tokens: Any) -> list[list[Any]] | None:
    """A list for each row, of strings; or for a document, of lists of strings."""
    if tokens is None:
        return None
    rows = _as_text(tokens)
    if isinstance(rows, str) or any(isinstance(row, str) for row in rows):
        raise ValueError(
            f"`{argument}` must hold a list of tokens for each row of the batch. For one row, "
            f"pass `[{argument}]`, and split a text into its tokens. Received: {tokens!r:.80}"
        )
    return rows


def _as_text(x: Any) -> Any:
    if ops.is_tensor(x):
        x = ops.convert_to_numpy(x)
    if isinstance(x, bytes):
        return x.decode(errors="replace")
    if isinstance(x, str) or not hasattr(x, "__iter__") or getattr(x, "ndim", 1) == 0:
        return str(x)
    return [_as_text(item) for item in x]


def labels(
    tokens: list[list[Any]] | None, real: np.ndarray, others: list[np.ndarray]
) -> list[list[str]] | None:
    """A label for each step of each row of the mask `real`, or None if the tokens do not fit.

    A row's tokens name all its steps, or its real ones. Where a layer has lost the mask, one of
    the `others` may tell which those are.
    """
    if tokens is None or not all(isinstance(token, str) for row in tokens for token in row):
        return None
    masks = [np.ones_like(real), real, *(x for x in others if x.shape == real.shape)]
    found = []
    for number, row in enumerate(tokens):
        mask = next((x[number] for x in masks if x[number].sum() == len(row)), None)
        if mask is None:
            return None
        names = iter(row)
        found.append([next(names) if named else PADDING for named in mask])
    return found


def cut(one: Map, row: int, keys: list[str] | None, queries: list[str] | None) -> Cut:
    """Leave out the padding, but not a key to which a real query gave weight all the same."""
    weights = one.weights[row]
    asking = one.queries[row] & one.keys[row].any()
    shown = one.keys[row] | (weights[:, asking] > _NEGLIGIBLE).any(axis=(0, 1))
    if one.kind == "self":
        asking = shown
    elif one.kind == "cross":
        asking = asking & weights.any(axis=(0, 2))
    else:
        asking = one.queries[row]
    if not (asking.all() and shown.all()):
        weights = weights[:, asking][..., shown]
    return Cut(one, row, weights, _steps(asking, queries), _steps(shown, keys))


def _steps(shown: np.ndarray, names: list[str] | None) -> Steps:
    places = np.flatnonzero(shown)
    return Steps(places, [names[x] if names else str(x) for x in places], names is not None)
