"""Masks on their way through Keras: what the layers rely on, and what they pass on."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import MaskProbe, assert_close, bits, normal, randomise
from keras import layers

import keras_attn as ka
from keras_attn.layers.core.masking import with_mask

IDS = np.array([[3, 1, 2, 0, 0], [0, 0, 3, 1, 2], [3, 0, 1, 0, 2]])


@pytest.mark.parametrize(
    "rnn",
    [
        layers.LSTM(2, return_sequences=True),
        layers.GRU(2, return_sequences=True),
        layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_the_rnns_in_keras_pass_masks_on(rnn):
    assert_close(MaskProbe()(rnn(layers.Embedding(4, 3, mask_zero=True)(IDS))), IDS != 0)


def test_a_sequential_stack_ignores_padding():
    stack = [
        layers.Embedding(4, 6, mask_zero=True),
        ka.PositionalEncoding(),
        ka.BahdanauAttention(5),
        ka.LocalAttention(1),
        ka.MultiHeadCrossAttention(2),
        ka.MultiHeadSelfAttention(3, rotary=True),
        ka.TransformerBlock(2, 7, causal=True),
        ka.AttentionPooling(),
        layers.Dense(2),
    ]
    model = keras.Sequential(stack)
    model(IDS)
    expected = randomise(model)(np.array([[3, 1, 2]] * 3))
    assert_close(model(IDS), expected, 1e-5)
    assert not np.allclose(model(np.where(IDS, IDS, 1)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (ka.LuongAttention(), {"attention_mask": np.ones((1, 5, 5), bool)}),
        (ka.LocalAttention(1), {"position": np.array(1)}),
        (ka.MultiHeadSelfAttention(2), {"attention_mask": np.ones((1, 5, 5), bool)}),
        (ka.TransformerBlock(2, 3), {"attention_mask": np.ones((1, 5, 5), bool)}),
        (ka.PositionalEncoding(), {"start": np.array(1)}),
    ],
    ids=lambda x: type(x).__name__,
)
def test_the_implicit_mask_survives_a_second_tensor_in_the_call(layer, options):
    x = np.where(IDS[..., None], normal(3, 5, 2), np.nan).astype("float32")
    output = layer(with_mask(tf.constant(x), tf.constant(IDS != 0)), **options)
    assert_close(output, layer(x, mask=IDS != 0, **options))
    assert_close(MaskProbe()(output), IDS != 0)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (ka.LuongAttention, "mask"),
        (ka.LuongAttention, "query_mask"),
        (ka.PositionalEncoding, "mask"),
        (ka.PositionalEncoding, "inputs_mask"),
    ],
)
def test_an_integer_mask_replaces_the_implicit_one_in_a_model_and_goes_on_as_boolean(make, name):
    inputs = [keras.Input((None,), dtype="int32") for _ in range(2)]
    output = make()(layers.Embedding(4, 2, mask_zero=True)(inputs[0]), **{name: inputs[1]})
    model = keras.Model(inputs, [output, layers.GlobalAveragePooling1D()(output)])
    steps, mean = model([IDS[::-1], IDS])
    assert_close(mean, np.sum(steps, axis=1) / 3)


def test_a_value_mask_on_a_lone_input_hides_keys_but_not_queries():
    x = normal(1, 3, 2)
    assert_close(ka.LuongAttention()(x, value_mask=bits("010")), x[:, [1, 1, 1]])


def test_a_hand_given_mask_does_not_stick_to_the_input():
    x = tf.constant(normal(1, 3, 2))
    for layer in (ka.LuongAttention(), ka.TransformerBlock(1, 2), ka.PositionalEncoding()):
        layer(x, mask=bits("110"))
        assert_close(MaskProbe()(x), -1)


def test_a_layers_own_call_hands_training_down_to_dropout():
    class Outer(keras.Layer):
        def __init__(self):
            super().__init__()
            self.inner = ka.TransformerBlock(1, 2, dropout=0, attention_dropout=0.5)

        def call(self, x):
            return self.inner(x)

    outer, x = Outer(), normal(2, 5, 3)
    assert not np.allclose(outer(x, training=True), outer(x))
