"""Explaining a classifier."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from keras_attn.explain.explanation import Explanation
from keras_attn.explain.rollout import rollout, self_attention_view, unpadded
from keras_attn.explain.views import EMPTY, Card, Document, Sentence, ShadedText, View, named_rows
from keras_attn.explain.weights import outputs_and_weights
from keras_attn.explain.words import Word, as_text, first_pieces, join_pieces, sum_by_word
from keras_attn.text.explain.protocol import ClassifierMaps, Classifies
from keras_attn.text.tokenizer import PAD


class Attended(NamedTuple):
    """One text as a classifier read it.

    Attributes:
        real: Shaped like the text's padded ids, and True at its pieces.
        piece_weights: `(rows, pieces)`.
        in_aspect, in_text: For each word. A tokenizer's marker is a word that is not in the text.
    """

    probabilities: np.ndarray
    real: np.ndarray
    words: list[Word]
    piece_weights: np.ndarray
    in_aspect: np.ndarray
    in_text: np.ndarray

    @property
    def shown(self) -> slice:
        """The words from the text's first to its last, which leaves a marker only inside a pair."""
        places = np.flatnonzero(self.in_text)
        return slice(places[0], places[-1] + 1) if len(places) else slice(0)

    @property
    def weights(self) -> np.ndarray:
        """`(rows, words)`."""
        return sum_by_word(self.piece_weights, self.words)


def attend(
    model: Classifies, texts: list[str], batch: Any
) -> tuple[list[Attended], ClassifierMaps]:
    """Run one encoded batch, and read each of its texts."""
    probabilities, found = outputs_and_weights(model, batch)
    maps = model.attention_maps(found)
    ids, in_aspect = map(np.asarray, model.ids_and_aspect(batch))
    weights = maps.tokens.reshape(len(ids), -1, *ids.shape[1:]).astype("float32")
    in_text, attended = np.asarray(model.text_tokens(ids)), []
    for row, chances in enumerate(np.asarray(probabilities)):
        real = ids[row] != PAD
        words = join_pieces(model.tokenizer, ids[row][real], texts[row])
        marks = (sum_by_word(x[row][real].astype(int), words) > 0 for x in (in_aspect, in_text))
        attended.append(Attended(chances, real, words, weights[row][:, real], *marks))
    return attended, maps


def explain_batch(model: Classifies, texts: list[str], batch: Any) -> list[Explanation]:
    """An explanation for each row of one encoded batch."""
    attended, maps = attend(model, texts, batch)
    return [_explanation(model, text, maps, row) for row, text in enumerate(attended)]


def _explanation(model: Classifies, text: Attended, maps: ClassifierMaps, row: int) -> Explanation:
    (answer,) = model.answers(text.probabilities[None])
    title, note = _heading(answer, dict(zip(model.labels, text.probabilities, strict=True)))
    if text.in_aspect.any():
        note += f" · aspect: {as_text(itertools.compress(text.words, text.in_aspect))}"
    fields: dict[str, Any] = {}
    if text.real.ndim == 2:
        sentences = _sentences(text)
        views: list[View] = [Document(sentences)]
        fields["sentences"] = [as_text(sentence.words) for sentence in sentences]
        fields["sentence_weights"] = np.array([line.weight for line in sentences], "float32")
    else:
        views = _text_views(text, maps, row)
    words, weights = text.words[text.shown], text.weights[:, text.shown]
    return Explanation(
        answer,
        [word.text for word in words],
        weights if maps.tokens.ndim > text.real.ndim + 1 else weights[0],
        Card(title, note, views) if words else Card(title, f"{note} · {EMPTY}", []),
        float(text.probabilities.max()),
        **fields,
    )


def _heading(answer: str | list[str], probabilities: dict[str, float]) -> tuple[str, str]:
    """A card's title and note."""
    labels = [answer] if isinstance(answer, str) else answer
    if not labels:
        nearest = max(probabilities, key=lambda label: probabilities[label])
        return "no label", f"the likeliest is {nearest}, at {probabilities[nearest]:.2f}"
    listed = ", ".join(f"{probabilities[label]:.2f}" for label in labels)
    return ", ".join(labels), f"{'probabilities' if labels[1:] else 'probability'} {listed}"


def _text_views(text: Attended, maps: ClassifierMaps, row: int) -> list[View]:
    rows = named_rows(maps.row_name, text.weights[:, text.shown])
    words, in_aspect = text.words[text.shown], text.in_aspect[text.shown]
    if not (maps.encoder and words):
        return [ShadedText(words, rows, in_aspect)]
    pieces = int(text.real.sum())
    stack = unpadded(maps.encoder, row, pieces, pieces)
    if len(stack) > 1:
        reached = text.piece_weights.mean(axis=0) @ rollout(stack)
        rows["rollout"] = sum_by_word(reached, text.words)[text.shown]
    grid = self_attention_view("Self-attention", stack, text.words)
    return [ShadedText(words, rows, in_aspect), grid]


def _sentences(text: Attended) -> list[Sentence]:
    """A word that the model's sentences cut in two counts, whole, to the first of them."""
    numbers = np.nonzero(text.real)[0][first_pieces(text.words)]
    starts = np.unique(numbers, return_index=True)[1]
    weights, sentences = text.weights[0], []
    for start, stop in itertools.pairwise([*starts, len(numbers)]):
        total = float(weights[start:stop].sum())
        sentences.append(
            Sentence(text.words[start:stop], total, weights[start:stop] / (total or 1))
        )
    return sentences
