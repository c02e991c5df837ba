import functools

import numpy as np
import pytest
from tiny_models import ids, model

from keras_attn import attention_weights, faithfulness

TEXTS = ["ox", "food"]  # "ox" is in several pieces.


@functools.cache
def probabilities(classifier, text):
    return np.asarray(classifier(ids(text) if text else np.zeros((1, 1), int)))[0]


def fall(classifier, words, deleted):
    """Delete from the text itself, and encode it again."""
    before = probabilities(classifier, " ".join(words))
    after = probabilities(classifier, " ".join(np.delete(words, deleted)))
    return (before - after)[before.argmax()]


def test_each_fall_is_that_of_the_text_without_the_words_chosen_that_way():
    # No piece occurs twice, so scaling a row of the table scales one input.
    classifier, words = model("multidim"), ["is", "the", "card"]
    (pieces,), (table, *others) = ids(" ".join(words)), classifier.embedding.get_weights()
    assert len(set(pieces)) == len(pieces) == len(words)
    before, slopes = probabilities(classifier, " ".join(words)), []
    for piece in pieces:
        scale = np.where(np.arange(len(table)) == piece, 1.01, 1)[:, None]
        classifier.embedding.set_weights([table * scale, *others])
        slopes.append((np.asarray(classifier(pieces[None]))[0] - before)[before.argmax()])
    classifier.embedding.set_weights([table, *others])
    attention = attention_weights(classifier, pieces[None])["pooling"][0].mean(axis=0)
    ways = attention, slopes, *np.random.default_rng(3).random((5, 3))
    by_attention, by_gradient, *drawn = (fall(classifier, words, np.argsort(x)[1:]) for x in ways)

    found = faithfulness(classifier, ["", " ".join(words)], share=0.6, seed=3)
    assert found == pytest.approx((by_attention, np.mean(drawn), by_gradient, 1), abs=1e-5)
    assert len({by_attention, np.mean(drawn), by_gradient}) == 3


def test_a_word_goes_with_all_its_pieces_and_the_fall_is_a_mean_over_texts():
    falls = [fall(model("lstm"), [text], [0]) for text in TEXTS]
    assert faithfulness(model("lstm"), TEXTS) == pytest.approx((*[np.mean(falls)] * 3, 2), abs=1e-5)


def test_a_document_loses_whole_sentences_if_need_be():
    both = np.stack([ids("food"), ids("card")], axis=1)
    kept = attention_weights(model("document"), both)["hierarchy"][1].argmin()
    before, after = (np.asarray(model("document")(x))[0] for x in (both, both[:, [kept]]))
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
