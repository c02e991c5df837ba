"""The views of one row: of each layer's weights, and of each input's scores."""

import itertools
import math
import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from keras_attn.explain.gated import Input
from keras_attn.explain.maps import Map, grid_of
from keras_attn.explain.pictures import as_pictures, is_pictures, mosaic
from keras_attn.explain.views import Line, Matrices, Overlay, Series, Text, Track, View, largest
from keras_attn.explain.words import Steps, Word, as_names, first_pieces, sum_by_word, word_matrix

_NEGLIGIBLE = 1e-6
_MOST_NUMBERS = 100  # Beyond this many numbered steps or features, a series reads better than text.
_MOST_QUERIES = 64
_MOST_CELLS = 56  # Along an image. Single pixels' scores are too speckled to read.


class Given(NamedTuple):
    """The arguments of `explain_model`, checked. The first seven have an entry for each row."""

    tokens: Any = None
    query_tokens: Any = None
    decoder_tokens: Any = None  # What a decoder has read so far, if that is not `query_tokens`.
    series: Any = None
    steps: Any = None  # The names of those of the series.
    images: Any = None
    titles: Any = None
    channels: Any = ()
    patch: Any = None
    grid: Any = None
    labels: list[str] | None = None
    target: Any = None
    baseline: Any = None
    method: str | None = None
    found: tuple[str, ...] = ()  # Which were found in the inputs, and so need fit no layer.

    def _per_row(self) -> dict[str, Any]:
        has_targets = not isinstance(self.target, tuple) and np.ndim(self.target) > 0
        names = [*self._fields[:7], *["target"] * has_targets]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def take(self, rows: int | slice) -> Self:
        return self._replace(**{name: x[rows] for name, x in self._per_row().items()})

    def check_rows(self, count: int, or_more: bool = False) -> None:
        for name, x in self._per_row().items():
            if len(x) < count or (len(x) > count and not or_more):
                rows = f"It has {len(x)}, for {count}{' or more' * or_more} rows."
                raise ValueError(f"`{name}` must have one entry for each row. {rows}")


class Cut(NamedTuple):
    """One row of a map, by word: `(heads, queries, keys)` weights, `(queries, keys)` rollout."""

    source: Map
    row: int
    weights: np.ndarray
    rollout: Any
    reach: np.ndarray  # Which queries' results reach the output; or all, if none does.
    queries: Steps
    keys: Steps

    @classmethod
    def of(cls, one: Map, row: int) -> Self:
        """Leave out the padding, but not a key to which a real query gave weight all the same."""
        weights, asking = one.weights[row], one.queries[row]
        used = weights[:, asking & one.keys[row].any()]
        shown = one.keys[row] | (used > _NEGLIGIBLE).any(axis=(0, 1))
        if one.kind == "self":
            asking = shown
        elif one.kind == "cross":
            asking = asking & shown.any() & weights.any(axis=(0, 2))
        queries, keys = Steps.of(asking, one.query_names, row), Steps.of(shown, one.key_names, row)

        def by_word(x: np.ndarray) -> np.ndarray:
            kept = x if asking.all() and shown.all() else x[..., asking, :][..., shown]
            return word_matrix(kept, queries.words, keys.words)

        rollout = None if one.rollout is None else by_word(one.rollout[row])
        reach = (one.reach & np.ones_like(one.queries))[row, asking][first_pieces(queries.words)]
        return cls(one, row, by_word(weights), rollout, reach | ~reach.any(), queries, keys)

    def in_place(self, weights: Any) -> np.ndarray:
        """`(..., shown keys)` with zeros for the masked keys, so that each keeps its place."""
        full = np.zeros((*np.shape(weights)[:-1], self.source.keys.shape[1]), "float32")
        full[..., self.keys.places] = weights
        return full

    def heads(self) -> dict[str, np.ndarray]:
        """Under names such as "hop 1" and "hop 2", and then a pooling's rollout."""
        named = {f"{self.source.head_name} {n}": x for n, x in enumerate(self.weights, 1)}
        named = named if len(named) > 1 else {"attention": self.weights[0]}
        is_rolled = self.rollout is not None and self.source.kind == "pooling"
        return named | {"rollout": self.rollout} if is_rolled else named

    def sentences(self) -> list[Line]:
        """A word that the model's sentences cut in two counts, whole, to the first of them."""
        words, weights, grid = self.keys.words, self.weights[0, 0], self.source.grid or (1,)
        starts = np.unique(self.keys.places[first_pieces(words)] // grid[-1], return_index=True)[1]
        parts = itertools.starmap(slice, itertools.pairwise([*starts, len(words)]))
        return [Line(f"{weights[x].sum():.1%}", words[x], weights[x]) for x in parts]


def attention_views(cuts: list[Cut], given: Given) -> list[View]:
    """A series or overlays where the keys are those of one, and otherwise tokens and matrices."""
    on_series = [cut for cut in cuts if _is_on_series(cut, given)]
    views: list[View] = [_tracks(on_series, given)] if on_series else []
    stacks: dict[Any, list[Cut]] = {}  # The layers of one kind that read the same steps in turn.
    for cut in cuts:
        one, places = cut.source, (cut.keys.places.tobytes(), cut.queries.places.tobytes())
        key = one.kind, one.on_queries, one.stack, one.weights.shape[2:], places
        stacks.setdefault(key if one.kind in ("self", "cross") else one, []).append(cut)
    for stack in stacks.values():
        last, name, kind = stack[-1], stack[-1].source.name, stack[-1].source.kind
        if kind == "document":
            views.append(Text(name, last.sentences(), is_document=True))
        elif kind == "channels":
            labels, weights = last.keys.labels("channel"), last.weights[0, 0]
            bars = Track(f"{name} · a bar for each channel", weights, [], weights[None][:0])
            views.append(Series(np.zeros((len(weights), 0)), [], labels, [bars]))
        else:
            overlays = [] if _is_on_series(last, given) else _overlays(stack, given)
            is_drawn = bool(overlays) or _is_on_series(last, given)
            others = kind == "self" and any(x.source.kind != "self" for x in cuts)
            if kind != "pooling":
                views += overlays + _matrices(stack, folded=is_drawn or others)
            else:
                views += overlays if is_drawn else [_pooling(last)]
    return sorted(views, key=lambda x: 1 + x.folded if isinstance(x, Matrices) else 0)


def _pooling(cut: Cut) -> View:
    if len(cut.keys.words) > _MOST_NUMBERS and not cut.keys.named:
        return _tracks([cut], Given(series=np.zeros((cut.source.keys.shape[1], 0))))
    heads = cut.heads()
    lines = [Line(name * (len(heads) > 1), cut.keys.words, x[0]) for name, x in heads.items()]
    return Text(cut.source.name, lines)


def _matrices(stack: list[Cut], folded: bool) -> list[View]:
    """A grid for each run of layers that have as many heads. The last has the rollout."""
    sides, views = (stack[0].queries, stack[0].keys), list[View]()
    kind = "Self-attention" if stack[0].source.kind == "self" else "Alignment"
    rows, columns = ([word.label for word in side.words] for side in sides)
    for run in (list(x) for _, x in itertools.groupby(stack, lambda cut: len(cut.weights))):
        names, weights = [cut.source.name for cut in run], np.stack([cut.weights for cut in run])
        which = f"{names[0]} to {names[-1]}" if names[2:] else " and ".join(names)
        title, head = f"{kind} in {posixpath.commonpath(names) or which}", run[0].source.head_name
        rollout = run[-1].rollout if run[-1] is stack[-1] else None
        view = Matrices(title, rows, columns, weights, rollout, folded, names, head or "head")
        views.append(view._replace(worded=(sides[0].named, sides[1].named)))
    return views


def _overlays(stack: list[Cut], given: Given) -> list[View]:
    """Of a stack that has a rollout, each layer as a whole, and the heads only of the last."""
    last, image, keys = stack[-1], given.images, stack[-1].source.keys.shape[1]
    shape = None if last.keys.named or image is None else image.shape
    grid, is_bag = last.source.grid, image is not None and image.ndim == 4
    if not is_bag:
        grid = grid_of(last.source, shape, given.grid)
    elif shape and shape[0] == keys and not (grid or last.source.on_queries):
        grid = mosaic(np.zeros((keys, 1, 1))).shape
    if not grid:
        return []
    image = np.full((*grid, 3), 255, "uint8") if image is None else image

    def overlay(title: str, cut: Cut, named: dict[str, np.ndarray]) -> View:
        kind, captions, cells = cut.source.kind, list(named), math.prod(grid)
        if kind == "cross" and len(cut.queries.words) <= _MOST_QUERIES:
            captions, rows = cut.queries.labels("query"), cut.weights.mean(axis=0)
        elif kind == "self" and keys > cells and cut.reach[0]:
            title, rows = f"{title} · from the class token", [x[0] for x in named.values()]
        else:
            title += " · mean over queries" * (kind != "pooling")
            rows = [x[cut.reach].mean(axis=0) for x in named.values()]
        weights = np.pad(cut.in_place(rows), [(0, 0), (0, max(cells - keys, 0))])[:, -cells:]
        return Overlay.of(title, image, captions, weights.reshape(-1, *grid))

    if last.source.kind != "self" or last.rollout is None:
        return [overlay(cut.source.name, cut, cut.heads()) for cut in stack]
    layers = {cut.source.name: cut.weights.mean(axis=0) for cut in stack}
    whole = overlay("Self-attention", last, layers | {"rollout": last.rollout})
    return [whole, overlay(last.source.name, last, last.heads())]


def _is_on_series(cut: Cut, given: Given) -> bool:
    """Its keys are the steps, or patches of them. Keys that `tokens` name are something else."""
    one, steps = cut.source, 0 if given.series is None else len(given.series)
    is_other = one.on_queries or one.grid or one.on_channels or one.kind == "channels"
    keys = one.keys.shape[1]
    return not is_other and (keys == steps or (keys < steps and not cut.keys.named))


def numbered_channels(count: int) -> list[str]:
    return ["series"] if count == 1 else [f"channel {n}" for n in range(count)]


def _series(given: Given, real: np.ndarray) -> tuple[Series, slice]:
    """Steps that are not real are gaps, and those at either end are not kept."""
    first, last = np.flatnonzero(real)[[0, -1]].tolist()
    kept, values = slice(first, last + 1), np.where(real[:, None], given.series, np.nan)
    steps = [x.text for x in given.steps] if given.steps else list(map(str, range(len(real))))
    return Series(values[kept], list(given.channels), steps[kept], []), kept


def _tracks(cuts: list[Cut], given: Given) -> Series:
    count = len(given.series)
    places = [cut.keys.places for cut in cuts if cut.source.keys.shape[1] == count]
    view, kept = _series(given, np.isin(range(count), np.hstack(places or [np.arange(count)])))
    for title, weights, rows, by_row in (x for cut in cuts for x in _received(cut, view.channels)):
        if (keys := len(weights)) == count:
            view.tracks.append(Track(title, weights[kept], rows, by_row[:, kept]))
            continue
        length, stride = given.patch or (count / keys, count / keys)
        if (keys - 1) * stride >= count:
            raise ValueError(f"With `patch={given.patch}`, {keys} keys run past {count} steps.")
        size = f"patches of {length:g} steps" if length % 1 == 0 else f"{keys} keys, spread evenly"
        track = Track(f"{title} · {size}", weights, rows, by_row, -kept.start, stride, length)
        view.tracks.append(track)
    return view


def _received(cut: Cut, channels: list[str]) -> Iterator[tuple]:
    """What each key gets from a layer, and from the last layer's rollout."""
    one, heads = cut.source, len(cut.weights)
    queries = "queries" if cut.reach.all() else "the queries that reach the output"
    means = [queries] * (one.kind != "pooling") + [f"{one.head_name}s"] * (heads > 1)
    rows, by_row = list[str](), cut.weights[:0, 0]
    if one.channels is not None:
        rows, by_row = channels, one.channels[cut.row][:, cut.keys.places]
        means.append("channels")
    elif one.kind == "cross":
        rows, by_row = cut.queries.labels("query"), cut.weights.mean(axis=0)
    elif one.kind == "pooling" and heads > 1:
        rows, by_row = list(cut.heads())[:heads], cut.weights[:, 0]
    title = f"{one.name} · mean over {' and '.join(means)}" if means else one.name
    by_row = cut.in_place(by_row)
    yield title, cut.in_place(cut.weights[:, cut.reach].mean(axis=(0, 1))), rows, by_row
    if one.is_last and cut.rollout is not None:
        yield f"{one.name} · rollout", cut.in_place(cut.rollout[cut.reach].mean(0)), [], by_row[:0]


def reason_views(inputs: list[Input], row: int, given: Given) -> list[View]:
    """Words, a series, an overlay, or a table's values."""
    views: list[View] = []
    features: list[tuple[str, float]] = []
    for one in (x for x in inputs if x.free[row].any()):
        title = one.title * any(x is not one and x.free[row].any() for x in inputs)
        values, scores = np.atleast_1d(one.values[row], one.scores[row])
        is_ids, has_image = one.padding is not None, given.images is not None and values.ndim > 1
        is_series = given.series is not None and len(values) == len(given.series)
        if not is_ids and (is_pictures(one.values.shape) or has_image):
            views.append(_scored_image(title, values, scores, given.images))
        elif is_ids or (one.names and values.ndim > 1):
            scores = scores.ravel() if is_ids else scores.sum(axis=1)
            places, words, _ = Steps.of(one.real[row] | (scores != 0), one.names, row)
            views.append(Text(title, [Line("", words, sum_by_word(scores[places], words))]))
        elif one.lookup is not None:  # Counts of words.
            vocabulary = as_names(one.lookup.get_vocabulary())
            features += [(vocabulary[n], scores[n]) for n in np.flatnonzero(values)]
        elif values.ndim == 1 and not is_series and (one.names or len(values) <= _MOST_NUMBERS):
            labels = Steps.of(np.ones(len(values)), one.names, row).labels(title or "feature")
            labels = labels if one.names or values[1:].size else [title or "input"]
            features += [(f"{x}={values[n]:.4g}", scores[n]) for n, x in enumerate(labels)]
        else:
            views.append(_scored_series(np.where(one.free[row], values, np.nan), scores, given))
    if features:
        texts, numbers = zip(*features, strict=True)
        views.append(Text("", [Line("", list(map(Word, texts)), np.array(numbers))]))
    scale = largest([x.lines[0] for x in views if isinstance(x, Text)])  # So they compare.
    return [x._replace(scale=scale) if isinstance(x, Text) else x for x in views]


def _scored_series(values: np.ndarray, scores: np.ndarray, given: Given) -> Series:
    values, scores = (x.reshape(len(x), -1) for x in (values, scores))
    if np.shape(given.series) != values.shape:
        given = Given(series=values, channels=numbered_channels(values.shape[1]))
    view, kept = _series(given, ~np.isnan(values).all(axis=1))
    return view._replace(scores=scores[kept])


def _scored_image(title: str, values: np.ndarray, scores: np.ndarray, image: Any) -> Overlay:
    image = as_pictures(np.nan_to_num(values[None]))[0] if image is None else image
    scores = scores.sum(axis=-1) if scores.ndim == image.ndim else scores
    captions, maps = [""], scores[None]
    if image.ndim == 4 and scores.ndim == 3:
        totals = np.broadcast_to(scores.mean(axis=(1, 2), keepdims=True), scores.shape)
        captions = ["each image as a whole", "its parts"]
        maps = np.stack([mosaic(totals), mosaic(scores)])
    step = math.ceil(max(scores.shape[-2:]) / _MOST_CELLS)
    for axis in (1, 2):
        maps = np.add.reduceat(maps, np.arange(0, maps.shape[axis], step), axis)
    return Overlay.of(title, image, captions, maps)._replace(signed=True)
