"""`explain_model`: what decided the answer of any Keras model, and where it looked."""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.explain.attribution import METHODS
from keras_attn.explain.batches import is_dataset, is_float, is_text, row_count, with_strings
from keras_attn.explain.cards import Given, explain_pass
from keras_attn.explain.explanation import Explanation, Explanations
from keras_attn.explain.gated import Gated, as_inputs, tokenizer_of
from keras_attn.explain.images import as_pictures, is_pictures
from keras_attn.explain.naming import Names, as_names, by_step, token_rows
from keras_attn.explain.series import checked_pair, checked_series
from keras_attn.explain.weights import Pass, passes
from keras_attn.explain.words import as_words, join_pieces
from keras_attn.layers.core import checks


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

    A warning names the layers that have no view, such as attention along one axis of a grid.

    Args:
        model, inputs, target, baseline: As in `attribute`. If the output is a sequence or a grid,
            what decided is drawn only for a `target`.
        tokens: For each row, a name for each id, key or feature, or for each that is not padding.
            A document's may be a list for each sentence. Or the `TextVectorization` or tokenizer
            that made the ids; one inside the model is found. Otherwise steps are numbered from 0.
        labels: A name for each class, or for each column of the output. One sigmoid takes two.
        method: One of `attribute`'s, or None for the attention alone, which is quicker.
        query_tokens: Names for the queries, such as a decoder's.
        series: `(batch, steps)` or `(batch, steps, channels)`, drawn as lines with the weights
            beneath. NaN is a gap. Fewer keys than steps are taken for equal patches. A model that
            runs each channel as a row of its batch, as PatchTST does, gets weights for each.
        images: `(batch, height, width)`, with or without 1 or 3 channels, to lie under the weights;
            or bags of images, `(batch, images, height, width, channels)`. By default the input, if
            it has such channels. A decoder gets an overlay for each query, up to 64.
        channels: A name for each channel of `series`.
        patch: The (length, stride) in steps of the patches of `series`, if they overlap.
        grid: The (rows, columns) of the patches of `images`. Any keys before them are taken for a
            class token and registers. Needed for oblong patches, for more than 16 such tokens, and
            for windows that run as rows of the batch, as Swin's do.
        titles: A name for each row.
        batch_size: As in `attention_weights`.

    Returns:
        A sequence with an explanation for each row: its `prediction`, `probability`, signed
        `scores`, and in `layers` each layer's weights without padding. The sequence, an item and a
        slice each have `save_html(path)` and `plot()`.

    Example:
        >>> embedding = keras.layers.Embedding(100, 8, mask_zero=True)
        >>> head = keras.layers.Dense(2, activation="softmax")
        >>> model = keras.Sequential([embedding, keras_attn.AttentionPooling(name="pool"), head])
        >>> names = {"tokens": [["a", "film"]], "labels": ["bad", "good"]}
        >>> shown = keras_attn.explain_model(model, np.array([[7, 9, 0]]), **names)
        >>> shown.save_html("attention.html")
        >>> shown[0].scores.shape, shown[0].layers["pool"].shape
        ((2,), (2,))
    """
    if series is None and (channels is not None or patch is not None):
        raise ValueError("`channels` and `patch` describe `series`. Pass that too.")
    series, channels = (None, []) if series is None else checked_series(series, channels)
    speller = tokens if hasattr(tokens, "spell") or hasattr(tokens, "get_vocabulary") else None
    given = Given(
        tokens=None if speller else token_rows("tokens", tokens),
        query_tokens=token_rows("query_tokens", query_tokens),
        series=series,
        images=None if images is None else as_pictures(images),
        titles=None if titles is None else as_names(titles),
        channels=tuple(channels),
        patch=checked_pair("patch", patch, "length, stride"),
        grid=checked_pair("grid", grid, "rows, columns"),
        labels=None if labels is None else as_names(labels),
        target=target,
        baseline=baseline,
        method=checks.option("method", method, (*METHODS, None)),
    )
    inputs = with_strings(model, inputs)
    whole = functools.cache(lambda: Gated.of(model, inputs, baseline))  # One baseline for all.
    explained: list[Explanation] = []
    for one in passes(model, inputs, batch_size, required=method is None):
        rows = slice(len(explained), len(explained) + row_count(one.inputs))
        own = _completed(given.rows(rows.start, rows.stop), one, speller)
        gate = None if is_dataset(inputs) else lambda rows=rows: whole().take(rows)
        explained += explain_pass(one, own, rows.start, gate)
    given.rows(0, len(explained), last=True)
    return Explanations(explained)


def _completed(given: Given, one: Pass, speller: Any) -> Given:
    """With the tokens and images that the inputs themselves tell."""
    leaves = keras.tree.flatten(one.inputs)
    found: dict[str, Any] = {}
    pictures = [x for x in leaves if len(getattr(x, "shape", ())) > 3 and is_pictures(x[0])]
    if given.images is None and pictures:
        found["images"] = as_pictures(np.nan_to_num(ops.convert_to_numpy(pictures[0])))
    elif given.images is None and given.grid:
        raise ValueError("`grid` describes `images`. Pass those too.")

    speller, ids = speller or tokenizer_of(one.model), []
    if any(map(is_text, leaves)):
        read = as_inputs(one.model, one.inputs)
        ids = [(x.values, x.lookup) for x in read if x.lookup and not is_float(x.values)]
    elif speller:
        ids = [(ops.convert_to_numpy(x), speller) for x in leaves if not is_float(x)]
        ids = [pair for n, pair in enumerate(ids) if n == 0 or pair[0].max(initial=0) > 1]
    for name, pair in zip(("tokens", "query_tokens"), ids, strict=False):
        if getattr(given, name) is None:
            found[name] = _spelt(*pair)
    return dataclasses.replace(given, **found, found=tuple(found))


def _spelt(ids: np.ndarray, speller: Any) -> list[Names]:
    ids = ids.astype(int)
    if hasattr(speller, "spell"):
        return [by_step(join_pieces(speller, x[x != getattr(speller, "pad_id", 0)])) for x in ids]
    vocabulary = as_names(speller.get_vocabulary())
    return [as_words(filter(None, (vocabulary[n] for n in row.flat))) for row in ids]
