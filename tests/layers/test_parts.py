"""The quicker dropout and normalisation, against Keras's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_attn.layers.parts.dropout import QuickDropout
from keras_attn.layers.parts.normalization import QuickNormalization


@pytest.mark.parametrize("traced", [False, True])
def test_normalization_has_the_first_and_second_derivatives_of_keras(traced):
    rng = np.random.default_rng(0)
    x = tf.constant(rng.normal(3, 2, (2, 3, 5)), "float32")
    weights = list(rng.normal(size=(2, 5)))

    def derivatives(kind):
        layer = kind(epsilon=1e-5)
        layer.build(x.shape)
        layer.set_weights(weights)

        def run(x):
            with tf.GradientTape() as outer:
                outer.watch(x)
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    y = tf.sin(layer(x, training=True))
                first = inner.gradient(y, [x, *layer.weights])
                penalty = tf.square(first[0])
            return [y, *first, *outer.gradient(penalty, [x, *layer.weights])]

        return (tf.function(run, autograph=False) if traced else run)(x)

    kinds = (QuickNormalization, keras.layers.LayerNormalization)
    for found, expected in zip(*map(derivatives, kinds), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("rate", [0.001, 0.15, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    y = QuickDropout(rate, seed=0)(np.ones((333, 1001), "float32"), training=True).numpy().ravel()
    np.testing.assert_allclose(np.unique(y), [0, 1 / (1 - rate)], rtol=1e-6)
    assert np.mean(y == 0) == pytest.approx(rate, abs=4 * np.sqrt(rate * (1 - rate) / y.size))
    assert abs(np.corrcoef(y[:-1:2], y[1::2])[0, 1]) < 0.01  # Neighbours share a random word.
