"""The view for each layer that read one input."""

import itertools
import posixpath
from typing import Any

import numpy as np

from keras_attn.explain.maps import DocumentMap
from keras_attn.explain.naming import Cut, Names, Steps, Subject
from keras_attn.explain.overlays import grid_of, overlay_view, stack_overlay
from keras_attn.explain.series import series_view
from keras_attn.explain.structure import chain
from keras_attn.explain.views import (
    Document,
    Matrices,
    Overlay,
    Sentence,
    Series,
    ShadedText,
    Track,
    View,
)
from keras_attn.explain.words import first_pieces, sum_by_word

_MOST_NUMBERS = 100  # Beyond this many numbered steps, bars read better than shaded text.


def views_of(cuts: list[Cut], subject: Subject) -> list[View]:
    """A series or overlays where the keys are those of one, and otherwise tokens and matrices."""
    on_series = [cut for cut in cuts if _is_on_series(cut, subject)]
    views = [_series(on_series, subject)] if on_series else []
    matrices = []
    for stack in _stacks(cuts):
        last = stack[-1]
        if last.source.kind == "channels":
            views.append(_channels(last))
            continue
        image = None if last.keys.named or subject.image is None else subject.image.shape
        grid = grid_of(last.source, image, subject.grid)
        pictured = _is_on_series(last, subject)
        if grid and not pictured:
            views += _overlays(stack, grid, subject.image)
        if last.source.kind != "pooling":
            others = last.source.kind == "self" and any(x.source.kind != "self" for x in cuts)
            matrices += _matrices(stack, pictured or bool(grid) or others)
        elif not (pictured or grid):
            views.append(_pooling(last))
    return [*views, *sorted(matrices, key=lambda view: view.folded)]


def _overlays(stack: list[Cut], grid: tuple[int, ...], image: np.ndarray | None) -> list[Overlay]:
    """Of a stack of self-attention, each layer as a whole, and the heads only of the last."""
    if stack[0].source.kind != "self" or stack[-1].rollout is None:
        return [overlay_view(cut, grid, image) for cut in stack]
    return [stack_overlay(stack, grid, image), overlay_view(stack[-1], grid, image)]


def _is_on_series(cut: Cut, subject: Subject) -> bool:
    """Its keys are the steps, or patches of them. Keys that `tokens` name are something else."""
    one = cut.source
    if (
        subject.series is None
        or one.on_queries
        or one.grid
        or one.on_channels
        or one.kind == "channels"
    ):
        return False
    keys, steps = cut.source.keys.shape[1], len(subject.series)
    return keys == steps or (keys < steps and not cut.keys.named)


def _series(cuts: list[Cut], subject: Subject) -> View:
    values = subject.series
    if values is None:
        values = np.zeros((cuts[0].source.keys.shape[1], 0))
    steps = subject.steps or [str(step) for step in range(len(values))]
    return series_view(values, list(subject.channels), steps, cuts, subject.patch)


def _channels(cut: Cut) -> Series:
    weights, title = cut.weights[0, 0], f"{cut.source.name} · a bar for each channel"
    track = Track(title, weights, [], weights[None][:0])
    return Series(np.zeros((len(weights), 0)), [], cut.keys.captions("channel"), [track])


def _pooling(cut: Cut) -> View:
    if len(cut.keys.words) > _MOST_NUMBERS and not cut.keys.named:
        return _series([cut], Subject())
    rows = cut.rows() | ({} if cut.rollout is None else {"rollout": cut.rollout[0]})
    return ShadedText(cut.keys.words, rows, cut.source.name)


def _stacks(cuts: list[Cut]) -> list[list[Cut]]:
    """The layers of one kind over the same steps. A pooling stands alone."""
    stacks: dict[Any, list[Cut]] = {}
    for cut in cuts:
        key = chain(cut.source), cut.keys.places.tobytes(), cut.queries.places.tobytes()
        stacks.setdefault(key if cut.source.kind in ("self", "cross") else cut.source, []).append(
            cut
        )
    return list(stacks.values())


def _matrices(stack: list[Cut], folded: bool) -> list[Matrices]:
    """A grid for each run of layers that have as many heads. The last has the rollout."""
    first = stack[0]
    kind = "Self-attention" if first.source.kind == "self" else "Alignment"
    rows, columns = ([x.label for x in side.words] for side in (first.queries, first.keys))
    views = []
    for _, group in itertools.groupby(stack, lambda cut: len(cut.weights)):
        run = list(group)
        names = [cut.source.name for cut in run]
        which = f"{names[0]} to {names[-1]}" if names[2:] else " and ".join(names)
        view = Matrices(
            f"{kind} in {posixpath.commonpath(names) or which}",
            rows,
            columns,
            np.stack([cut.weights for cut in run]),
            run[-1].rollout if run[-1] is stack[-1] else None,
            folded,
            layers=names,
            head_name=run[0].source.head_name or "head",
            worded=(first.queries.named, first.keys.named),
        )
        views.append(view)
    return views


def document_view(one: DocumentMap, row: int, names: Names | None) -> Document:
    """A word that the model's sentences cut in two counts, whole, to the first of them."""
    real = one.real[row]
    words = Steps.of(real.ravel(), names).words
    weights = sum_by_word((one.words[row] * one.sentences[row, :, None])[real], words)
    starts = np.unique(np.nonzero(real)[0][first_pieces(words)], return_index=True)[1]
    sentences = []
    for start, stop in itertools.pairwise([*starts, len(words)]):
        total = float(weights[start:stop].sum())
        sentences.append(Sentence(words[start:stop], total, weights[start:stop] / (total or 1)))
    return Document(sentences, one.name)
