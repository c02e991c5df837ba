"""What is shown, apart from how: the page and the plot draw the same five views."""

import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from keras_attn.explain.words import Word

DECIDED, LOOKED = "What decided", "Where the model looked"
EMPTY = "The text is empty."

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class ShadedText(NamedTuple):
    """A line of words for each named row. With a `scale`, the rows are signed scores."""

    words: list[Word]
    rows: dict[str, np.ndarray]
    title: str = ""
    scale: float | None = None

    @property
    def largest(self) -> float:
        """Of the words' weights. A marker often has most of it, and would leave the words pale."""
        weights = abs(np.nan_to_num(list(self.rows.values())))
        return weights[:, [not word.is_special for word in self.words]].max(initial=0)

    def shades(self) -> np.ndarray:
        """From -1 to 1, on one scale, so that a row that looks everywhere stays pale."""
        weights = np.nan_to_num(list(self.rows.values()))
        return np.clip(weights / (self.scale or self.largest or 1), -1, 1)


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
    signed: bool = False
    wide: bool = False

    def shades(self) -> np.ndarray:
        """From -1 to 1. Of signed scores, the strongest hundredth all have the deepest colour."""
        sizes = abs(np.nan_to_num(self.weights)).reshape(len(self.weights), -1)
        tops = np.quantile(sizes, 0.99 if self.signed else 1, axis=1, method="higher")
        tops = np.where(tops > 0, tops, sizes.max(axis=1) + 1e-30)
        return np.clip(np.nan_to_num(self.weights) / tops[:, None, None], -1, 1)

    @property
    def is_shown_bare(self) -> bool:
        """The weights lie over the image in grey, and scores hide it, so it is shown bare too."""
        return self.signed or bool((self.image != self.image[..., :1]).any())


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
    """`(steps, channels)` values, with NaN for a gap, and the weights that lie under them.

    Signed `scores`, in the shape of the values, colour the ground behind the lines.
    """

    values: np.ndarray
    channels: list[str]
    steps: list[str]
    tracks: list[Track]
    scores: np.ndarray | None = None

    def without_lines(self) -> "Series":
        return self._replace(values=self.values[:, :0], channels=[])


View: TypeAlias = ShadedText | Document | Matrices | Overlay | Series


class Card(NamedTuple):
    """All that is shown of one input.

    Attributes:
        views: Where the model looked.
        reasons: What decided.
        key: What a positive score there means, and a negative one.
    """

    title: str
    note: str
    views: Sequence[View]
    reasons: Sequence[View] = ()
    key: tuple[str, str] = ("", "")


def checked_weights(weights: np.ndarray) -> np.ndarray:
    """A caller's own weights in float32, unless they cannot be drawn."""
    weights = weights.astype("float32")
    if not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError("`weights` must be finite and at least 0. Pass weights, not raw scores.")
    return weights


def shades(weights: np.ndarray) -> np.ndarray:
    """Weights or scores over the largest in size. NaN is 0."""
    weights = np.nan_to_num(weights)
    return weights / (abs(weights).max(initial=0) or 1)


def visible(text: str) -> str:
    """`text` with a sign for each control character, which no font draws."""
    return _CONTROLS.sub(lambda match: " " if match[0].isspace() else "␦", text)
