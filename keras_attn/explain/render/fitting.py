"""Reducing long inputs to what a page or a plot has room for. Sizes are in the page's pixels."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_attn.explain.views import Matrices, Series, Track
from keras_attn.explain.words import Word, word_matrix

COLUMNS = 1000
"""A series is drawn in at most this many columns, each with its extremes."""

_LONGEST_SIDE, _SHORTEST_REDUCED = 300, 64
_MOST_WEIGHTS = 1_500_000  # In one reduced view, which then takes 4 MB of a page.
_MOST_WORDS = 120  # A longer side is fitted to `_ROOM`, and only some steps are labelled.
_ROOM, _CELL, _SMALL_CELL, _LETTER = 540, 24, 16, 8
_MOST_CHANNELS, _MOST_ROWS = 16, 48


class Axis(NamedTuple):
    """A label for each cell. With `ticks`, only those are written: pairs of a cell and a text."""

    labels: list[str]
    cell: float
    ticks: list[tuple[int, str]] | None
    block: int


class Fitted(NamedTuple):
    """Matrices in blocks of steps. As for a word's pieces, keys are summed, queries averaged."""

    rows: Axis
    columns: Axis
    weights: np.ndarray
    rollout: np.ndarray | None

    @property
    def is_long(self) -> bool:
        """Beside the 1 in a causal layer's first row, the weights of a long input are all pale."""
        return all(len(x.labels) * x.block > _MOST_WORDS for x in (self.rows, self.columns))

    @property
    def note(self) -> str:
        blocks = self.rows.block, self.columns.block
        reduced = (
            f"A cell is the mean of {blocks[0]} queries' weights, summed over {blocks[1]} keys. "
        )
        clipped = "Weights above a typical row's largest all have the deepest colour."
        return (reduced * (blocks != (1, 1)) + clipped * self.is_long).strip()

    def clipped(self, weights: np.ndarray) -> np.ndarray:
        """One matrix as it is coloured: if it is long, up to the median of its rows' largest."""
        typical = np.sort(weights.max(axis=1))[len(weights) // 2]
        return np.minimum(weights, typical) if self.is_long and typical else weights


def fitted(view: Matrices) -> Fitted:
    """The view, with no side longer than can be drawn."""
    affordable = math.isqrt(_MOST_WEIGHTS // math.prod(view.weights.shape[:2]))
    side = min(max(affordable, _SHORTEST_REDUCED), _LONGEST_SIDE)
    sides = list(zip((view.rows, view.columns), view.worded, strict=True))
    blocks = [
        _blocks(x, len(x) if worded and len(x) <= _LONGEST_SIDE else side) for x, worded in sides
    ]
    longest = max(len(x) for x in blocks)
    cell = _SMALL_CELL if longest > 30 else _CELL
    rows, columns = (
        _axis(labels, words, worded, cell, across)
        for (labels, worded), words, across in zip(sides, blocks, (False, True), strict=True)
    )

    def reduced(weights: np.ndarray) -> np.ndarray:
        return np.nan_to_num(word_matrix(weights, *blocks))

    rollout = None if view.rollout is None else reduced(view.rollout)
    return Fitted(rows, columns, reduced(view.weights), rollout)


def _blocks(labels: list[str], most: int) -> list[Word]:
    size = -(-len(labels) // most)
    parts = (labels[start : start + size] for start in range(0, len(labels), size))
    return [Word(f"{x[0]} … {x[-1]}" if x[1:] else x[0], len(x), True) for x in parts]


def _axis(labels: list[str], blocks: list[Word], worded: bool, cell: float, across: bool) -> Axis:
    texts, size = [block.text for block in blocks], blocks[0].pieces
    if worded and len(labels) <= _MOST_WORDS:
        return Axis(texts, cell, None, size)
    cell = min(cell, _ROOM / len(blocks))
    marks = ticks(labels, cell / size, across)
    return Axis(texts, cell, [(step // size, text) for step, text in marks], size)


def ticks(labels: list[str], width: float, across: bool = True) -> list[tuple[int, str]]:
    """Steps of that `width` at a round distance, far enough apart for their labels."""
    letters = min(max(map(len, labels)), 20)
    room = _LETTER * (letters + 1 + 4 * (width < _CELL)) if across else _CELL * (1 + (width < 8))
    rounds: Iterator[int] = (x * 10**power for power in itertools.count() for x in (1, 2, 5))
    if not labels[0].isdecimal():  # Intervals of 3, 6, 12 and 24 suit months and hours.
        rounds = itertools.chain((1, 2), (3 * 2**power for power in itertools.count()))
    every = next(x for x in rounds if x * width >= room)
    first = -int(labels[0]) % every if labels[0].isdecimal() else 0
    # The last label must fit before the edge.
    end = len(labels) - across * int(_LETTER * max(letters - 4, 0) / 2 / width)
    marked = range(first, end, every) or [0]
    return [(step, shortened(labels[step], 20)) for step in marked]


def shortened(text: str, letters: int = 24) -> str:
    """`text`, cut to end in an ellipsis if it is longer."""
    return text if len(text) <= letters else text[: letters - 1] + "…"


def fitted_series(view: Series) -> tuple[Series, str]:
    """The view with no more channels and rows than can be drawn, and a note if any are lost."""
    count = len(view.channels)
    sizes = np.zeros(count) if view.scores is None else abs(view.scores).sum(axis=0)
    kept = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_CHANNELS])
    which = f"first {len(kept)}" if view.scores is None else f"{len(kept)} that counted most"
    note = f"Of {count} channels, the {which} are drawn." * (count > _MOST_CHANNELS)
    scores = None if view.scores is None else view.scores[:, kept]
    channels, tracks = [view.channels[n] for n in kept], list(map(_fitted_track, view.tracks))
    return Series(view.values[:, kept], channels, view.steps, tracks, scores), note


def _fitted_track(track: Track) -> Track:
    track = track._replace(weights=np.nan_to_num(track.weights))
    if not track.rows:
        return track
    blocks = _blocks(track.rows, _MOST_ROWS)
    parts = np.split(track.row_weights, np.cumsum([block.pieces for block in blocks])[:-1])
    means = np.nan_to_num([part.mean(axis=0) for part in parts])
    return track._replace(rows=[block.text for block in blocks], row_weights=means)


def strip_labels(rows: list[str]) -> tuple[int, list[tuple[int, str]]]:
    """The height of a strip's rows, and those that are labelled."""
    if len(rows) <= _MOST_CHANNELS:
        return _SMALL_CELL, list(enumerate(rows))
    return 3, [(2, rows[0].split(" … ")[0]), (len(rows) - 3, rows[-1].split(" … ")[-1])]


def peaks(weights: np.ndarray, columns: int = COLUMNS) -> np.ndarray:
    """The weight or score of largest size in each column, so that a single step still shows."""
    count = weights.shape[-1]
    if count <= columns:
        return weights
    starts = np.arange(columns) * count // columns
    high, low = (x.reduceat(weights, starts, axis=-1) for x in (np.maximum, np.minimum))
    return np.where(high >= -low, high, low)


def bar_gap(bars: int) -> float:
    """The room on each side of a bar, as a share of the whole width. Narrow bars have none."""
    return (bars <= 100) / COLUMNS


def line(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The steps to draw, and their heights from 0 to 1: each column's lowest and highest."""
    steps = np.arange(len(values))
    if len(values) > 2 * COLUMNS:
        filled = [np.nan_to_num(values, nan=x) for x in (np.inf, -np.inf)]
        parts = np.split(steps, np.arange(1, COLUMNS) * len(values) // COLUMNS)
        steps = np.unique([(x[filled[0][x].argmin()], x[filled[1][x].argmax()]) for x in parts])
    low, high = value_range(values)
    heights = (values[steps] - low) / (high - low) if high > low else values[steps] * 0 + 0.5
    return steps, heights


def value_range(values: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest value that is no gap."""
    known = values[~np.isnan(values)]
    return (float(known.min()), float(known.max())) if known.size else (0, 0)


def range_labels(values: np.ndarray) -> list[str]:
    """The highest and the lowest value, with enough digits to tell them apart."""
    if np.isnan(values).all():
        return ["", ""]
    low, high = value_range(values)
    pairs = ([f"{x:.{digits}g}" for x in (high, low)] for digits in range(4, 9))
    return next(
        (x for x in pairs if x[0] != x[1] and "e+0" not in x[0]), [f"{high:.4g}", f"{low:.4g}"]
    )
