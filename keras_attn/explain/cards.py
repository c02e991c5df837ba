"""The explanations of one batch: what decided, and then where the model looked."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.explain import flow
from keras_attn.explain.attribution import is_own_baseline, scores_of
from keras_attn.explain.batches import is_text, row_count
from keras_attn.explain.explanation import Explanation
from keras_attn.explain.gated import Gated
from keras_attn.explain.layout import document_view, views_of
from keras_attn.explain.maps import DocumentMap, Map
from keras_attn.explain.naming import PADDING, Cut, Subject, cut, placed
from keras_attn.explain.reasons import Answer, answers, reason_views
from keras_attn.explain.structure import arranged
from keras_attn.explain.views import Card, Document, Overlay, Series, ShadedText, View
from keras_attn.explain.weights import Pass
from keras_attn.explain.words import as_text, as_words

_PER_ROW = ("tokens", "query_tokens", "series", "images", "titles")


@dataclasses.dataclass(frozen=True)
class Given:
    """The arguments of `explain_model`, checked.

    Attributes:
        decoder_tokens: What a decoder has read so far, if that is not `query_tokens`.
        found: The names of those that were found in the inputs, and so need fit no layer.
    """

    tokens: Any = None
    query_tokens: Any = None
    decoder_tokens: Any = None
    series: Any = None
    images: Any = None
    titles: Any = None
    channels: tuple[str, ...] = ()
    patch: tuple[int, int] | None = None
    grid: tuple[int, int] | None = None
    labels: list[str] | None = None
    target: Any = None
    baseline: Any = None
    method: str | None = None
    found: tuple[str, ...] = ()

    def rows(self, start: int, stop: int, last: bool = False) -> "Given":
        """Those of one batch."""
        names = [
            *_PER_ROW,
            *["target"] * (np.ndim(self.target) > 0 and type(self.target) is not tuple),
        ]
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        for name, x in given.items():
            if len(x) < stop or (last and len(x) > stop):
                raise ValueError(
                    f"`{name}` must have one entry for each row of `inputs`, but it has {len(x)}, "
                    f"and `inputs` has {stop}{'' if last else ' or more'}."
                )
        return dataclasses.replace(self, **{name: x[start:stop] for name, x in given.items()})

    def of(self, name: str, row: int) -> Any:
        return None if getattr(self, name) is None else getattr(self, name)[row]


def explain_pass(
    one: Pass, given: Given, start: int = 0, gate: Callable[[], Gated] | None = None
) -> list[Explanation]:
    """An explanation for each row of a batch, which follows `start` others."""
    if not (rows := row_count(one.inputs)):
        return []
    found = _maps(one, given)
    maps = [x for x in found if isinstance(x, Map)]
    documents = [(x, _document_names(x, given)) for x in found if isinstance(x, DocumentMap)]
    masks = [mask for x in maps for mask in (x.keys, x.queries)] + _id_masks(one.inputs)
    names = [_names(x, given, masks, maps) for x in maps]
    steps = None
    if given.series is not None:
        steps = placed(given.tokens, np.ones(given.series.shape[:2], bool), masks)
    said, gated, scores, remark = _decided(one, given, gate)
    if not (found or scores):
        raise ValueError(f"'{one.model.name}' has no attention to draw. {remark}".strip())
    paths = [path for path, _ in keras.tree.flatten_with_path(one.inputs)]
    titles = [""] * len(paths)
    if gated and sum(x.free.any() for x in gated.inputs) > 1:
        titles = [x[-1] if isinstance(x[-1], str) else f"input {x[-1]}" for x in paths]

    explained = []
    for row in range(rows):
        series, image = given.of("series", row), given.of("images", row)
        ticks = [word.text for word in steps[row]] if steps else None
        subject = Subject(series, given.channels, ticks, given.patch, image, given.grid)
        reasons, unused = [], [x for x in (given.of(y, row) for y in _PER_ROW[:2]) if x]
        if gated:
            reasons = reason_views(gated.inputs, scores, row, subject, unused, titles)
        _check_names(maps, names, given, named=bool(steps or documents or (gated and not unused)))
        cuts = [
            cut(x, row, *(side and side[row] for side in sides))
            for x, sides in zip(maps, names, strict=True)
        ]
        levels = [document_view(x, row, words and words[row]) for x, words in documents]
        shown = [x for x in cuts if x.weights.size]
        views = [*(x for x in levels if x.sentences), *views_of(shown, subject)]
        _check_drawn(views, given, maps)
        if any(isinstance(x, Series) for x in reasons):  # The lines are drawn once.
            views = [x.without_lines() if isinstance(x, Series) else x for x in views]
        title, answer = given.of("titles", row), said and said[row]
        notes = [title, answer.note, remark] if answer else [remark]
        notes.append(_note(cuts) if views or reasons else "Every step is padding.")
        title = answer.title if answer else title or f"Input {start + row + 1}"
        card = Card(title, " · ".join(filter(None, notes)), views, reasons, _key(answer))
        explained.append(_explanation(card, cuts, levels, answer))
    return explained


@contextlib.contextmanager
def _optional(part: str, required: bool = False) -> Iterator[None]:
    """A model may run only as it was called: on so many rows, say, or without gradients."""
    try:
        yield
    except Exception as error:
        if required or isinstance(error, Warning):
            raise
        warnings.warn(f"{part} is left out, since the model raised {error!r:.300}", stacklevel=6)


def _maps(one: Pass, given: Given) -> list[Any]:
    found, left_out = arranged(one.uses, row_count(one.inputs), len(given.channels), given.grid)
    if left_out:
        warnings.warn(
            f"There is no view for {left_out}: their weights are not (batch, heads, queries, "
            "keys), with or without the heads and queries. `attention_weights` returns them.",
            stacklevel=4,
        )
    paths = flow.Flow(one)
    with _optional("The rollout"):
        found = flow.with_rollouts(found, paths)
        has_grid = any(getattr(x, "grid", None) for x in found)
        if given.series is not None or given.images is not None or has_grid:
            found = flow.with_reach(found, paths)
        if given.series is not None and given.patch is None:
            found = flow.with_variables(found, paths, given.series.shape)
    return found


def _decided(one: Pass, given: Given, gate: Any) -> tuple[Any, Gated | None, list[Any], str]:
    """The answers, the inputs and their scores; or what to pass in order to get them."""
    if given.method is None:
        return None, None, [], ""
    if (found := answers(one.model, one.outputs, given.target, given.labels)) is None:
        return None, None, [], "To see what decided one of the model's outputs, pass `target=`."
    target, said = found
    with _optional("What decided", required=given.baseline is not None or not one.uses):
        gated = gate() if gate else Gated.of(one.model, one.inputs, given.baseline)
        if is_own_baseline(gated):
            return said, None, [], "To see what decided, pass more rows or a `baseline`."
        return said, gated, scores_of(gated, target, given.method), ""
    return said, None, [], ""


def _key(answer: Answer | None) -> tuple[str, str]:
    if answer is None:
        return "", ""
    if answer.is_class:
        return f"for “{answer.subject}”", "against it"
    return f"raises {answer.subject}", "lowers it"


def _id_masks(inputs: Any) -> list[np.ndarray]:
    """Where ids are not 0. They place the tokens in a model that has lost its mask."""
    arrays = (x for x in keras.tree.flatten(inputs) if len(getattr(x, "shape", ())) == 2)
    found = (ops.convert_to_numpy(x) for x in arrays if not is_text(x))
    return [x != 0 for x in found if x.dtype.kind in "iub"]


def _names(one: Map, given: Given, masks: list[np.ndarray], maps: list[Map]) -> tuple[Any, Any]:
    """The labels of the keys and of the queries, for each row; or None."""
    if one.kind == "channels":
        return None, None
    tokens = (given.decoder_tokens or given.query_tokens) if one.on_queries else given.tokens
    tokens = [as_words(given.channels)] * len(one.keys) if one.on_channels else tokens
    keys = placed(tokens, one.keys, masks)
    if one.kind == "pooling":
        return keys, None
    if one.kind == "self" and (one.on_queries or any(x.kind == "cross" for x in maps)):
        return keys, keys
    queries = placed(given.query_tokens, one.queries, masks)
    return (keys or queries, queries or keys) if one.kind == "self" else (keys, queries)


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


def _check_names(maps: list[Map], names: list[tuple], given: Given, named: bool) -> None:
    for side, (argument, axis) in enumerate((("tokens", "keys"), ("query_tokens", "queries"))):
        tokens = None if argument in given.found else getattr(given, argument)
        fitted = (x[side] for one, x in zip(maps, names, strict=True) if side or not one.on_queries)
        if tokens and not any(fitted) and not (named and (axis == "keys" or not maps)):
            sides = {one.name: getattr(one, axis) for one in maps}
            counts = (f"'{x}' {y.shape[1]} (real: {y.sum(1).tolist()})" for x, y in sides.items())
            raise ValueError(
                f"`{argument}` must name all the {axis} of a layer or the steps of an input, or "
                f"the real ones, but the rows have {[len(row) for row in tokens]} tokens. The "
                f"layers have: {', '.join(counts) or 'no attention'}."
            )


def _check_drawn(views: list[View], given: Given, maps: list[Map]) -> None:
    keys = {x.name: x.keys.shape[1] for x in maps if x.kind != "channels" and not x.on_channels}
    if not (views and keys):
        return
    if given.series is not None and not any(isinstance(x, Series) for x in views):
        raise ValueError(
            f"No layer attends over the {given.series.shape[1]} steps of `series`, or over patches "
            f"of them. Its axes must be (batch, steps, channels). The layers' keys are {keys}."
        )
    is_wanted = given.images is not None and (given.grid or "images" not in given.found)
    if is_wanted and not any(isinstance(x, Overlay) for x in views):
        cure = f"grid={given.grid} has more cells" if given.grid else "Pass `grid=(rows, columns)`"
        raise ValueError(
            f"No layer attends over a grid or patches of `images`. The layers' keys are {keys}. "
            f"{cure}."
        )


def _note(cuts: list[Cut]) -> str:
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


def _explanation(
    card: Card, cuts: list[Cut], documents: list[Document], answer: Answer | None
) -> Explanation:
    layers = {x.source.name: x.own_weights for x in cuts}
    fields: dict[str, Any] = {"tokens": [], "weights": np.zeros(0, "float32")}
    match card.reasons[:1]:
        case [ShadedText(words, rows)]:
            fields |= {"tokens": [word.text for word in words], "scores": rows["score"]}
        case [Series(scores=scores)]:
            fields["scores"] = scores
        case [Overlay(weights=maps)]:
            fields["scores"] = maps[-1]
    if cuts:
        last = cuts[-1]
        fields |= {"tokens": last.keys.labels, "weights": last.own_weights}
        fields["target_tokens"] = last.queries.labels if last.source.kind == "cross" else None
    for document in documents:
        lines = document.sentences
        weights = [line.weight * x for line in lines for x in line.word_weights]
        fields["tokens"] = [word.text for line in lines for word in line.words]
        fields["weights"] = layers[document.title] = np.array(weights, "float32")
        fields["sentences"] = [as_text(line.words) for line in lines]
        fields["sentence_weights"] = np.array([line.weight for line in lines], "float32")
    prediction, probability = (answer.prediction, answer.probability) if answer else (card[0], None)
    return Explanation(prediction, _card=card, probability=probability, layers=layers, **fields)
