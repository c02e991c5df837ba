import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_attn import TokenAccuracy, TokenCrossentropy, WarmupDecay


def test_the_rate_rises_in_a_line_then_falls_along_a_cosine():
    rate = WarmupDecay(2.0, 10, total_steps=110)
    found = [float(rate(step)) for step in (0, 4, 9, 59, 109, 500)]
    np.testing.assert_allclose(found, [0.2, 1.0, 2.0, 1.01, 0.02, 0.02], rtol=1e-5)


def test_with_no_known_end_the_rate_falls_as_an_inverse_square_root():
    rate = WarmupDecay(2.0, 10)
    found = [float(rate(step)) for step in (4, 500, 999, 3999)]
    np.testing.assert_allclose(found, [1.0, 2.0, 2.0, 1.0], rtol=1e-5)


def test_a_loss_on_paper():
    # The probabilities are 1/4 and 3/4, and smoothing by 0.2 makes the targets 0.1 and 0.9.
    logits = np.log([[[1.0, 3.0], [9.0, 1.0]]])
    loss = TokenCrossentropy(0.2)(np.array([[1, 0]]), logits)
    assert float(loss) == pytest.approx(-0.1 * np.log(1 / 4) - 0.9 * np.log(3 / 4), rel=1e-5)


@pytest.mark.parametrize(("smoothing", "scale"), [(0.0, 1), (0.1, 1), (0.1, 300)])
def test_loss_and_gradient_equal_keras_on_the_real_tokens_alone(smoothing, scale):
    logits = tf.constant(scale * np.random.default_rng(0).normal(size=(2, 3, 7)), tf.float32)
    ids = np.array([[4, 6, 0], [5, 0, 0]])
    keras_loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=smoothing)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(logits)
        ours = TokenCrossentropy(smoothing)(ids, logits)
        theirs = keras_loss(tf.one_hot(ids[ids > 0], 7), logits[ids > 0])
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    expected = tf.convert_to_tensor(tape.gradient(theirs, logits))
    np.testing.assert_allclose(tape.gradient(ours, logits), expected, atol=1e-6)


def test_a_batch_of_padding_has_no_loss():
    assert float(TokenCrossentropy()(np.zeros((2, 3), int), np.ones((2, 3, 5)))) == 0


def test_accuracy_leaves_padding_out():
    logits = np.eye(3, dtype="float32")[[[1, 1, 0, 0], [2, 0, 0, 0]]]
    ids = np.array([[1, 2, 0, 0], [2, 0, 0, 0]])
    assert float(TokenAccuracy()(ids, logits)) == pytest.approx(2 / 3)
    assert float(TokenAccuracy()(ids, logits, np.array([1.0, 0.0]))) == pytest.approx(1 / 2)
