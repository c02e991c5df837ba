"""Several labels for a text, pairs of texts, and a weight for each row."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from exporting import reloaded, with_random_weights
from light_models import LABELS, TEXTS, TOKENIZER, SmallClassifier, SmallTranslator
from numpy.testing import assert_allclose
from scipy.special import logit, softmax
from sklearn.metrics import f1_score

from keras_attn import DocumentClassifier, KeepBest, TextClassifier
from keras_attn.text.models.heads import LabelCounts

SIZES = {"width": 4, "units": 2}
LISTS = [["good", "bad"], ["good"], [], ["good"]]


def several():
    keras.utils.set_random_seed(0)
    model = SmallClassifier(multi_label=True)
    model.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    return model


def test_lists_of_labels_give_sigmoids_that_start_at_each_labels_share():
    model = TextClassifier.for_corpus(TEXTS[:4], pd.Series(LISTS), **SIZES)
    assert (model.multi_label, model.labels) == (True, ["bad", "good"])
    assert_allclose(model.head.bias, logit([2 / 6, 4 / 6]), rtol=1e-6)
    assert_allclose(model(np.zeros((1, 1), "int32")), [[2 / 6, 4 / 6]], rtol=1e-5)
    assert model.task.targets(LISTS).tolist() == [[1, 1], [0, 1], [0, 0], [0, 1]]


def test_each_label_has_its_threshold_in_answers_pages_and_files(tmp_path):
    model = TextClassifier.for_corpus(TEXTS[:4], LISTS, **SIZES)
    model.head.kernel.assign(np.zeros((4, 2)))
    model.thresholds.assign([0.3, 0.7])
    assert reloaded(model, tmp_path).answers(np.array([[0.4, 0.6], [0.2, 0.6]])) == [["bad"], []]
    (explained,) = model.explain("good", method=None)
    assert (explained.prediction, explained._card.note) == (["bad"], "probability 0.33")
    model.thresholds.assign([0.9, 0.9])
    card = model.explain("good", method=None)[0]._card
    assert (card.title, card.note) == ("no label", "the likeliest is good, at 0.67")


def test_a_threshold_has_the_best_f1_for_its_label_or_if_that_is_rare_for_all():
    random = np.random.default_rng(0)
    chances = random.random((300, 3)).astype("float32")
    true = random.random((300, 3)) < chances ** [1, 6, 1] * [1, 1, 0.05]
    counts = LabelCounts(3)
    for rows in (slice(100), slice(100, None)):
        counts.update_state(true[rows], chances[rows])
    found = counts.best_thresholds()
    f1 = np.array([f1_score(true, chances >= t / 100, average=None) for t in range(1, 100)])
    assert_allclose(f1_score(true, chances >= found, average=None)[:2], f1.max(axis=0)[:2])
    assert true[:, 2].sum() < 20
    assert f1_score(true, chances >= found[2], average="macro") == pytest.approx(f1.mean(1).max())


def test_fit_chooses_thresholds_on_the_validation_data_alone():
    model = several()
    model.head.kernel.assign(np.zeros((6, 2)))
    model.head.bias.assign(logit([0.205, 0.105]))
    training = model.dataset(TEXTS[:2], [["good"], []])
    model.fit(training, verbose=0)
    assert model.thresholds.numpy().tolist() == [0.5, 0.5]
    validation = model.dataset(TEXTS[:2], [["bad"], ["bad"]])
    logs = model.fit(
        training, validation_data=validation, callbacks=[KeepBest()], verbose=0
    ).history
    # Every threshold from 0.01 to 0.20 finds "bad", and the middle one leaves "good" out.
    assert_allclose(model.thresholds, [0.11, 0.11])
    assert sorted(logs) == ["accuracy", "loss", "val_accuracy", "val_loss"]


def test_with_several_labels_a_text_weighs_the_mean_of_its_labels():
    model = several()
    weighted = model.dataset(TEXTS[:4], LISTS, shuffle=False, sample_weight=[3, 5, 1, 5])
    batches = tf.data.Dataset.from_tensors(next(iter(weighted))[:2])
    expected = model.evaluate(weighted, verbose=0)[0]
    assert expected > 2 * model.evaluate(batches, verbose=0)[0]
    loss = model.fit(batches, class_weight={"good": 5}, verbose=0).history["loss"]
    assert loss == pytest.approx([expected])
    model.reset_metrics()
    loss = model.train_on_batch(*next(iter(batches)), class_weight={"good": 5})[0]
    assert loss == pytest.approx(expected)
    with pytest.raises(ValueError, match="that have no `sample_weight`"):
        model.fit(weighted, class_weight={"good": 5})


def test_with_several_labels_class_weight_spares_the_rows_that_validate():
    model = several()
    x, y = next(iter(model.dataset(TEXTS[:4], LISTS, shuffle=False)))
    trained = model.evaluate(x[:2], y[:2], sample_weight=np.array([3.0, 5.0]), verbose=0)[0]
    held = model.evaluate(x[2:], y[2:], verbose=0)[0]
    logs = model.fit(x, y, class_weight={"good": 5}, validation_split=0.4, verbose=0).history
    assert logs["loss"] + logs["val_loss"] == pytest.approx([trained, held])


def test_what_assumes_one_label_is_adapted_or_refused():
    model = several()
    assert isinstance(model.task.metric("accuracy"), keras.metrics.BinaryAccuracy)
    with pytest.raises(ValueError, match="is for one label a text"):
        model.compile(loss="categorical_crossentropy")
    with pytest.raises(ValueError, match="rows of zeros and ones"):
        model.dataset(TEXTS[:2], [[0, 1], [1, 0]])
    with pytest.raises(ValueError, match="holds lists, but this model gives each text one label"):
        SmallClassifier().dataset(TEXTS[:4], LISTS)


@pytest.mark.parametrize("architecture", ["lstm", "transformer"])
def test_each_text_of_a_pair_is_read_alone_and_the_head_compares_them(architecture):
    options = {"architecture": architecture, **SIZES}
    model = with_random_weights(TextClassifier(TOKENIZER, ["a", "b"], pairs=True, **options))
    single = TextClassifier(TOKENIZER, ["a", "b"], **options)
    for name in ("embedding", "encoder", "pooling"):
        getattr(single, name).set_weights(getattr(model, name).get_weights())
    pair = ("good xx 3", "bad")
    ids = single.encode(pair)[0].to_tensor()
    u, v = single._encoder.features(single, ids, single.embed(ids, False), False).numpy()
    kernel, bias = model.head.get_weights()
    expected = softmax(np.concatenate([u, v, abs(u - v), u * v]) @ kernel + bias)
    assert_allclose(model(model.encode([pair])[0].to_tensor())[0], expected, atol=1e-5)

    (explained,) = model.explain([pair], method=None)
    first, second = single.explain(pair, method=None).weights
    assert explained.tokens == ["good", "xx", "3", "<end>", "bad"]
    assert_allclose(explained.weights, np.array([*first, 0, *second]) / 2, atol=1e-5)


def test_pairs_come_as_tuples_or_two_columns_and_only_to_a_model_of_pairs():
    pairs = [("good", "bad"), ("bad", "x")]
    model = TextClassifier.for_corpus(iter(pairs), ["a", "b"], **SIZES)
    assert model.encode(pd.DataFrame(pairs))[0].to_list() == model.encode(pairs)[0].to_list()
    assert model.classify([]) == []
    with pytest.raises(ValueError, match=r"texts\[0\] must be a pair"):
        model.classify(["go", "od"])
    with pytest.raises(ValueError, match="made for single texts"):
        TextClassifier(TOKENIZER, ["a", "b"], **SIZES).classify(pairs)
    with pytest.raises(ValueError, match="`DocumentClassifier` takes no pairs"):
        DocumentClassifier.for_corpus(pairs, ["a", "b"])


def test_a_rows_weight_stays_with_it_through_shuffling():
    weights = [float(len(ids)) for ids in TOKENIZER.encode(TEXTS)]
    for ids, _, found in SmallClassifier().dataset(TEXTS, LABELS, sample_weight=weights):
        assert_allclose(found, np.count_nonzero(ids, axis=1))
    for _, ids, found in SmallTranslator().dataset(TEXTS, TEXTS, sample_weight=weights):
        assert_allclose(found, np.count_nonzero(ids, axis=1) - 1)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1], "2 texts and 1 sample_weight"),
        ([1, -1], r"sample_weight\[1\] must be one number of 0 or more. Received: -1"),
        ([np.nan, 1], r"sample_weight\[0\].*nan"),
        (["a", "b"], "one number of 0 or more"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        SmallClassifier().dataset(TEXTS[:2], LABELS[:2], sample_weight=weights)
