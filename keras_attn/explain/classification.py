"""Explaining a classifier."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from keras_attn.explain.explanation import Explanation
from keras_attn.explain.protocol import ClassifierMaps, Classifies
from keras_attn.explain.rollout import rollout, self_attention_view, unpadded
from keras_attn.explain.views import EMPTY, Card, Document, Sentence, ShadedText, View, named_rows
from keras_attn.explain.weights import outputs_and_weights
from keras_attn.explain.words import Word, as_text, first_pieces, join_pieces, sum_by_word
from keras_attn.text.tokenizer import PAD


class Attended(NamedTuple):
    """One text as a classifier read it.

    Attributes:
        real: Shaped like the text's padded ids, and True at its pieces.
        piece_weights: `(rows, pieces)`.
        in_aspect: For each word.
    """

    probabilities: np.ndarray
    real: np.ndarray
    words: list[Word]
    piece_weights: np.ndarray
    in_aspect: np.ndarray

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
    attended = []
    for row, chances in enumerate(np.asarray(probabilities)):
        real = ids[row] != PAD
        words = join_pieces(model.tokenizer, ids[row][real], texts[row])
        marked = sum_by_word(in_aspect[row][real], words) > 0
        attended.append(Attended(chances, real, words, weights[row][:, real], marked))
    return attended, maps


def explain_batch(model: Classifies, texts: list[str], batch: Any) -> list[Explanation]:
    """An explanation for each row of one encoded batch."""
    attended, maps = attend(model, texts, batch)
    return [_explanation(model, text, maps, row) for row, text in enumerate(attended)]


def _explanation(model: Classifies, text: Attended, maps: ClassifierMaps, row: int) -> Explanation:
    label = model.labels[text.probabilities.argmax()]
    probability = float(text.probabilities.max())
    note = f"probability {probability:.2f}"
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
    return Explanation(
        label,
        [word.text for word in text.words],
        text.weights if maps.tokens.ndim > text.real.ndim + 1 else text.weights[0],
        Card(label, note, views) if text.words else Card(label, f"{note} · {EMPTY}", []),
        probability,
        **fields,
    )


def _text_views(text: Attended, maps: ClassifierMaps, row: int) -> list[View]:
    rows = named_rows(maps.row_name, text.weights)
    if not (maps.encoder and text.words):
        return [ShadedText(text.words, rows, text.in_aspect)]
    pieces = int(text.real.sum())
    stack = unpadded(maps.encoder, row, pieces, pieces)
    if len(stack) > 1:
        reached = text.piece_weights.mean(axis=0) @ rollout(stack)
        rows["rollout"] = sum_by_word(reached, text.words)
    grid = self_attention_view("Self-attention", stack, text.words)
    return [ShadedText(text.words, rows, text.in_aspect), grid]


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
