import functools

import numpy as np
import pytest
from tiny_models import ids, model

from keras_attn import faithfulness

TEXTS = ["my ox was", "food"]  # "ox" is in several pieces.


@functools.cache
def probabilities(classifier, text):
    return np.asarray(classifier(ids(text) if text else np.zeros((1, 1), int)))[0]


def fall(classifier, words, deleted):
    """Delete from the text itself, and encode it again."""
    before = probabilities(classifier, " ".join(words))
    after = probabilities(classifier, " ".join(np.delete(words, deleted)))
    return (before - after)[before.argmax()]


def test_the_fall_is_that_of_the_text_without_its_most_attended_words():
    classifier, falls = model("multidim"), []
    for explained, count in zip(classifier.explain(TEXTS, method=None), (2, 1), strict=True):
        top = np.argsort(-explained.weights.mean(axis=0))[:count]
        falls.append(fall(classifier, explained.tokens, top))
    found = faithfulness(classifier, ["", *TEXTS], share=0.6)
    assert (found.attention, found.texts) == (pytest.approx(np.mean(falls), abs=1e-5), 2)


def test_gradient_times_input_ranks_words_as_finite_differences_do():
    # No piece occurs twice, so scaling a row of the table scales one input.
    classifier, words = model("lstm"), ["my", "good", "food"]
    (pieces,), (table, *others) = ids(" ".join(words)), classifier.embedding.get_weights()
    assert len(set(pieces)) == len(pieces) == len(words)
    before, slopes = probabilities(classifier, " ".join(words)), []
    for piece in pieces:
        scale = np.where(np.arange(len(table)) == piece, 1.01, 1)[:, None]
        classifier.embedding.set_weights([table * scale, *others])
        slopes.append((np.asarray(classifier(pieces[None]))[0] - before)[before.argmax()])
    classifier.embedding.set_weights([table, *others])

    found = faithfulness(classifier, " ".join(words), share=2 / 3)
    expected = fall(classifier, words, np.argsort(slopes)[1:])
    assert found.gradient == pytest.approx(expected, abs=1e-5)
    assert found.gradient != pytest.approx(found.attention, abs=1e-5)


def test_random_deletion_tends_to_the_mean_over_words_and_follows_its_seed():
    falls = [fall(model("lstm"), ["my", "card"], [index]) for index in range(2)]
    first, again, other = (
        faithfulness(model("lstm"), ["my card"] * 125, seed=x) for x in (0, 0, 1)
    )
    assert first.random == pytest.approx(np.mean(falls), abs=4 * np.std(falls) / np.sqrt(625))
    assert first.random == again.random != other.random


def test_a_document_loses_whole_sentences_if_need_be():
    (explained,) = model("document").explain("food\ncard", method=None)
    kept = [x for i, x in enumerate(explained.tokens) if i != explained.weights.argmax()]
    before, after = (
        np.asarray(model("document")(np.stack([ids(word) for word in words], axis=1)))[0]
        for words in (explained.tokens, kept)
    )
    found = faithfulness(model("document"), "food\ncard")
    assert found.attention == pytest.approx((before - after)[before.argmax()], abs=1e-5)


def test_an_aspect_is_never_deleted():
    before = np.asarray(model("aspect")((ids("good food"), np.array([[0, 1]]))))[0]
    after = np.asarray(model("aspect")((ids("food"), np.array([[1]]))))[0]
    found = faithfulness(model("aspect"), ["good food", "food"], ["food"] * 2, share=0.9)
    assert found == pytest.approx((*[(before - after)[before.argmax()]] * 3, 1), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("aspect", {"inputs": TEXTS}, "texts, aspects"),
        ("lstm", {"inputs": TEXTS, "aspects": TEXTS}, "texts, aspects"),
        ("lstm", {"inputs": TEXTS, "share": 20}, "`share`"),
        ("lstm", {"inputs": TEXTS, "share": 0}, "`share`"),
        ("lstm", {"inputs": []}, "no word to delete"),
        ("lstm", {"inputs": ["", " "]}, "no word to delete"),
    ],
)
def test_wrong_arguments_are_refused(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        faithfulness(model(name), **arguments)
