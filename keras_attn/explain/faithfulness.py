"""Whether attention points at the words that a decision rests on."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attn.explain.words import sum_by_word
from keras_attn.layers.core import checks
from keras_attn.text.explain.classification import Attended, attend
from keras_attn.text.explain.protocol import Classifies
from keras_attn.text.explain.text_models import batches
from keras_attn.text.tokenizer import PAD

_RANDOM_DRAWS = 5


class Faithfulness(NamedTuple):
    """The mean fall in the predicted class's probability, for three ways to choose the words.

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


def faithfulness(
    model: Any, texts: Any, aspects: Any = None, *, share: float = 0.2, seed: int = 0
) -> Faithfulness:
    """Delete some of each text's words, and measure how far the prediction's probability falls.

    Where a text can have several labels, the likeliest is followed.

    Args:
        model: A `TextClassifier`, `DocumentClassifier` or `AspectClassifier`.
        texts: Strings, as the model's `classify` takes them.
        aspects: For an `AspectClassifier`. An aspect's own words are never deleted.
        share: The share of each text's words to delete, rounded to a count of at least one.
        seed: Seeds the random deletions.

    Returns:
        The mean fall in probability after deleting the most attended words (`attention`), as many
        at random (`random`), or those with the largest gradient times input (`gradient`); and the
        number of texts that had a word to delete (`texts`).

    Example:
        >>> model = keras_attn.TextClassifier.for_corpus(["good food", "bad food"], ["up", "down"])
        >>> keras_attn.faithfulness(model, ["good food", ""], share=0.5).texts
        1
    """
    share = checks.positive("share", checks.non_negative("share", share, below=1))
    random = np.random.default_rng(checks.seed(seed))
    parts = [
        _falls(model, batch, share, random) for batch, _ in batches(*_encode(model, texts, aspects))
    ]
    falls = np.concatenate([np.zeros((0, 2 + _RANDOM_DRAWS)), *parts])
    if not len(falls):
        raise ValueError("`texts` has no word to delete. Pass texts that are not empty.")
    attention, gradient, *drawn = falls.mean(axis=0).tolist()
    return Faithfulness(attention, sum(drawn) / len(drawn), gradient, len(falls))


def _encode(model: Any, texts: Any, aspects: Any) -> tuple[Any, np.ndarray]:
    if not isinstance(model, Classifies):
        raise ValueError(
            "`faithfulness` follows a class's probability, so `model` must be a `TextClassifier`, "
            f"`DocumentClassifier` or `AspectClassifier`. Received: a {type(model).__name__}"
        )
    if model.takes_aspects == (aspects is None):
        raise ValueError(
            "Call `faithfulness(model, texts, aspects)` for an `AspectClassifier`, and "
            f"`faithfulness(model, texts)` for any other. Received: a {type(model).__name__}"
        )
    return model.encode(texts) if aspects is None else model.encode(texts, aspects)


def _falls(model: Classifies, batch: Any, share: float, random: np.random.Generator) -> np.ndarray:
    """`(measured texts, ways)`: by attention, by gradient, then by each random draw."""
    ids, _ = model.ids_and_aspect(batch)
    texts, _ = attend(model, [""] * len(ids), batch)
    before = np.array([text.probabilities for text in texts])
    predicted = before.argmax(axis=1)
    saliency = _gradient_times_input(model, batch, predicted)

    deleted = np.zeros((2 + _RANDOM_DRAWS, *ids.shape), bool)
    for row, text in enumerate(texts):
        by_gradient = sum_by_word(saliency[row][text.real], text.words)
        drawn = random.random((_RANDOM_DRAWS, len(text.words)))
        for way, scores in enumerate([text.weights.mean(axis=0), by_gradient, *drawn]):
            deleted[way, row] = _top_pieces(text, scores, share)

    after = _probabilities_without(model, batch, deleted)
    falls = (before - after)[:, np.arange(len(texts)), predicted].T
    return falls[deleted[0].reshape(len(texts), -1).any(axis=1)]


def _top_pieces(text: Attended, scores: np.ndarray, share: float) -> np.ndarray:
    """Shaped like the text's ids, and True at the pieces of the words that score highest."""
    pieces = np.zeros_like(text.real)
    free = np.flatnonzero(text.in_text & ~text.in_aspect)
    if len(free):
        top = free[np.argsort(-scores[free], kind="stable")[: max(1, round(share * len(free)))]]
        owners = np.repeat(np.arange(len(text.words)), [word.pieces for word in text.words])
        pieces[text.real] = np.isin(owners, top)
    return pieces


def _probabilities_without(model: Any, batch: Any, deleted: np.ndarray) -> np.ndarray:
    """`(ways, batch, labels)`. Padding changes nothing wherever it stands, so it deletes."""

    def thinned(part: Any) -> np.ndarray:
        return np.concatenate(list(np.where(deleted, PAD, part)))

    probabilities = model(keras.tree.map_structure(thinned, batch), training=False)
    return np.asarray(probabilities).reshape(*deleted.shape[:2], -1)


def _gradient_times_input(model: Classifies, batch: Any, classes: np.ndarray) -> np.ndarray:
    """For each id, its embedding dotted with the gradient there of its row's class probability."""
    import tensorflow as tf

    embedded = model.embed(model.ids_and_aspect(batch)[0], False)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(embedded)
        chosen = tf.gather(model.from_embedded(batch, embedded, False), classes, batch_dims=1)
    gradient = tf.convert_to_tensor(tape.gradient(chosen, embedded))
    return np.sum(np.asarray(gradient, "float32") * np.asarray(embedded, "float32"), axis=-1)
