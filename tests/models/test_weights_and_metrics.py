"""Keras's ways to weigh rows and to measure, on the text models."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from exporting import reloaded
from five_models import batch, make
from keras import metrics
from light_models import SmallTranslator
from scipy.special import log_softmax

from keras_attn import TokenCrossentropy

DATA = batch("document")


def classifier(**options):
    """The quickest. All classifiers share what is tested here, and so do all translators."""
    return make("document", encoder=None, **options)


def still(**options):
    """A model that training leaves as it is, and the loss of each row of its batch."""
    model, (x, y) = classifier(**options), DATA
    model.head.bias.assign([0, 1, 2])
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy", run_eagerly=True)
    return model, -np.log(np.asarray(model(x))[y, y])


def test_class_weight_goes_by_label():
    (model, losses), weights = still(), {"class_weight": {1: 0, 2: 1, 3: 5}}
    found = [model.train_on_batch(*DATA, **weights)[0]]
    for data in (DATA, [tf.data.Dataset.from_tensors(DATA)]):
        found += model.fit(*data, **weights, verbose=0).history["loss"]
    assert found == pytest.approx([losses @ [0, 1, 5] / 3] * 3, rel=1e-5)


@pytest.mark.parametrize(
    ("labels", "class_weight", "weights"),
    [
        (["a", "b", "c"], {"b": 2}, [1, 2, 1]),
        (["a", "b", "c"], {0: 3, np.int64(1): 0.5}, [3, 0.5, 1]),
        ([1, 2, 3], {0: 0, 1: 2}, [0, 2, 1]),
        ([0, 10, 2], {0: 4, 2: 3}, [4, 1, 3]),
        ([1, 2, 3], {"3": 2, 1: 0}, [0, 1, 2]),
    ],
)
def test_keys_are_labels_or_else_positions(labels, class_weight, weights):
    options = classifier(labels=labels).task.fit_options({"class_weight": class_weight})
    assert options["class_weight"] == dict(enumerate(weights))


def test_any_other_class_weight_is_refused():
    model = classifier()
    for class_weight in ({0: 1, 3: 1}, {"0": 1}, {3: 1, "3": 2}, [1, 1, 1], "balanced"):
        with pytest.raises(ValueError, match="keys are all labels"):
            model.fit(*DATA, class_weight=class_weight)
    for weight in (-1, np.nan, np.inf):
        with pytest.raises(ValueError, match="`class_weight` must be a number"):
            model.train_on_batch(*DATA, class_weight={1: weight})
    with pytest.raises(ValueError, match="has no classes"):
        SmallTranslator().fit(*batch("recurrent"), class_weight={0: 1})


@pytest.mark.parametrize("rows", [2, 3])
def test_a_translators_weights_are_for_rows(rows):
    model = SmallTranslator()
    x, y = keras.tree.map_structure(lambda a: a[:rows] % 260, batch("recurrent"))
    weights = np.array([0, 2, 1], "float32")[:rows]
    logits = np.asarray(model(x))
    losses = -np.take_along_axis(log_softmax(logits, -1), y[..., None], -1)[..., 0]
    weighed = (losses * weights[:, None])[y > 0].sum() / (y > 0).sum()
    model.compile(loss=TokenCrossentropy(0.0), run_eagerly=True)  # It is told what pads.
    assert model.test_on_batch(x, y, weights)[0] == pytest.approx(weighed, rel=1e-5)

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    metric = metrics.SparseCategoricalCrossentropy("mean", from_logits=True)
    model.compile(loss=loss, weighted_metrics=[metric], run_eagerly=True)
    flat, column = (
        model.test_on_batch(x, y, w, return_dict=True) for w in (weights, weights[:, None])
    )
    assert flat["loss"] == pytest.approx(weighed, rel=1e-5)
    assert flat["mean"] == pytest.approx(losses.mean(1) @ weights / weights.sum(), rel=1e-5)
    assert flat == column


def test_metrics_of_two_classes_take_the_second_as_positive():
    model = classifier(labels=["ham", "spam"])
    chosen = [
        metrics.Precision(name="p"),
        metrics.Recall(name="r"),
        metrics.F1Score(),
        "AUC",
        "acc",
    ]
    model.compile(metrics=[*chosen, metrics.Precision(class_id=0, name="p0")])
    spam = np.array([0.9, 0.6, 0.7, 0.4, 0.2], "float32")
    found = model.compute_metrics(None, np.array([1, 1, 0, 0, 0]), np.stack([1 - spam, spam], 1))
    assert [float(found[key]) for key in ("p", "r", "p0", "acc")] == pytest.approx(
        [2 / 3, 1, 1, 0.8]
    )
    assert next(float(found[key]) for key in found if "auc" in key) == pytest.approx(5 / 6)
    np.testing.assert_allclose(found["f1_score"], [0.8, 0.8], atol=1e-5)


def test_metrics_of_many_classes_work_in_a_graph_and_after_loading(tmp_path):
    model = classifier()
    model.head.bias.assign([0, 9, 0])
    f1 = metrics.F1Score("macro", name="f1")
    model.compile(metrics=[f1], weighted_metrics=[metrics.Precision(name="p")], run_eagerly=True)
    data = (*DATA, np.array([1, 2, 1], "float32"))
    model.train_on_batch(*data)
    loaded = reloaded(model, tmp_path)
    loaded.run_eagerly = False
    found = loaded.test_on_batch(*data, return_dict=True)
    assert (found["f1"], found["p"]) == pytest.approx((0.5 / 3, 0.5), abs=1e-5)


def test_a_translator_measures_real_tokens_only():
    model = SmallTranslator()
    for metric in (metrics.F1Score(), metrics.Precision(), "AUC"):
        with pytest.raises(ValueError, match="TokenAccuracy"):
            model.compile(metrics=[metric])
    with pytest.raises(ValueError, match="from_logits=True"):
        model.compile("adam", "sparse_categorical_crossentropy")
    model.compile(metrics=["accuracy"])
    logits = np.eye(4, dtype="float32")[[[3, 1, 0, 0]]]
    assert model.compute_metrics(None, np.array([[3, 2, 0, 0]]), logits)["accuracy"] == 0.5


def test_a_callback_that_sets_a_scheduled_rate_is_refused_before_training():
    model = classifier()
    model.compile()
    with pytest.raises(ValueError, match=r"`ReduceLROnPlateau`.*keras\.optimizers\.Adam"):
        model.fit(*DATA, callbacks=[keras.callbacks.ReduceLROnPlateau("loss")])
    assert not model.optimizer.built


def test_the_cure_lets_a_plateau_lower_the_rate():
    model = classifier()
    model.compile(keras.optimizers.Adam(2e-3), run_eagerly=True)
    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)
    model.fit(*DATA, epochs=2, callbacks=[plateau], verbose=0)
    assert float(model.optimizer.learning_rate) == pytest.approx(2e-4)


def test_validation_strings_are_refused_before_training():
    model = classifier()
    model.compile()
    with pytest.raises(ValueError, match="takes token ids"):
        model.fit(*DATA, validation_data=(["good food"], [1]))
    assert not model.optimizer.built


@pytest.mark.parametrize("eager", [True, False])
def test_labels_in_the_place_of_their_positions_are_refused(eager):
    model = classifier()
    model.compile(run_eagerly=eager)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"positions in `model\.labels`"):
        model.test_on_batch(DATA[0], np.array([1, 2, 3]))
