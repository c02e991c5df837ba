"""What is shown, apart from how: the page and the plot draw the same four views."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from keras_attn.explain.pictures import mosaic
from keras_attn.explain.words import Word

DECIDED, LOOKED, EMPTY = "What decided", "Where the model looked", "The text is empty."
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MARKER = re.compile(r"(?i)\[(CLS|SEP|PAD|[BE]OS|START|END)]|<(/?s|pad|[be]os|start|end|\|\w+\|)>")


class Line(NamedTuple):
    name: str
    words: list[Word]
    weights: np.ndarray


class Text(NamedTuple):
    """Shaded words. With a `scale`, they have signed scores. A document has a line a sentence."""

    title: str
    lines: list[Line]
    scale: float = 0
    is_document: bool = False

    def shades(self) -> list[tuple[float, np.ndarray]]:
        """For each line, its own shade and its words', from -1 to 1 on one scale.

        A word's weight in its sentence is scaled by the root of the sentence's, as Yang et al. 2016
        do, so that a strong word in a weak sentence still shows.
        """
        totals = np.nan_to_num([x.weights.sum() * self.is_document for x in self.lines])
        roots = np.sqrt(np.where(totals > 0, totals, 1))
        lines = [x._replace(weights=x.weights / y) for x, y in zip(self.lines, roots, strict=True)]
        top = self.scale or largest(lines)
        depths = (np.clip(np.nan_to_num(x.weights) / top, -1, 1) for x in lines)
        return list(zip(shades(totals), depths, strict=True))


def largest(lines: list[Line]) -> float:
    """A marker such as `[CLS]` often has most of the weight, and would leave the words pale."""
    own = (x.weights[[not _MARKER.fullmatch(word.text) for word in x.words]] for x in lines)
    return max((abs(np.nan_to_num(x)).max(initial=0) for x in own), default=0) or 1


class Matrices(NamedTuple):
    """`(layers, heads, rows, columns)` weights. A `folded` view shows only on request."""

    title: str
    rows: list[str]
    columns: list[str]
    weights: np.ndarray
    rollout: np.ndarray | None = None
    folded: bool = False
    layers: Sequence[str] = ()
    head_name: str = "head"
    worded: tuple[bool, bool] = (True, True)  # Whether the labels are words, and not numbers.


class Overlay(NamedTuple):
    """A `(height, width, 3)` image in bytes, under each of `(steps, rows, columns)` weights."""

    title: str
    image: np.ndarray
    captions: list[str]
    weights: np.ndarray
    signed: bool = False
    wide: bool = False

    @classmethod
    def of(cls, title: str, image: np.ndarray, captions: list[str], weights: np.ndarray) -> Self:
        """The `image` may be a bag of them."""
        is_bag = image.ndim == 4
        return cls(title, mosaic(image) if is_bag else image, captions, weights, wide=is_bag)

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
    """Bars under a series, and a strip of any `rows`. Key i starts at `start + i * stride`."""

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
    """`(steps, channels)` values, with NaN for a gap. Signed `scores` colour their ground."""

    values: np.ndarray
    channels: list[str]
    steps: list[str]
    tracks: list[Track]
    scores: np.ndarray | None = None


View: TypeAlias = Text | Matrices | Overlay | Series


class Card(NamedTuple):
    """All that is shown of one input: where the model looked, and the `reasons` that decided."""

    title: str
    note: str
    views: Sequence[View] = ()
    reasons: Sequence[View] = ()
    key: tuple[str, ...] = ()  # What a positive score means, and a negative one.


def shades(weights: np.ndarray) -> np.ndarray:
    weights = np.nan_to_num(weights)
    return weights / (abs(weights).max(initial=0) or 1)


def visible(text: str) -> str:
    """`text` with a sign for each control character, which no font draws."""
    return _CONTROLS.sub(lambda match: " " if match[0].isspace() else "␦", text)
