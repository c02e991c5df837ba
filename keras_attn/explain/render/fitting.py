"""Reducing long inputs to what a page or a plot has room for. Sizes are in the page's pixels."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_attn.explain.views import Matrices, Series, Track
from keras_attn.explain.words import Word, word_matrix

COLUMNS = 1000  # A series is drawn in at most this many, each with its extremes.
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


def fitted(view: Matrices) -> tuple[Matrices, list[Axis], bool, str]:
    """The view in blocks of steps, its two axes, whether it is long, and a note.

    Beside the 1 in a causal layer's first row, the weights of a long input would all be pale.
    """
    affordable = math.isqrt(_MOST_WEIGHTS // math.prod(view.weights.shape[:2]))
    most = min(max(affordable, _SHORTEST_REDUCED), _LONGEST_SIDE)
    sides = list(zip((view.rows, view.columns), view.worded, strict=True))
    blocks = [_blocks(x, len(x) if y and len(x) <= _LONGEST_SIDE else most) for x, y in sides]
    cell, axes = _SMALL_CELL if max(map(len, blocks)) > 30 else _CELL, []
    for (labels, worded), words, across in zip(sides, blocks, (False, True), strict=True):
        size, width = words[0].pieces, min(cell, _ROOM / len(words))
        marks = [(step // size, text) for step, text in ticks(labels, width / size, across)]
        has_all, texts = worded and len(labels) <= _MOST_WORDS, [word.text for word in words]
        axes.append(Axis(texts, cell, None) if has_all else Axis(texts, width, marks))
    queries, keys = (x[0].pieces for x in blocks)
    is_long = min(view.weights.shape[2:]) > _MOST_WORDS
    note = f"A cell is the mean of {queries} queries' weights, summed over {keys} keys. "
    note *= queries * keys > 1
    note += "Weights above a typical row's largest all have the deepest colour." * is_long
    rollout = None if view.rollout is None else np.nan_to_num(word_matrix(view.rollout, *blocks))
    weights = np.nan_to_num(word_matrix(view.weights, *blocks))
    return view._replace(weights=weights, rollout=rollout), axes, is_long, note.strip()


def _blocks(labels: list[str], most: int) -> list[Word]:
    size = math.ceil(len(labels) / most) or 1
    parts = (labels[start : start + size] for start in range(0, len(labels), size))
    return [Word(f"{x[0]} … {x[-1]}" if x[1:] else x[0], len(x)) for x in parts]


def ticks(labels: list[str], width: float, across: bool = True) -> list[tuple[int, str]]:
    """Steps of that `width` at a round distance, far enough apart for their labels."""
    letters = min(max(map(len, labels)), 20)
    room = _LETTER * (letters + 1 + 4 * (width < _CELL)) if across else _CELL * (1 + (width < 8))
    rounds: Iterator[int] = (x * 10**power for power in itertools.count() for x in (1, 2, 5))
    if not labels[0].isdecimal():  # Intervals of 3, 6, 12 and 24 suit months and hours.
        rounds = itertools.chain((1, 2), (3 * 2**power for power in itertools.count()))
    every = next(x for x in rounds if x * width >= room)
    first = -int(labels[0]) % every if labels[0].isdecimal() else 0
    end = len(labels) - across * int(_LETTER * max(letters - 4, 0) / 2 / width)  # Before the edge.
    return [(step, shortened(labels[step], 20)) for step in range(first, end, every) or [0]]


def shortened(text: str, letters: int = 24) -> str:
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
    blocks, keys = _blocks(track.rows, _MOST_ROWS), [Word("")] * len(track.weights)
    rows, means = [x.text for x in blocks], word_matrix(track.row_weights, blocks, keys)
    return track._replace(weights=np.nan_to_num(track.weights), rows=rows, row_weights=means)


def strip_labels(rows: list[str]) -> tuple[int, list[tuple[int, str]]]:
    """The height of a strip, and the rows that are labelled."""
    if len(rows) <= _MOST_CHANNELS:
        return _SMALL_CELL * len(rows), list(enumerate(rows))
    return 3 * len(rows), [(2, rows[0].split(" … ")[0]), (len(rows) - 3, rows[-1].split(" … ")[-1])]


def peaks(weights: np.ndarray) -> np.ndarray:
    """The weight or score of largest size in each column, so that a single step still shows."""
    starts = np.unique(np.arange(COLUMNS) * weights.shape[-1] // COLUMNS)
    high, low = (x.reduceat(weights, starts, axis=-1) for x in (np.maximum, np.minimum))
    return np.where(high >= -low, high, low)


def line(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Each column's lowest and highest step, their heights from 0 to 1, and the scale's labels."""
    steps = np.arange(len(values))
    if np.isnan(values).all():
        return steps[:1], values[:1], ["", ""]
    if len(values) > 2 * COLUMNS:
        filled = [np.nan_to_num(values, nan=x) for x in (np.inf, -np.inf)]
        parts = np.array_split(steps, COLUMNS)
        steps = np.unique([(x[filled[0][x].argmin()], x[filled[1][x].argmax()]) for x in parts])
    low, high = np.nanmin(values), np.nanmax(values)
    heights = (values[steps] - low) / (high - low) if high > low else values[steps] * 0 + 0.5
    pairs = [[f"{x:.{digits}g}" for x in (high, low)] for digits in range(4, 9)]
    return steps, heights, next((x for x in pairs if x[0] != x[1] and "e+0" not in x[0]), pairs[0])
