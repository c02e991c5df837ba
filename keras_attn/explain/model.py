import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.explain import layout, words
from keras_attn.explain.answers import Answer, answers
from keras_attn.explain.attribution import METHODS, is_own_baseline, scores_of
from keras_attn.explain.batches import batches, is_dataset, is_float, is_text
from keras_attn.explain.explanation import Explanation, Explanations
from keras_attn.explain.flow import Flow
from keras_attn.explain.gated import Gated, Input, as_inputs, tokenizer_of
from keras_attn.explain.layout import Cut, Given
from keras_attn.explain.maps import Map, maps_of
from keras_attn.explain.pictures import as_pictures, is_pictures
from keras_attn.explain.views import Card, Overlay, Series, Text, View
from keras_attn.explain.weights import Pass, passes
from keras_attn.layers.core import checks

_SIDES = {"tokens": "keys", "query_tokens": "queries"}


def explain_model(
    model: keras.Layer,
    inputs: Any,
    *,
    tokens: Any = None,
    labels: Any = None,
    target: Any = None,
    baseline: Any = None,
    method: str | None = "integrated_gradients",
    query_tokens: Any = None,
    series: Any = None,
    images: Any = None,
    channels: Any = None,
    patch: tuple[int, int] | None = None,
    grid: tuple[int, int] | None = None,
    titles: Any = None,
    batch_size: int | None = None,
) -> Explanations:
    """Draw a model's answer, what decided it, and each attention layer: as a page or a plot.

    Args:
        model, inputs, target, baseline: As in `attribute`. If the output is a sequence or a grid,
            what decided is drawn only for a `target`.
        tokens: For each row, a name for each id, key or feature, or for each that is not padding.
            A document's may be a list for each sentence. Or the `TextVectorization` or tokenizer
            that made the ids; one inside the model is found. Otherwise steps are numbered from 0.
        labels: A name for each class, or for each column of the output. One sigmoid takes two.
        method: One of `attribute`'s, or None for the attention alone, which is quicker.
        query_tokens, channels, titles: Names for the queries, such as a decoder's; for the channels
            of `series`; and for the rows.
        series: `(batch, steps)` or `(batch, steps, channels)`, drawn as lines with the weights
            beneath. NaN is a gap. Fewer keys than steps are taken for equal patches. A model that
            runs each channel as a row of its batch, as PatchTST does, gets weights for each.
        images: As in `explain_images`, or bags of them, `(batch, images, height, width, channels)`.
            By default an input with 1 or 3 channels. Up to 64 queries get an overlay each.
        patch: The (length, stride) in steps of the patches of `series`, if they overlap.
        grid: The (rows, columns) of the patches of `images`, after any class token and registers.
            Needed for oblong patches, over 16 such tokens, or windows run as rows, as Swin's are.
        batch_size: As in `attention_weights`.

    Returns:
        An explanation for each row, with its `prediction`, `probability`, signed `scores`, and the
        unpadded weights of its `layers`. An item, a slice or all have `save_html(path)` and
        `plot()`. A warning names any layer that has no view.

    Example:
        >>> embedding = keras.layers.Embedding(100, 8, mask_zero=True)
        >>> head = keras.layers.Dense(2, activation="softmax")
        >>> model = keras.Sequential([embedding, keras_attn.AttentionPooling(name="pool"), head])
        >>> shown = keras_attn.explain_model(model, np.array([[7, 9, 0]]), tokens=[["a", "film"]])
        >>> shown[0].scores.shape, shown[0].layers["pool"].shape
        ((2,), (2,))
    """
    if series is None and (channels is not None or patch is not None):
        raise ValueError("`channels` and `patch` describe `series`. Pass that too.")
    speller = tokens if hasattr(tokens, "spell") or hasattr(tokens, "get_vocabulary") else None
    series, channels = (None, []) if series is None else _checked_series(series, channels)
    given = Given(
        tokens=None if speller else words.token_rows("tokens", tokens),
        query_tokens=words.token_rows("query_tokens", query_tokens),
        series=series,
        images=None if images is None else as_pictures(images),
        titles=None if titles is None else words.as_names(titles),
        channels=channels,
        patch=checked_pair("patch", patch, "length, stride"),
        grid=checked_pair("grid", grid),
        labels=None if labels is None else words.as_names(labels),
        target=target,
        baseline=baseline,
        method=checks.option("method", method, (*METHODS, None)),
    )
    # All the batches of arrays share one baseline.
    whole = functools.cache(lambda: Gated.of(model, next(batches(model, inputs)), baseline))
    explained: list[Explanation] = []
    for one in (x for x in passes(model, inputs, batch_size, required=not method) if x.rows):
        rows = slice(len(explained), len(explained) + one.rows)
        given.check_rows(rows.stop, or_more=True)
        gate = None if is_dataset(inputs) else lambda rows=rows: whole().take(rows)
        explained += explain_pass(one, _completed(given.take(rows), one, speller), rows.start, gate)
    given.check_rows(len(explained))
    return Explanations(explained)


def checked_pair(name: str, pair: Any, meaning: str = "rows, columns") -> Any:
    if pair is not None and np.shape(pair) != (2,):
        raise ValueError(f"`{name}` must be the pair ({meaning}). Received: {name}={pair!r}")
    return None if pair is None else tuple(checks.size(name, x) for x in pair)


def _checked_series(series: Any, channels: Any) -> tuple[np.ndarray, list[str]]:
    try:
        values = np.asarray(ops.convert_to_numpy(series), "float64")
    except (TypeError, ValueError) as error:
        raise ValueError(f"`series` must be an array of numbers: {error}") from error
    if values.ndim not in (2, 3) or 0 in values.shape[1:]:
        raise ValueError(
            "`series` must be (batch, steps) or (batch, steps, channels). For one series, pass "
            f"`series[None]`. Received: shape {values.shape}"
        )
    values = np.atleast_3d(np.where(np.isfinite(values), values, np.nan))
    count = values.shape[2]
    names = layout.numbered_channels(count) if channels is None else words.as_names(channels)
    if len(names) != count:
        raise ValueError(f"`channels` must name each of the {count}. Received: {len(names)} names")
    return values, names


def _completed(given: Given, one: Pass, speller: Any) -> Given:
    """With the tokens and images that the inputs themselves tell."""
    leaves, speller = keras.tree.flatten(one.inputs), speller or tokenizer_of(one.model)
    spelt = []
    if any(map(is_text, leaves)):
        read = (x for x in as_inputs(one.model, one.inputs) if x.lookup and not is_float(x.values))
        spelt = [words.spelt(x.lookup, x.values) for x in read]
    elif speller:
        ids = [ops.convert_to_numpy(x) for x in leaves if not is_float(x)]
        spelt = [words.spelt(speller, x) for x in ids if x is ids[0] or x.max() > 1]  # No masks.
    found: dict[str, Any] = dict(zip(_SIDES, spelt, strict=False))
    pictures = [x for x in leaves if is_pictures(getattr(x, "shape", ()))]
    if given.images is None and pictures:
        found["images"] = as_pictures(np.nan_to_num(ops.convert_to_numpy(pictures[0])))
    elif given.images is None and given.grid:
        raise ValueError("`grid` describes `images`. Pass those too.")
    found = {name: x for name, x in found.items() if getattr(given, name) is None}
    return given._replace(**found, found=tuple(found))


def explain_pass(one: Pass, given: Given, start: int = 0, gate: Any = None) -> list[Explanation]:
    """An explanation for each row of a batch, which follows `start` others."""
    maps = _maps(one, given)
    said, inputs, remark = _decided(one, given, gate)
    if not (maps or inputs):
        raise ValueError(f"'{one.model.name}' has no attention to draw. {remark}".strip())
    given, explained = given._replace(steps=_name_steps(maps, inputs, one, given)), []
    for row in range(one.rows):
        own, cuts = given.take(row), [Cut.of(x, row) for x in maps]
        views = layout.attention_views([x for x in cuts if x.weights.size], own)
        _check_drawn(views, own, maps)
        reasons = layout.reason_views(inputs, row, own)
        if any(isinstance(x, Series) for x in reasons):  # The lines are drawn once.
            views = [x._replace(channels=[]) if isinstance(x, Series) else x for x in views]
        title = own.titles or f"Input {start + row + 1}"
        answer = said[row] if said else Answer(title, title)
        notes = [own.titles if said else "", answer.note, remark]
        notes.append(_note(cuts) if views or reasons else "Every step is padding.")
        card = Card(answer.title, " · ".join(filter(None, notes)), views, reasons, answer.key)
        explained.append(_explanation(card, cuts, answer))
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


def _maps(one: Pass, given: Given) -> list[Map]:
    maps, left_out = maps_of(one.uses, one.rows, len(given.channels), given.grid)
    if left_out:
        warnings.warn(
            f"There is no view for {left_out}: their weights are not (batch, heads, queries, "
            "keys), with or without the heads and queries. `attention_weights` returns them.",
            stacklevel=4,
        )
    series = np.shape(given.series)
    is_pictured = bool(series or given.images) or any(x.grid for x in maps)
    with _optional("The rollout"):
        Flow(one).follow(maps, () if given.patch else series, reach=is_pictured)
    return maps


def _decided(one: Pass, given: Given, gate: Any) -> tuple[list[Answer], list[Input], str]:
    """The answers and the scored inputs; or what to pass in order to get them."""
    if given.method is None:
        return [], [], ""
    if (found := answers(one.model, one.outputs, given.target, given.labels)) is None:
        return [], [], "To see what decided one of the model's outputs, pass `target=`."
    target, said = found
    with _optional("What decided", required=given.baseline is not None or not one.uses):
        gated = gate() if gate else Gated.of(one.model, one.inputs, given.baseline)
        if is_own_baseline(gated):
            return said, [], "To see what decided, pass more rows or a `baseline`."
        scores = zip(gated.inputs, gated.split(scores_of(gated, target, given.method)), strict=True)
        return said, [x._replace(scores=own) for x, own in scores], ""
    return said, [], ""


def _name_steps(maps: list[Map], inputs: list[Input], one: Pass, given: Given) -> Any:
    """Give each map and each input the tokens that fit it, and return those of the series."""
    arrays = (x for x in keras.tree.flatten(one.inputs) if len(getattr(x, "shape", ())) == 2)
    # These place the tokens in a model that has lost its mask.
    masks = [mask for x in maps for mask in (x.keys, x.queries)]
    masks += [ops.convert_to_numpy(x) != 0 for x in arrays if not (is_text(x) or is_float(x))]
    unused = {x for x in _SIDES if getattr(given, x) and x not in given.found}

    def place(argument: str, real: np.ndarray, others: Any = masks) -> Any:
        if names := words.placed(getattr(given, argument), real, others):
            unused.discard(argument)
        return names

    decoder = "decoder_tokens" if given.decoder_tokens else "query_tokens"
    for x in (x for x in maps if x.kind != "channels"):
        if x.kind == "document" and x.grid:  # Tokens may name the padding of the real sentences.
            masks.append(x.keys.reshape(-1, *x.grid).any(axis=2).repeat(x.grid[1], axis=1))
        x.key_names = place(decoder if x.on_queries else "tokens", x.keys)
        if x.on_channels:
            x.key_names = [list(map(words.Word, given.channels))] * one.rows
        if x.kind == "cross" or (x.kind == "self" and all(y.kind != "cross" for y in maps)):
            x.query_names = place("query_tokens", x.queries)
        if x.kind == "self":
            x.key_names, x.query_names = x.key_names or x.query_names, x.query_names or x.key_names
    series = np.shape(given.series)[:2]
    for argument in _SIDES:  # Each names the first input that it fits.
        for number, y in enumerate(inputs):
            has_steps = y.padding is not None or (y.values.ndim < 4 and y.real.shape != series)
            if has_steps and y.free.any() and not y.names and (fit := place(argument, y.real, ())):
                inputs[number] = y._replace(names=fit)
                break
    steps = place("tokens", np.ones(series, bool)) if series else None
    for argument in sorted(unused):
        sides = {x.name: getattr(x, _SIDES[argument]) for x in maps}
        counts = (f"'{x}' {y.shape[1]} (real: {y.sum(1).tolist()})" for x, y in sides.items())
        raise ValueError(
            f"`{argument}` must name all the {_SIDES[argument]} of a layer or the steps of an "
            f"input, or the real ones, but the rows have {list(map(len, getattr(given, argument)))}"
            f" tokens. The layers have: {', '.join(counts) or 'no attention'}."
        )
    return steps


def _check_drawn(views: list[View], given: Given, maps: list[Map]) -> None:
    drawn = set(map(type, views))
    keys = {x.name: x.keys.shape[1] for x in maps if x.kind != "channels" and not x.on_channels}
    if drawn and keys and given.series is not None and Series not in drawn:
        raise ValueError(
            f"No layer attends over the {len(given.series)} steps of `series`, or over patches of "
            f"them. Its axes must be (batch, steps, channels). The layers' keys are {keys}."
        )
    is_wanted = given.grid or (given.images is not None and "images" not in given.found)
    if drawn and keys and is_wanted and Overlay not in drawn:
        cure = f"grid={given.grid} has more cells" if given.grid else "Pass `grid=(rows, columns)`"
        raise ValueError(f"No layer attends over patches of `images`. The keys are {keys}. {cure}.")


def _note(cuts: list[Cut]) -> str:
    if any(np.isnan(x.weights).any() for x in cuts):
        return "Some weights are NaN, and are drawn as 0. Is there NaN in the inputs?"
    for cut in cuts:
        share = cut.weights[..., [word is words.PADDING for word in cut.keys.words]].sum(axis=-1)
        if share.any():
            return (
                f"Padding takes {share.mean():.0%} of the weight in '{cut.source.name}', which has "
                "no mask. `keras_attn.testing.check_padding` finds where it was lost."
            )
    return ""


def _explanation(card: Card, cuts: list[Cut], answer: Answer) -> Explanation:
    fields: dict[str, Any] = {"tokens": [], "weights": np.zeros(0, "float32"), "layers": {}}
    match card.reasons[:1]:
        case [Text(lines=[line])]:
            fields |= {"tokens": [word.text for word in line.words], "scores": line.weights}
        case [Series(scores=scores)]:
            fields["scores"] = scores
        case [Overlay(weights=maps)]:
            fields["scores"] = maps[-1]
    for cut in cuts:
        kind = cut.source.kind
        weights = cut.weights[:, 0] if kind in ("pooling", "document") else cut.weights
        fields["weights"] = weights if cut.source.head_name else weights[0]
        fields["layers"][cut.source.name], fields["tokens"] = fields["weights"], cut.keys.labels()
        fields["target_tokens"] = cut.queries.labels() if kind == "cross" else None
        if kind == "document":
            fields["sentences"] = [words.as_text(x.words) for x in cut.sentences()]
            fields["sentence_weights"] = np.array([x.weights.sum() for x in cut.sentences()], "f4")
    return Explanation(answer.prediction, _card=card, probability=answer.probability, **fields)
