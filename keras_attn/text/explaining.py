"""How the text models show themselves to `keras_attn.explain`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attn.explain.answers import class_key, target_of
from keras_attn.explain.attribution import METHODS, scores_of
from keras_attn.explain.explanation import Explanation, Explanations
from keras_attn.explain.faithfulness import RANDOM_DRAWS, highest
from keras_attn.explain.gated import Gated
from keras_attn.explain.layout import Given
from keras_attn.explain.model import explain_pass
from keras_attn.explain.views import EMPTY, Card, Line, Matrices, Text
from keras_attn.explain.weights import Pass, read
from keras_attn.explain.words import Word, as_text, join_pieces, spelt, sum_by_word
from keras_attn.layers.core import checks
from keras_attn.ops.tensors import Tensor
from keras_attn.text.batches import sorted_batches
from keras_attn.text.graphs import tf
from keras_attn.text.inputs import as_strings
from keras_attn.text.tokenizer import PAD, START

# Few tokens, since every head's whole matrix is kept.
_batches = functools.partial(sorted_batches, max_rows=128, max_tokens=2000)


class _Reading(NamedTuple):
    real: np.ndarray  # Shaped like its padded ids.
    words: list[Word]
    weights: np.ndarray  # (words,) or (rows, words)
    in_text: np.ndarray  # For each word. A tokenizer's marker is not in the text.


class Falls(NamedTuple):
    """The mean fall in the likeliest label's probability, for three ways to choose the words."""

    attention: float
    random: float
    gradient: float
    texts: int


def classified(model: Any, method: Any, texts: list[str], inputs: Any, lengths: Any) -> Any:
    """A classifier's explanations of `texts`, which it encoded as `inputs` of those `lengths`."""
    checks.option("method", method, (*METHODS, None))

    def explain(originals: list[str], batch: Any) -> Any:
        one = read(model, batch)
        readings = _readings(model, one, originals)
        given = Given(tokens=[x.words for x in readings], labels=model.labels, method=method)
        items = explain_pass(one, given)
        return map(functools.partial(_answered, model), items, readings, np.asarray(one.outputs))

    return _in_order(explain, texts, inputs, lengths)


def _in_order(explain: Callable, texts: list[str], inputs: Any, lengths: Any) -> Explanations:
    found: dict[int, Explanation] = {}
    for batch, rows in _batches(inputs, lengths):
        found.update(zip(rows, explain([texts[row] for row in rows], batch), strict=True))
    return Explanations(found[row] for row in range(len(texts)))


def _readings(model: Any, one: Pass, originals: list[str]) -> list[_Reading]:
    ids, in_aspect = map(np.asarray, model.ids_and_aspect(one.inputs))
    weights = np.asarray(model.token_weights(one.weights), "float32")
    in_text, readings = np.asarray(model.text_tokens(ids)), []
    for row, real in enumerate(ids != PAD):
        words = join_pieces(model.tokenizer, ids[row][real], originals[row])
        marked, own = (sum_by_word(1 * x[row][real], words) > 0 for x in (in_aspect, in_text))
        words = [x._replace(marked=bool(mark)) for x, mark in zip(words, marked, strict=True)]
        readings.append(_Reading(real, words, sum_by_word(weights[row][..., real], words), own))
    return readings


def _answered(model: Any, item: Explanation, text: _Reading, chances: np.ndarray) -> Explanation:
    (answer,), likeliest = model.answers(chances[None]), model.labels[chances.argmax()]
    labels = [answer] if isinstance(answer, str) else answer
    listed = ", ".join(f"{chances[model.labels.index(label)]:.2f}" for label in labels)
    note = f"{'probabilities' if labels[1:] else 'probability'} {listed}"
    note = note if labels else f"the likeliest is {likeliest}, at {chances.max():.2f}"
    if aspect := as_text(word for word in text.words if word.marked):
        note += f" · aspect: {aspect}"
    places = np.flatnonzero(text.in_text)  # A marker is left only inside a pair.
    shown = slice(places[0], places[-1] + 1) if len(places) else slice(0)
    words, weights = text.words[shown], text.weights[..., shown]
    scores: Any = None if item.scores is None else item.scores[shown]
    # The name of the one pooling layer would tell a reader nothing.
    views = [x._replace(title="") if isinstance(x, Text) else x for x in item._card.views]
    if all(isinstance(x, Matrices) for x in views):  # The head reads the first token.
        folded = (x._replace(folded=True) for x in views if isinstance(x, Matrices))
        views = [Text("", [Line("", words, np.atleast_2d(weights).mean(axis=0))]), *folded]
    scale = getattr(next(iter(item._card.reasons), None), "scale", 0)
    reasons = [Text("", [Line("", words, scores)], scale)] if scale else []
    card = Card(", ".join(labels) or "no label", note, views, reasons, class_key(likeliest))
    card = card if words else Card(card.title, f"{note} · {EMPTY}")
    tokens, probability = [word.text for word in words], float(chances.max())
    item = dataclasses.replace(item, prediction=answer, probability=probability, _card=card)
    return dataclasses.replace(item, tokens=tokens, weights=weights, scores=scores)


def faithfulness(model: Any, texts: Any, aspects: Any, *, share: float, seed: int) -> Falls:
    """Delete a share of each text's words, but never those of an aspect."""
    if model.takes_aspects == (aspects is None):
        raise ValueError(
            "Call `faithfulness(model, texts, aspects)` for an `AspectClassifier`, and "
            f"`faithfulness(model, texts)` for any other. Received: a {type(model).__name__}"
        )
    encoded = model.encode(texts) if aspects is None else model.encode(texts, aspects)
    random = np.random.default_rng(seed)
    falls = [x for batch, _ in _batches(*encoded) for x in _falls(model, batch, share, random)]
    if not falls:
        raise ValueError("`texts` has no word to delete. Pass texts that are not empty.")
    attention, gradient, *drawn = np.mean(falls, axis=0, dtype="float64").tolist()
    return Falls(attention, sum(drawn) / len(drawn), gradient, len(falls))


def _falls(model: Any, batch: Any, share: float, random: np.random.Generator) -> np.ndarray:
    """`(measured texts, ways)`: by attention, by gradient, then by each random draw."""
    ids, one = model.ids_and_aspect(batch)[0], read(model, batch)
    before, gated = np.asarray(one.outputs), Gated.of(model, batch)
    saliency = gated.split(scores_of(gated, target_of(before, None), "gradient_input"))[0]
    deleted = np.zeros((2 + RANDOM_DRAWS, *ids.shape), bool)
    for row, (real, words, weights, in_text) in enumerate(_readings(model, one, [""] * len(ids))):
        ways = [np.atleast_2d(weights).mean(axis=0), sum_by_word(saliency[row][real], words)]
        scores = np.vstack([*ways, random.random((RANDOM_DRAWS, len(words)))])
        free = np.broadcast_to(in_text & ~np.array([x.marked for x in words], bool), scores.shape)
        top = highest(scores, free, share, ties=0 * scores)
        deleted[:, row, real] = np.repeat(top, np.array([x.pieces for x in words], int), axis=1)
    # Padding changes nothing wherever it stands, so it deletes.
    thinned = keras.tree.map_structure(lambda x: np.concatenate(np.where(deleted, PAD, x)), batch)
    after = np.asarray(model(thinned, training=False)).reshape(*deleted.shape[:2], -1)
    falls = (before - after)[:, np.arange(len(ids)), before.argmax(axis=1)].T
    return falls[deleted[0].reshape(len(ids), -1).any(axis=1)]


def translated(model: Any, options: tuple, texts: list[str], inputs: Any, lengths: Any) -> Any:
    """A translator's explanations, of the winners of a search with those `options`."""

    def explain(originals: list[str], batch: Any) -> Any:
        found = batch, *for_replay(model.search(batch, *options).ids)
        # One more step of padding, since a layer with a single query is drawn as a pooling.
        source, chosen, so_far = ids = [np.pad(x, [(0, 0), (0, 1)]) for x in found]
        keys, queries, inputs = (spelt(model.tokenizer, x) for x in ids)
        items = explain_pass(read(model, (source, so_far)), Given(keys, queries, inputs))
        return map(_aligned, items, originals, as_strings(model.tokenizer.detokenize(chosen)))

    return _in_order(explain, texts, inputs, lengths)


def _aligned(item: Explanation, text: str, translation: str) -> Explanation:
    view: Any = item._card.views[0]
    card = Card(translation, text, item._card.views) if text else Card("", EMPTY)
    fields = {"target_tokens": view.rows, "layers": item.layers}
    return Explanation(translation, view.columns, view.weights.mean(axis=(0, 1)), card, **fields)


def for_replay(ids: Tensor) -> tuple[Tensor, Tensor]:
    """The winners' ids cut to the longest, and the target so far at each of their steps.

    One full pass over the second attends as the steps of the search did.
    """
    chosen = ids[:, : tf.reduce_max(tf.math.count_nonzero(ids, axis=1, dtype=tf.int32))]
    shifted = tf.pad(chosen[:, :-1], [[0, 0], [1, 0]], constant_values=START)
    return chosen, tf.where(chosen == PAD, PAD, shifted)
