"""`explain_model`: a view of each attention layer of any Keras model."""

import dataclasses
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.explain.batches import row_count
from keras_attn.explain.explanation import Explanation, Explanations
from keras_attn.explain.images import as_pictures
from keras_attn.explain.layout import Subject, document_view, views_of
from keras_attn.explain.maps import DocumentMap, Map
from keras_attn.explain.naming import PADDING, Cut, as_names, cut, placed, token_rows
from keras_attn.explain.series import checked_pair, checked_series
from keras_attn.explain.structure import arranged
from keras_attn.explain.views import Card, Document, Overlay, Series, View
from keras_attn.explain.weights import Pass, passes
from keras_attn.explain.words import as_text

_PER_ROW = ("tokens", "query_tokens", "series", "images", "titles")


@dataclasses.dataclass(frozen=True)
class Given:
    """The caller's arguments, checked. `decoder_tokens` name what a decoder has read so far."""

    tokens: Any = None
    query_tokens: Any = None
    decoder_tokens: Any = None
    series: Any = None
    images: Any = None
    titles: Any = None
    channels: tuple[str, ...] = ()
    patch: tuple[int, int] | None = None
    grid: tuple[int, int] | None = None

    def rows(self, start: int, stop: int, last: bool = False) -> "Given":
        """Those of one batch."""
        given = {name: getattr(self, name) for name in _PER_ROW if getattr(self, name) is not None}
        for name, x in given.items():
            if len(x) < stop or (last and len(x) > stop):
                raise ValueError(
                    f"`{name}` must have one entry for each row of `inputs`, but it has {len(x)}, "
                    f"and `inputs` has {stop}{'' if last else ' or more'}."
                )
        return dataclasses.replace(self, **{name: x[start:stop] for name, x in given.items()})

    def of(self, name: str, row: int) -> Any:
        return None if getattr(self, name) is None else getattr(self, name)[row]


def explain_model(
    model: keras.Layer,
    inputs: Any,
    *,
    tokens: Any = None,
    query_tokens: Any = None,
    series: Any = None,
    images: Any = None,
    channels: Any = None,
    patch: tuple[int, int] | None = None,
    grid: tuple[int, int] | None = None,
    titles: Any = None,
    batch_size: int | None = None,
) -> Explanations:
    """Draw each attention layer of any Keras model, to show, save as a page, or plot.

    A warning names the layers that have no view, such as attention along one axis of a grid.

    Args:
        model, inputs, batch_size: As in `attention_weights`.
        tokens: For each row, a name for each key, or for each that is not padding. A document's
            may be a list for each sentence. Without them, the keys are numbered from 0. Tokens
            that fit no layer are refused.
        query_tokens: The same for the queries, such as a decoder's.
        series: `(batch, steps)` or `(batch, steps, channels)`, drawn as lines with the weights
            beneath. NaN is a gap. Fewer keys than steps are taken for equal patches. A model that
            runs each channel as a row of its batch, as PatchTST does, gets weights for each.
        images: `(batch, height, width)`, with or without 1 or 3 channels, to lie under the weights.
            One, two or five keys more than the grid has are taken for a class token and the tokens
            after it. A decoder gets an overlay for each query, up to 64.
        channels: A name for each channel of `series`.
        patch: The (length, stride) in steps of the patches of `series`, if they overlap.
        grid: The (rows, columns) of the patches of `images`, if they are not square.
        titles: A heading for each row.

    Returns:
        A sequence with an explanation for each row, whose `layers` has each layer's weights without
        padding. The sequence, an item and a slice each have `save_html(path)` and `plot()`.

    Example:
        >>> embedding = keras.layers.Embedding(100, 8, mask_zero=True)
        >>> model = keras.Sequential([embedding, keras_attn.AttentionPooling(name="pool")])
        >>> shown = keras_attn.explain_model(model, np.array([[7, 9, 0]]), tokens=[["a", "film"]])
        >>> shown.save_html("attention.html")
        >>> shown[0].layers["pool"].shape
        (2,)
    """
    if series is None and (channels is not None or patch is not None):
        raise ValueError("`channels` and `patch` describe `series`. Pass that too.")
    if images is None and grid is not None:
        raise ValueError("`grid` describes `images`. Pass those too.")
    series, channels = (None, []) if series is None else checked_series(series, channels)
    given = Given(
        tokens=token_rows("tokens", tokens),
        query_tokens=token_rows("query_tokens", query_tokens),
        series=series,
        images=None if images is None else as_pictures(images),
        titles=None if titles is None else as_names(titles),
        channels=tuple(channels),
        patch=checked_pair("patch", patch, "length, stride"),
        grid=checked_pair("grid", grid, "rows, columns"),
    )
    explained: list[Explanation] = []
    for one in passes(model, inputs, batch_size):
        start = len(explained)
        explained += explain_pass(one, given.rows(start, start + row_count(one.inputs)), start)
    given.rows(0, len(explained), last=True)
    return Explanations(explained)


def explain_pass(one: Pass, given: Given, start: int = 0) -> list[Explanation]:
    """An explanation for each row of a batch, which follows `start` others."""
    rows = row_count(one.inputs)
    found, left_out = arranged(one.uses, rows, len(given.channels))
    if rows and left_out:
        message = (
            f"There is no view for {left_out}: their weights are not (batch, heads, queries, "
            "keys), with or without the heads and queries. `attention_weights` returns them."
        )
        if not found:
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)
    maps = [x for x in found if isinstance(x, Map)]
    documents = [(x, _document_names(x, given)) for x in found if isinstance(x, DocumentMap)]
    masks = [mask for x in maps for mask in (x.keys, x.queries)] + _id_masks(one.inputs)
    names = [_names(x, given, masks, maps) for x in maps]
    steps = None
    if given.series is not None:
        steps = placed(given.tokens, np.ones(given.series.shape[:2], bool), masks)
    _check_names(maps, names, given, named=bool(steps or documents))

    explained = []
    for row in range(rows):
        cuts = [
            cut(x, row, *(side and side[row] for side in sides))
            for x, sides in zip(maps, names, strict=True)
        ]
        series, image = given.of("series", row), given.of("images", row)
        ticks = [word.text for word in steps[row]] if steps else None
        subject = Subject(series, given.channels, ticks, given.patch, image, given.grid)
        levels = [document_view(x, row, words and words[row]) for x, words in documents]
        shown = [x for x in cuts if x.weights.size]
        views = [*(x for x in levels if x.sentences), *views_of(shown, subject)]
        _check_drawn(views, subject, maps)
        title = given.of("titles", row) or f"Input {start + row + 1}"
        explained.append(_explanation(Card(title, _note(cuts, views), views), cuts, levels))
    return explained


def _id_masks(inputs: Any) -> list[np.ndarray]:
    """Where ids are not 0. They place the tokens in a model that has lost its mask."""
    arrays = (x for x in keras.tree.flatten(inputs) if len(getattr(x, "shape", ())) == 2)
    found = (ops.convert_to_numpy(x) for x in arrays)
    return [x != 0 for x in found if x.dtype.kind in "iub"]


def _names(one: Map, given: Given, masks: list[np.ndarray], maps: list[Map]) -> tuple[Any, Any]:
    """The labels of the keys and of the queries, for each row; or None."""
    tokens = (given.decoder_tokens or given.query_tokens) if one.on_queries else given.tokens
    keys = placed(tokens, one.keys, masks)
    if one.kind == "pooling":
        return keys, None
    if one.kind == "self" and (one.on_queries or any(x.kind == "cross" for x in maps)):
        return keys, keys
    queries = placed(given.query_tokens, one.queries, masks)
    return (keys or queries, queries or keys) if one.kind == "self" else (keys, queries)


def _check_names(maps: list[Map], names: list[tuple], given: Given, named: bool) -> None:
    for side, (argument, axis) in enumerate((("tokens", "keys"), ("query_tokens", "queries"))):
        tokens = getattr(given, argument)
        fitted = (x[side] for one, x in zip(maps, names, strict=True) if side or not one.on_queries)
        if tokens and not any(fitted) and not (named and axis == "keys"):
            sides = {one.name: getattr(one, axis) for one in maps}
            counts = (f"'{x}' {y.shape[1]} (real: {y.sum(1).tolist()})" for x, y in sides.items())
            raise ValueError(
                f"`{argument}` must name all the {axis} of a layer, or its real ones, but the rows "
                f"have {[len(row) for row in tokens]} tokens. The layers have: {', '.join(counts)}."
            )


def _check_drawn(views: list[View], subject: Subject, maps: list[Map]) -> None:
    keys = {one.name: one.keys.shape[1] for one in maps}
    if views and subject.series is not None and not any(isinstance(x, Series) for x in views):
        raise ValueError(
            f"No layer attends over the {len(subject.series)} steps of `series`, or over patches "
            f"of them. Its axes must be (batch, steps, channels). The layers' keys are {keys}."
        )
    if views and subject.image is not None and not any(isinstance(x, Overlay) for x in views):
        raise ValueError(
            "No layer attends over a grid or square patches of `images`. Pass `grid=(rows, "
            f"columns)`. The layers' keys are {keys}."
        )


def _document_names(one: DocumentMap, given: Given) -> Any:
    whole_sentences = np.broadcast_to(one.real.any(axis=2, keepdims=True), one.real.shape)
    names = placed(given.tokens, one.real, [whole_sentences])
    if given.tokens and names is None:
        words = [int(count) for count in one.real[0].sum(axis=1) if count]
        raise ValueError(
            "`tokens` must hold, for each document, a list of words for each sentence. In "
            f"'{one.name}', the first has sentences of {words} words. Received: "
            f"{[len(row) for row in given.tokens]} words"
        )
    return names


def _note(cuts: list[Cut], views: list[View]) -> str:
    if not views:
        return "Every step is padding."
    if any(np.isnan(x.weights).any() for x in cuts):
        return "Some weights are NaN, and are drawn as 0. Is there NaN in the inputs?"
    for one in (x for x in cuts if x.weights.size):
        share = one.weights[..., [word is PADDING for word in one.keys.words]].sum(axis=-1)
        if share.any():
            return (
                f"Padding takes {share.mean():.0%} of the weight in '{one.source.name}', which has "
                "no mask. `keras_attn.testing.check_padding` finds where it was lost."
            )
    return ""


def _explanation(card: Card, cuts: list[Cut], documents: list[Document]) -> Explanation:
    layers = {x.source.name: x.own_weights for x in cuts}
    fields: dict[str, Any] = {}
    if cuts:
        last = cuts[-1]
        tokens, weights = last.keys.labels, last.own_weights
        fields["target_tokens"] = last.queries.labels if last.source.kind == "cross" else None
    for document in documents:
        lines = document.sentences
        tokens = [word.text for line in lines for word in line.words]
        weights = np.array(
            [line.weight * x for line in lines for x in line.word_weights], "float32"
        )
        layers[document.title] = weights
        fields["sentences"] = [as_text(line.words) for line in lines]
        fields["sentence_weights"] = np.array([line.weight for line in lines], "float32")
    return Explanation(card.title, tokens, weights, card, layers=layers, **fields)
