"""Explaining a classifier."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from keras_attn.explain.attribution import METHODS
from keras_attn.explain.cards import Given, explain_pass
from keras_attn.explain.explanation import Explanation
from keras_attn.explain.naming import by_step
from keras_attn.explain.views import EMPTY, Card, Matrices, ShadedText
from keras_attn.explain.weights import Pass, read
from keras_attn.explain.words import Word, as_text, join_pieces, sum_by_word
from keras_attn.layers.core import checks
from keras_attn.text.tokenizer import PAD


class Text(NamedTuple):
    """One text as a classifier read it.

    Attributes:
        real: Shaped like the text's padded ids, and True at its pieces.
        weights: `(words,)`, or `(rows, words)`.
        in_text: For each word. A tokenizer's marker is a word that is not in the text.
    """

    real: np.ndarray
    words: list[Word]
    weights: np.ndarray
    in_text: np.ndarray


def texts_of(model: Any, one: Pass, originals: list[str]) -> list[Text]:
    """Each row of a pass over an encoded batch."""
    ids, in_aspect = map(np.asarray, model.ids_and_aspect(one.inputs))
    weights = np.asarray(model.token_weights(one.weights), "float32")
    in_text, texts = np.asarray(model.text_tokens(ids)), []
    for row, real in enumerate(ids != PAD):
        words = join_pieces(model.tokenizer, ids[row][real], originals[row])
        marked, own = (sum_by_word(1 * x[row][real], words) > 0 for x in (in_aspect, in_text))
        words = [x._replace(marked=bool(mark)) for x, mark in zip(words, marked, strict=True)]
        texts.append(Text(real, words, sum_by_word(weights[row][..., real], words), own))
    return texts


def explain_batch(model: Any, method: Any, originals: list[str], batch: Any) -> list[Explanation]:
    """An explanation for each row of one encoded batch."""
    checks.option("method", method, (*METHODS, None))
    one = read(model, batch)
    texts = texts_of(model, one, originals)
    tokens = [by_step(text.words) for text in texts]
    explained = explain_pass(one, Given(tokens=tokens, labels=model.labels, method=method))
    rows = zip(explained, texts, np.asarray(one.outputs), strict=True)
    return [_answered(model, *row) for row in rows]


def _answered(model: Any, item: Explanation, text: Text, chances: np.ndarray) -> Explanation:
    (answer,) = model.answers(chances[None])
    title, note = _heading(answer, dict(zip(model.labels, chances, strict=True)))
    if aspect := as_text(word for word in text.words if word.marked):
        note += f" · aspect: {aspect}"
    places = np.flatnonzero(text.in_text)  # A marker is left only inside a pair.
    shown = slice(places[0], places[-1] + 1) if len(places) else slice(0)
    key = f"for “{model.labels[chances.argmax()]}”", "against it"
    # The name of the one pooling layer would tell a reader nothing.
    views: list[Any] = list(item._card.views)
    views = [x if isinstance(x, Matrices) else x._replace(title="") for x in views]
    if all(isinstance(x, Matrices) for x in views):  # The head reads the first token.
        looked = ShadedText(
            text.words[shown], {"attention": np.atleast_2d(text.weights).mean(0)[shown]}
        )
        views = [looked, *(x._replace(folded=True) for x in views)]
    scores = None if item.scores is None else item.scores[shown]
    reasons: list[Any] = list(item._card.reasons[:1])
    reasons = [x._replace(words=text.words[shown], rows={"score": scores}) for x in reasons]
    card = Card(title, note, views, reasons, key)
    return dataclasses.replace(
        item,
        prediction=answer,
        probability=float(chances.max()),
        tokens=[word.text for word in text.words[shown]],
        weights=text.weights[..., shown],
        scores=scores,
        _card=card if len(places) else Card(title, f"{note} · {EMPTY}", []),
    )


def _heading(answer: str | list[str], probabilities: dict[str, float]) -> tuple[str, str]:
    """A card's title and note."""
    labels = [answer] if isinstance(answer, str) else answer
    if not labels:
        nearest = max(probabilities, key=lambda label: probabilities[label])
        return "no label", f"the likeliest is {nearest}, at {probabilities[nearest]:.2f}"
    listed = ", ".join(f"{probabilities[label]:.2f}" for label in labels)
    return ", ".join(labels), f"{'probabilities' if labels[1:] else 'probability'} {listed}"
