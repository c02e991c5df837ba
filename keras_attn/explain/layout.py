"""The view for each layer that read one input."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from keras_attn.explain.maps import DocumentMap
from keras_attn.explain.naming import Cut, labels
from keras_attn.explain.overlays import grid_of, overlay_view, stack_overlay
from keras_attn.explain.rollout import rollout
from keras_attn.explain.series import series_view
from keras_attn.explain.structure import chain
from keras_attn.explain.views import Document, Matrices, Overlay, Sentence, ShadedText, View
from keras_attn.explain.words import as_words

_MOST_NUMBERS = 100  # Beyond this many numbered steps, bars read better than shaded text.


class Subject(NamedTuple):
    """What the caller says of one input. `series` is `(steps, channels)`, `steps` its labels."""

    series: np.ndarray | None
    channels: list[str]
    steps: list[str] | None
    patch: tuple[int, int] | None
    image: np.ndarray | None
    grid: tuple[int, int] | None


def views_of(cuts: list[Cut], subject: Subject) -> list[View]:
    """A series or overlays where the keys are those of one, and otherwise tokens and matrices."""
    stacks = _stacks(cuts)
    rollouts = _rollouts(cuts, stacks)
    on_series = [cut for cut in cuts if _is_on_series(cut, subject)]
    views = [_series(on_series, rollouts, subject)] if on_series else []
    matrices = []
    for stack in stacks:
        last, name = stack[-1], stack[-1].source.name
        grid = grid_of(last.source, None if last.keys.named else subject.image, subject.grid)
        pictured = _is_on_series(last, subject)
        if grid and not pictured:
            views += _overlays(stack, rollouts.get(name), grid, subject.image)
        if last.source.kind != "pooling":
            others = last.source.kind == "self" and any(x.source.kind != "self" for x in cuts)
            matrices += _matrices(stack, rollouts.get(name), pictured or bool(grid) or others)
        elif not (pictured or grid):
            views.append(_pooling(last, rollouts))
    return [*views, *sorted(matrices, key=lambda view: view.folded)]


def _overlays(
    stack: list[Cut], rolled: np.ndarray | None, grid: tuple[int, ...], image: np.ndarray | None
) -> list[Overlay]:
    """Of a stack of self-attention, each layer as a whole, and the heads only of the last."""
    if stack[0].source.kind != "self" or rolled is None:
        return [overlay_view(cut, rolled, grid, image) for cut in stack]
    return [stack_overlay(stack, rolled, grid, image), overlay_view(stack[-1], None, grid, image)]


def _is_on_series(cut: Cut, subject: Subject) -> bool:
    """Its keys are the steps, or patches of them. Keys that `tokens` name are something else."""
    if subject.series is None or cut.source.on_queries or cut.source.grid:
        return False
    keys, steps = cut.source.keys.shape[1], len(subject.series)
    return keys == steps or (keys < steps and not cut.keys.named)


def _series(cuts: list[Cut], rollouts: dict[str, np.ndarray], subject: Subject) -> View:
    values = subject.series
    if values is None:
        values = np.zeros((cuts[0].source.keys.shape[1], 0))
    steps = subject.steps or [str(step) for step in range(len(values))]
    names = [cut.source.name for cut in cuts if cut.source.name in rollouts]
    # The last stands for the whole stack, and the pooling after it.
    reached = {name: rollouts[name].mean(axis=0) for name in names[-1:]}
    return series_view(values, subject.channels, steps, cuts, reached, subject.patch)


def _pooling(cut: Cut, rollouts: dict[str, np.ndarray]) -> View:
    name, count = cut.source.name, len(cut.keys.labels)
    if count > _MOST_NUMBERS and not cut.keys.named:
        return _series([cut], rollouts, Subject(None, [], None, None, None, None))
    rows = cut.rows() | ({"rollout": rollouts[name][0]} if name in rollouts else {})
    return ShadedText(as_words(cut.keys.labels), rows, np.zeros(count, bool), name)


def _stacks(cuts: list[Cut]) -> list[list[Cut]]:
    """The layers of one kind over the same steps. A pooling stands alone."""
    stacks: dict[Any, list[Cut]] = {}
    for cut in cuts:
        key = chain(cut.source), cut.keys.places.tobytes(), cut.queries.places.tobytes()
        stacks.setdefault(cut.source if cut.source.kind == "pooling" else key, []).append(cut)
    return list(stacks.values())


def _rollouts(cuts: list[Cut], stacks: list[list[Cut]]) -> dict[str, np.ndarray]:
    """`(queries, keys)` for the last of a stack of several layers, and for a pooling after it."""
    tops = {x[-1].source.name: x for x in stacks if len(x) > 1 and x[-1].source.kind == "self"}
    found, last = {}, None
    for cut in cuts:
        name, pools = cut.source.name, cut.source.kind == "pooling"
        if name in tops:
            found[name], last = rollout([x.weights for x in tops[name]]), cut
        elif pools and last and np.array_equal(cut.keys.places, last.keys.places):
            found[name] = cut.weights.mean(axis=0) @ found[last.source.name]
    return found


def _matrices(stack: list[Cut], rolled: np.ndarray | None, folded: bool) -> list[Matrices]:
    """A grid for each run of layers that have as many heads. The last has the rollout."""
    first = stack[0]
    kind = "Self-attention" if first.source.kind == "self" else "Alignment"
    rows, columns = ([x.text for x in as_words(y.labels)] for y in (first.queries, first.keys))
    views = []
    for _, group in itertools.groupby(stack, lambda cut: len(cut.weights)):
        run = list(group)
        names = [cut.source.name for cut in run]
        which = f"{names[0]} to {names[-1]}" if names[2:] else " and ".join(names)
        view = Matrices(
            f"{kind} in {which}",
            rows,
            columns,
            np.stack([cut.weights for cut in run]),
            rolled if run[-1] is stack[-1] else None,
            folded,
            layers=names,
            head_name=run[0].source.head_name or "head",
            worded=(first.queries.named, first.keys.named),
        )
        views.append(view)
    return views


def document_view(one: DocumentMap, row: int, tokens: list[Any] | None) -> Document | None:
    """None if the tokens fit neither the words in one list, nor a list for each sentence."""
    real = one.real[row]
    present = np.flatnonzero(real.any(axis=1))
    names: Any = [[str(word) for word in range(real.shape[1])]] * len(real)
    if tokens and not isinstance(tokens[0], str):
        numbers = range(len(real)) if len(tokens) == len(real) else present
        named = labels(tokens, real[numbers], []) if len(tokens) == len(numbers) else None
        names = named and dict(zip(numbers, named, strict=True))
    elif tokens is not None:
        named = labels([tokens], real.reshape(1, -1), [])
        names = named and np.array(named, object).reshape(real.shape)
    if names is None:
        return None
    sentences = [
        Sentence(
            as_words(itertools.compress(names[number], real[number])),
            float(one.sentences[row, number]),
            one.words[row, number, real[number]],
        )
        for number in present
    ]
    return Document(sentences, one.name)
