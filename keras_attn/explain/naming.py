"""One row of a map, without its padding, and with its steps joined into named words."""

from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_attn.explain.maps import Map
from keras_attn.explain.words import Word, as_words, first_pieces, word_matrix

_NEGLIGIBLE = 1e-6

PADDING = Word("<pad>", 1, True)
"""Told by identity from a token of the caller's that is spelt the same."""

Names: TypeAlias = list[Word]
"""One for each step. A word of several pieces is followed by words of none."""


class Subject(NamedTuple):
    """What the caller says of one input. `series` is `(steps, channels)`, `steps` its labels."""

    series: np.ndarray | None = None
    channels: tuple[str, ...] = ()
    steps: list[str] | None = None
    patch: tuple[int, int] | None = None
    image: np.ndarray | None = None
    grid: tuple[int, int] | None = None


class Steps(NamedTuple):
    """The steps shown on one axis: their places in the batch, and their words or numbers."""

    places: np.ndarray
    words: list[Word]
    named: bool

    @classmethod
    def of(cls, shown: np.ndarray, names: Names | None) -> "Steps":
        places = np.flatnonzero(shown)
        if names is None:
            return cls(places, as_words(map(str, places)), False)
        words: list[Word] = []
        for name in (names[place] for place in places):
            if name.pieces or not words:
                words.append(name if name.pieces == 1 else name._replace(pieces=1))
            else:
                words[-1] = words[-1]._replace(pieces=words[-1].pieces + 1)
        return cls(places, words, True)

    @property
    def labels(self) -> list[str]:
        return [word.text for word in self.words]

    def captions(self, noun: str) -> list[str]:
        """The labels, with the `noun` before a bare number."""
        return self.labels if self.named else [f"{noun} {label}" for label in self.labels]


class Cut(NamedTuple):
    """One row of a map, by word: `(heads, queries, keys)` weights, `(queries, keys)` rollout."""

    source: Map
    row: int
    weights: np.ndarray
    rollout: np.ndarray | None
    queries: Steps
    keys: Steps

    @property
    def own_weights(self) -> np.ndarray:
        """Without the axes that the layer's own weights lack."""
        weights = self.weights[:, 0] if self.source.kind == "pooling" else self.weights
        return weights if self.source.head_name else weights[0]

    @property
    def reach(self) -> np.ndarray:
        """True at the queries whose results reach the model's output; or at all, if none does."""
        reach, places = self.source.reach, self.queries.places[first_pieces(self.queries.words)]
        own = np.ones(len(places), bool) if reach is None else reach[self.row, places]
        return own | ~own.any()

    def in_place(self, weights: np.ndarray) -> np.ndarray:
        """`(..., shown keys)` with zeros for the masked keys, so that each keeps its place."""
        full = np.zeros((*weights.shape[:-1], self.source.keys.shape[1]), "float32")
        full[..., self.keys.places] = weights
        return full

    def rows(self) -> dict[str, np.ndarray]:
        """A pooling's weights, under names such as "hop 1" and "hop 2"."""
        if len(self.weights) == 1:
            return {"attention": self.weights[0, 0]}
        return {f"{self.source.head_name} {n}": x for n, x in enumerate(self.weights[:, 0], 1)}


def cut(one: Map, row: int, keys: Names | None, queries: Names | None) -> Cut:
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
    sides = Steps.of(asking, queries), Steps.of(shown, keys)

    def by_word(x: np.ndarray) -> np.ndarray:
        kept = x if asking.all() and shown.all() else x[..., asking, :][..., shown]
        return word_matrix(kept, sides[0].words, sides[1].words)

    rollout = None if one.rollout is None else by_word(one.rollout[row])
    return Cut(one, row, by_word(weights), rollout, *sides)


def by_step(words: list[Word]) -> Names:
    """The names of the steps that spell the words."""
    return [x for word in words for x in (word, *[Word("", 0, False)] * (word.pieces - 1))]


def token_rows(argument: str, tokens: Any) -> list[Names] | None:
    """A caller's tokens. A document's may come in a list for each sentence."""
    if tokens is None:
        return None
    rows = _as_text(tokens)
    if isinstance(rows, str) or any(isinstance(row, str) for row in rows):
        raise ValueError(
            f"`{argument}` must hold a list of tokens for each row of the batch. For one row, "
            f"pass `[{argument}]`, and split a text into its tokens. Received: {tokens!r:.80}"
        )
    return [as_words(keras.tree.flatten(row)) for row in rows]


def as_names(values: Any) -> list[str]:
    """Titles, labels or the names of channels, from any container or a lone string."""
    return keras.tree.flatten(_as_text(values))


def _as_text(x: Any) -> Any:
    if ops.is_tensor(x):
        x = ops.convert_to_numpy(x)
    if isinstance(x, bytes):
        return x.decode(errors="replace")
    if isinstance(x, str) or not hasattr(x, "__iter__") or getattr(x, "ndim", 1) == 0:
        return str(x)
    return [_as_text(item) for item in x]


def placed(
    tokens: list[Names] | None, real: np.ndarray, others: list[np.ndarray]
) -> list[Names] | None:
    """A name for each step of each row of the mask `real`, or None if the tokens do not fit.

    A row's tokens name all its steps, or its real ones. Where a layer has lost the mask, one of
    the `others` may tell which those are.
    """
    if tokens is None:
        return None
    masks = [np.ones_like(real), real, *(x for x in others if x.shape == real.shape)]
    found = []
    for number, row in enumerate(tokens):
        mask = next((x[number] for x in masks if x[number].sum() == len(row)), None)
        if mask is None:
            return None
        names = iter(row)
        found.append([next(names) if named else PADDING for named in mask.ravel()])
    return found
