"""Whether a classifier's attention points at the words that its decision rests on."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attn.explain.attribution import attribute
from keras_attn.explain.weights import read
from keras_attn.explain.words import sum_by_word
from keras_attn.text.explain.classification import Text, texts_of
from keras_attn.text.explain.text_models import batches
from keras_attn.text.tokenizer import PAD

_RANDOM_DRAWS = 5


class Falls(NamedTuple):
    """The mean fall in the likeliest label's probability, for three ways to choose the words.

    Attributes:
        attention: The most attended words.
        random: As many words at random, averaged over five draws.
        gradient: The words with the largest gradient times input.
        texts: The number of texts measured: those with a word to delete.
    """

    attention: float
    random: float
    gradient: float
    texts: int


def faithfulness(model: Any, texts: Any, aspects: Any, *, share: float, seed: int) -> Falls:
    """Delete a share of each text's words, but never those of an aspect."""
    if model.takes_aspects == (aspects is None):
        raise ValueError(
            "Call `faithfulness(model, texts, aspects)` for an `AspectClassifier`, and "
            f"`faithfulness(model, texts)` for any other. Received: a {type(model).__name__}"
        )
    encoded = model.encode(texts) if aspects is None else model.encode(texts, aspects)
    random = np.random.default_rng(seed)
    parts = [_falls(model, batch, share, random) for batch, _ in batches(*encoded)]
    falls = np.concatenate([np.zeros((0, 2 + _RANDOM_DRAWS)), *parts])
    if not len(falls):
        raise ValueError("`texts` has no word to delete. Pass texts that are not empty.")
    attention, gradient, *drawn = falls.mean(axis=0).tolist()
    return Falls(attention, sum(drawn) / len(drawn), gradient, len(falls))


def _falls(model: Any, batch: Any, share: float, random: np.random.Generator) -> np.ndarray:
    """`(measured texts, ways)`: by attention, by gradient, then by each random draw."""
    ids, one = model.ids_and_aspect(batch)[0], read(model, batch)
    before = np.asarray(one.outputs)
    predicted = before.argmax(axis=1)
    saliency = attribute(model, batch, target=predicted, method="gradient_input")
    saliency = keras.tree.flatten(saliency)[0]

    deleted = np.zeros((2 + _RANDOM_DRAWS, *ids.shape), bool)
    for row, text in enumerate(texts_of(model, one, [""] * len(ids))):
        by_gradient = sum_by_word(saliency[row][text.real], text.words)
        drawn = random.random((_RANDOM_DRAWS, len(text.words)))
        for way, scores in enumerate([np.atleast_2d(text.weights).mean(0), by_gradient, *drawn]):
            deleted[way, row] = _top_pieces(text, scores, share)

    # Padding changes nothing wherever it stands, so it deletes.
    thinned = keras.tree.map_structure(lambda x: np.concatenate(np.where(deleted, PAD, x)), batch)
    after = np.asarray(model(thinned, training=False)).reshape(*deleted.shape[:2], -1)
    falls = (before - after)[:, np.arange(len(ids)), predicted].T
    return falls[deleted[0].reshape(len(ids), -1).any(axis=1)]


def _top_pieces(text: Text, scores: np.ndarray, share: float) -> np.ndarray:
    """Shaped like the text's ids, and True at the pieces of the words that score highest."""
    pieces = np.zeros_like(text.real)
    free = np.flatnonzero(text.in_text & ~np.array([word.marked for word in text.words], bool))
    if len(free):
        top = free[np.argsort(-scores[free], kind="stable")[: max(1, round(share * len(free)))]]
        owners = np.repeat(np.arange(len(text.words)), [word.pieces for word in text.words])
        pieces[text.real] = np.isin(owners, top)
    return pieces
