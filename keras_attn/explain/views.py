"""What is shown, apart from how: the page and the plot draw the same five views."""

import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from keras_attn.explain.words import Word

EMPTY = "The text is empty."

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class ShadedText(NamedTuple):
    """A line of words for each named row of weights."""

    words: list[Word]
    rows: dict[str, np.ndarray]
    title: str = ""

    def shades(self) -> np.ndarray:
        """From 0 to 1, on one scale, so that a row that looks everywhere stays pale."""
        return shades(np.array(list(self.rows.values())))


class Sentence(NamedTuple):
    """A sentence's weight in its document, and its words' weights in it."""

    words: list[Word]
    weight: float
    word_weights: np.ndarray


class Document(NamedTuple):
    """Sentences and words shaded together."""

    sentences: list[Sentence]
    title: str = ""

    def shades(self) -> list[tuple[float, np.ndarray]]:
        """From 0 to 1, for each sentence and its words.

        A word's weight is scaled by the root of its sentence's, as Yang et al. 2016 do, so that
        a strong word in a weak sentence still shows.
        """
        words = [np.sqrt(line.weight) * line.word_weights for line in self.sentences]
        top = max((row.max() for row in words), default=0) or 1
        lines = shades(np.array([line.weight for line in self.sentences]))
        return [(line, row / top) for line, row in zip(lines, words, strict=True)]


class Matrices(NamedTuple):
    """`(layers, heads, rows, columns)` weights. A `folded` view shows only on request.

    Attributes:
        layers: Their names, where they have any.
        worded: Whether the labels of the rows, and of the columns, are words and not numbers.
    """

    title: str
    rows: list[str]
    columns: list[str]
    weights: np.ndarray
    rollout: np.ndarray | None = None
    folded: bool = False
    layers: Sequence[str] = ()
    head_name: str = "head"
    worded: tuple[bool, bool] = (True, True)


class Overlay(NamedTuple):
    """A `(height, width, 3)` image in bytes, under each of `(steps, rows, columns)` weights."""

    image: np.ndarray
    captions: list[str]
    weights: np.ndarray
    title: str = ""

    @property
    def has_colour(self) -> bool:
        """The weights lie over the image in grey, so one that has colour is also shown bare."""
        return bool((self.image != self.image[..., :1]).any())


class Track(NamedTuple):
    """Weights under a series. Key i covers `length` steps, from `start + i * stride`.

    Attributes:
        weights: `(keys,)`, drawn as bars.
        rows, row_weights: Names and `(rows, keys)` for a strip under the bars, if there is one.
    """

    title: str
    weights: np.ndarray
    rows: list[str]
    row_weights: np.ndarray
    start: float = 0
    stride: float = 1
    length: float = 1

    @property
    def extent(self) -> tuple[float, float]:
        """The steps that the bars span. Where patches overlap, each has the middle of its own."""
        left = self.start + (self.length - self.stride) / 2
        return left, left + self.stride * len(self.weights)


class Series(NamedTuple):
    """`(steps, channels)` values, with NaN for a gap, and the weights that lie under them."""

    values: np.ndarray
    channels: list[str]
    steps: list[str]
    tracks: list[Track]


View: TypeAlias = ShadedText | Document | Matrices | Overlay | Series


class Card(NamedTuple):
    """All that is shown of one input."""

    title: str
    note: str
    views: Sequence[View]


def checked_weights(weights: np.ndarray) -> np.ndarray:
    """A caller's own weights in float32, unless they cannot be drawn."""
    weights = weights.astype("float32")
    if not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError("`weights` must be finite and at least 0. Pass weights, not raw scores.")
    return weights


def shades(weights: np.ndarray) -> np.ndarray:
    """Weights over the largest of them. NaN is 0."""
    weights = np.nan_to_num(weights)
    return weights / (weights.max(initial=0) or 1)


def visible(text: str) -> str:
    """`text` with a sign for each control character, which no font draws."""
    return _CONTROLS.sub(lambda match: " " if match[0].isspace() else "␦", text)
