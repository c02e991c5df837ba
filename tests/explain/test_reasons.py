"""What leads the cards of `explain_model`: the answer, and what decided it."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import expit
from small_models import IDS, IMAGES, SERIES, Script, named
from tiny_models import by_word, ids, model

import keras_attn as ka
from keras_attn import explain_model

assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4)
VOCABULARY, VALUES = ["not", "good", "film"], np.array([[9], [0], [-3], [2], [0.5]])


def total(x):
    return ops.sum(ops.reshape(x, (x.shape[0], -1)), axis=1, keepdims=True)


def reviewer(activation=None, mode="int"):
    """Its logit is the mean of the words' values."""
    reader = layers.TextVectorization(vocabulary=VOCABULARY, output_mode=mode)
    words = [layers.Embedding(5, 1, mask_zero=True, weights=VALUES), ka.AttentionPooling()]
    head = layers.Dense(1, activation, kernel_initializer="ones")
    made = keras.Sequential(
        [keras.Input((), dtype="string"), reader, *words * (mode == "int"), head]
    )
    words[1].set_weights([0 * x for x in words[1].get_weights()])
    return made


def test_strings_are_scored_and_named_through_their_vectorization():
    texts = ["Not good, at all", "good film"]
    assert_close(ka.attribute(reviewer(), texts), [[-0.75, 0.5, 0, 0], [1, 0.25, 0, 0]])
    first, second = explain_model(reviewer(), np.array(texts), batch_size=1)
    assert (first.tokens, second.tokens) == (["not", "good", "[UNK]", "[UNK]"], ["good", "film"])
    assert_close(second.scores, [1, 0.25])
    assert (second._card.title, second._card.key[0]) == ("output = 1.25", "raises output")
    (counted,) = explain_model(reviewer(mode="count"), ["film good film"])
    assert counted.tokens == ["good", "film"]
    assert_close(counted.scores, [1, 2])


@pytest.mark.parametrize(("target", "sign"), [(None, 1), (1, -1)])
def test_one_sigmoid_is_two_classes_and_the_scores_speak_for_the_one_named(target, sign):
    (item,) = explain_model(
        reviewer("sigmoid"), ["not good"], labels=["bad", "fine"], target=target
    )
    assert (item.prediction, item.probability) == ("bad", pytest.approx(expit(0.5)))
    assert item._card.note == "probability 0.62" + " · fine has 0.38" * (sign < 0)
    assert item._card.key[0] == ("for “bad”" if sign > 0 else "for “fine”")
    assert_close(item.scores, sign * np.array([3, -2]) * (expit(0.5) - 0.5), atol=1e-3)


def test_the_scores_of_a_sigmoid_with_one_label_speak_for_that_label():
    (item,) = explain_model(reviewer("sigmoid"), ["not good"], labels=["fine"])
    assert item._card.key[0] == "for “fine”"
    assert_close(item.scores, np.array([-3, 2]) * (expit(0.5) - 0.5), atol=1e-3)


def test_logits_get_a_probability_from_the_loss():
    logits = Script(lambda x: x)
    logits.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    item = explain_model(logits, np.log([[1, 3], [4, 1]]), tokens=[["a", "b"]] * 2)[0]
    assert (item.prediction, item.probability) == ("class 1", pytest.approx(0.75))
    assert item.tokens == ["a=0", "b=1.099"]


def test_a_number_is_no_probability_because_another_output_is():
    x = keras.Input((1,))
    heads = [layers.Dense(1, act, kernel_initializer="ones") for act in (None, "sigmoid")]
    both, rows = keras.Model(x, [head(x) for head in heads]), np.array([[0.25], [0.5]])
    number, chance = (explain_model(both, rows, target={n: None})[0] for n in (0, 1))
    assert (number.prediction, number.probability) == (0.25, None)
    assert (chance.prediction, chance.probability) == ("class 1", pytest.approx(expit(0.25)))


def test_a_batch_of_empty_texts_says_so():
    assert explain_model(reviewer(), [""])[0]._card.note == "Every step is padding."


def test_a_forecast_needs_a_target_and_is_drawn_by_time_and_channel():
    forecaster = Script(lambda x, it: 2 * x[:, -3:] + 0 * it(x)[:, None], ka.AttentionPooling())
    options = {"series": SERIES, "channels": ["load", "price"], "labels": ["load", "price"]}
    assert "pass `target=`" in explain_model(forecaster, SERIES, **options)[0]._card.note
    item = explain_model(forecaster, SERIES, target=(1, 1), batch_size=1, **options)[1]
    expected = np.zeros((24, 2))
    expected[22, 1] = 2 * (SERIES[1, 22, 1] - SERIES[..., 1].mean())
    assert_close(item.scores, expected)
    assert item._card.title == f"price at step 1 = {2 * SERIES[1, 22, 1]:.4g}"


def test_an_image_and_a_bag_of_them_need_no_argument():
    item = explain_model(Script(total), IMAGES, baseline=0)[1]
    assert_close(item.scores, IMAGES[1].sum(axis=-1))
    bag = Script(lambda x, it: total(it(ops.mean(x, axis=(2, 3)))), ka.AttentionPooling())
    (item,) = explain_model(bag, IMAGES[None])
    (reason,), (look,) = item._card.reasons, item._card.views
    assert_close(look.image / 255, np.hstack(IMAGES), atol=0.01)
    assert_close(look.weights[0], item.weights[None])
    assert_close(reason.weights[1], np.hstack(ka.attribute(bag, IMAGES[None])[0].sum(axis=-1)))


def test_a_marker_does_not_set_the_scale():
    summed = Script(lambda x, it: total(it(x)), layers.Embedding(5, 1, weights=VALUES))
    (item,) = explain_model(summed, np.array([[0, 2, 4]]), tokens=[["[CLS]", "not", "film"]])
    assert_close(item._card.reasons[0].shades()[0][1], [1, -1, 1 / 6])


def test_a_classifier_scores_its_words_for_its_answer():
    text, classifier = "my Ox", model("lstm")
    _, item = classifier.explain([f"{text} was", text], method="gradient_input")
    (pieces,) = ka.attribute(classifier, ids(text), method="gradient_input")
    assert_close(item.scores, by_word(pieces, text))
    assert item._card.key[0] == f"for “{item.prediction}”"
    assert explain_model(classifier, ids(text), method=None).tokens == [text.lower().split()]


def test_a_model_that_cannot_be_attributed_still_shows_its_attention():
    fixed = Script(lambda x, it: it(ops.reshape(x, (2, 24, 2))), ka.AttentionPooling())
    with pytest.warns(UserWarning, match="What decided is left out"):
        assert explain_model(fixed, SERIES)[0].weights.shape == (24,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": ["a", "b", "c"]}, "each of the 1 outputs"),
        ({"tokens": [["a"], ["b"]]}, "steps of an input"),
        ({"target": [0]}, "one entry for each row"),
        ({"method": None}, "No attention layer"),
    ],
)
def test_wrong_arguments_are_refused(change, message):
    summed = Script(lambda x, it: total(it(x)), layers.Embedding(7, 1))
    with pytest.raises(ValueError, match=message):
        explain_model(summed, IDS, **{"tokens": named(IDS), **change})
