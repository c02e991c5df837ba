import numpy as np
import pytest
from tiny_models import by_word, ids, model, tokenizer

from keras_attn import TextClassifier, faithfulness

TEXTS = ["the menu was good but slow", "where is my card", "food"]


def probabilities(classifier, words):
    return np.asarray(classifier(ids(" ".join(words)) if words else np.zeros((1, 1), int)))[0]


def fall(classifier, words, deleted):
    """Delete from the text itself, and encode it again."""
    before = probabilities(classifier, words)
    after = probabilities(classifier, [x for i, x in enumerate(words) if i not in deleted])
    return (before - after)[before.argmax()]


@pytest.mark.parametrize("name", ["lstm", "structured", "transformer"])
def test_the_fall_is_that_of_the_text_without_its_most_attended_words(name):
    falls = []
    for explained, count in zip(model(name).explain(TEXTS, method=None), (3, 2, 1), strict=True):
        top = np.argsort(-np.atleast_2d(explained.weights).mean(axis=0))[:count]
        falls.append(fall(model(name), explained.tokens, top))
    found = faithfulness(model(name), ["", *TEXTS], share=0.5)
    assert found.attention == pytest.approx(np.mean(falls), abs=1e-5)
    assert found.texts == 3


def test_gradient_times_input_ranks_words_as_finite_differences_do():
    # No piece occurs twice, so scaling a row of the table scales one input.
    text = "where is my good food menu"
    (pieces,) = ids(text)
    assert len(set(pieces)) == len(pieces)
    classifier = TextClassifier.from_config(model("lstm").get_config())
    classifier.set_weights(model("lstm").get_weights())
    table = classifier.embedding.get_weights()[0]
    before = probabilities(classifier, text.split())
    slopes = []
    for piece in pieces:
        scale = np.where(np.arange(tokenizer().vocab_size) == piece, 1.01, 1)[:, None]
        classifier.embedding.set_weights([table * scale])
        slopes.append((probabilities(classifier, text.split()) - before)[before.argmax()])

    order = np.argsort(-by_word(np.array(slopes), text))
    for count in (1, 2, 3):
        found = faithfulness(model("lstm"), text, share=count / 6)
        assert found.gradient == pytest.approx(
            fall(model("lstm"), text.split(), order[:count]), abs=1e-5
        )


def test_random_deletion_tends_to_the_mean_over_words_and_follows_its_seed():
    falls = [fall(model("lstm"), TEXTS[1].split(), [index]) for index in range(4)]
    first, again, other = (faithfulness(model("lstm"), TEXTS[1:2] * 200, seed=s) for s in (0, 0, 1))
    assert first.random == pytest.approx(np.mean(falls), abs=4 * np.std(falls) / np.sqrt(1000))
    assert first.random == again.random != other.random


def test_a_document_loses_whole_sentences_if_need_be():
    (explained,) = model("document").explain("food\nslow\ncard", method=None)
    kept = [x for i, x in enumerate(explained.tokens) if i != explained.weights.argmax()]
    before, after = (
        np.asarray(model("document")(np.stack([ids(word) for word in words], axis=1)))[0]
        for words in (explained.tokens, kept)
    )
    found = faithfulness(model("document"), "food\nslow\ncard")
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
