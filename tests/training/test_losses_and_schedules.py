import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_attn import KeepBest, TokenCrossentropy, WarmupDecay


def test_the_rate_rises_in_a_line_then_falls_along_a_cosine():
    rate = WarmupDecay(2.0, 10, total_steps=110)
    found = [float(rate(step)) for step in (0, 4, 9, 59, 109, 500)]
    np.testing.assert_allclose(found, [0.2, 1.0, 2.0, 1.01, 0.02, 0.02], rtol=1e-5)


def test_with_no_known_end_the_rate_falls_as_an_inverse_square_root():
    rate = WarmupDecay(2.0, 10)
    found = [float(rate(step)) for step in (4, 500, 999, 3999)]
    np.testing.assert_allclose(found, [1.0, 2.0, 2.0, 1.0], rtol=1e-5)


@pytest.mark.parametrize(("smoothing", "scale"), [(0.0, 1), (0.1, 1), (0.1, 300)])
def test_loss_and_gradient_equal_keras_on_the_real_tokens_alone(smoothing, scale):
    logits = tf.constant(scale * np.random.default_rng(0).normal(size=(2, 3, 7)), tf.float32)
    ids = np.array([[4, 6, 0], [5, 0, 0]])
    keras_loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=smoothing)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(logits)
        ours = TokenCrossentropy(smoothing, ignore_class=0)(ids, logits)
        theirs = keras_loss(tf.one_hot(ids[ids > 0], 7), logits[ids > 0])
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    expected = tf.convert_to_tensor(tape.gradient(theirs, logits))
    np.testing.assert_allclose(tape.gradient(ours, logits), expected, atol=1e-6)


def weight_kept_after(epochs, **options):
    """Each epoch is (accuracy, loss), and leaves its own number in the model's one weight."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    callback = KeepBest(**options)
    callback.set_model(model)
    callback.on_train_begin()
    for number, scores in enumerate(epochs):
        model.set_weights([np.full((1, 1), number)])
        callback.on_epoch_end(number, dict(zip(("val_accuracy", "val_loss"), scores, strict=False)))
    callback.on_train_end()
    return model.get_weights()[0].item()


def test_the_best_epoch_is_kept_by_loss_or_by_accuracy_then_loss():
    epochs = [(0.6, 0.3), (0.7, 0.1), (0.9, 0.5), (0.9, 0.4), (), (0.9, 0.6), (1, np.nan)]
    assert weight_kept_after(epochs) == 1
    assert weight_kept_after(epochs, by_accuracy=True) == 3


def test_keeping_the_most_accurate_epoch_needs_that_metric():
    with pytest.raises(ValueError, match=r'metric named "accuracy".*reported: val_loss'):
        KeepBest(by_accuracy=True).on_epoch_end(0, {"val_loss": 0.5})


def test_with_no_validation_the_last_weights_stay_with_a_warning():
    with pytest.warns(UserWarning, match="validation_data"):
        assert weight_kept_after([(), ()]) == 1
