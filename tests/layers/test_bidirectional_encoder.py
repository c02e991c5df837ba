import keras
import numpy as np
import pytest
import reference as ref
import tensorflow as tf
from harness import MaskProbe, arrays, assert_all_close, assert_close, bits, built, normal

import keras_attn
from keras_attn.layers.bidirectional_encoder import BidirectionalEncoder
from keras_attn.ops import backend
from keras_attn.testing import backends

MASK = bits("11111", "11000", "00111", "10101", "00000", "01000", "01101")


def padded_inputs():
    return np.where(MASK[..., None], normal(7, 5, 3), np.nan)


@pytest.mark.parametrize("gpu", [False, True], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("kind", "cell"), [("gru", ref.gru), ("lstm", ref.lstm)])
def test_real_steps_are_encoded_as_if_there_were_no_padding(kind, cell, gpu, monkeypatch):
    monkeypatch.setattr(backend, "gpu_visible", lambda: gpu)
    x = padded_inputs()
    layer, expected = built(BidirectionalEncoder(2, cell=kind), x), np.zeros((7, 5, 4))
    for row, real in enumerate(MASK):
        expected[row, real] = ref.bidirectional(ref.Weights(layer.rnn), x[row, real], cell)
    output = layer(x, mask=MASK)
    assert_close(output, expected)
    assert_close(MaskProbe()(output), MASK)


@pytest.mark.parametrize(("cell", "use_bias"), [("lstm", False), ("gru", True)])
def test_a_graph_on_a_cpu_has_the_gradients_of_keras_s_own_rnn(cell, use_bias):
    layer = built(BidirectionalEncoder(2, cell=cell, use_bias=use_bias), padded_inputs())

    def by_keras(x, mask):
        return layer.rnn(tf.where(mask[..., None], x, 0), mask=mask)

    def gradients(encode, x, mask):
        return backends.differentiate(lambda x: [encode(*x, mask=mask)], [x], layer.weights)

    specs = [tf.TensorSpec((None, None, 3)), tf.TensorSpec((None, None), tf.bool)]
    graph = tf.function(lambda x, mask: gradients(layer, x, mask), specs, autograph=False)
    x = padded_inputs().astype("float32")
    assert_all_close(graph(x, MASK), arrays(gradients(by_keras, x, MASK)))
    for batch, steps in [(7, 5), (0, 5), (7, 0)]:
        found = arrays(graph(x[:batch, :steps], np.zeros((batch, steps), bool)))
        assert found[0].shape == (batch, steps, 4)
        assert not any(x.any() for x in found)


@pytest.mark.slow
def test_second_derivatives_are_those_of_keras_s_own_rnn():
    x = tf.constant(normal(7, 5, 3))
    layer = built(BidirectionalEncoder(2), x)

    def penalty(encode):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.sin(encode(x, mask=tf.constant(MASK)))
            size = tf.square(inner.gradient(y, x))
        return outer.gradient(size, layer.weights)

    found = tf.function(lambda: penalty(layer), autograph=False)()
    assert_all_close(found, arrays(penalty(layer.rnn)), 1e-4)


def test_on_a_gpu_the_rnn_gets_only_right_padding_and_no_empty_row(monkeypatch):
    monkeypatch.setattr(backend, "gpu_visible", lambda: True)
    x = padded_inputs()
    layer, masks = built(BidirectionalEncoder(2, cell="gru"), x), []
    rnn = layer.rnn.forward_layer
    loop = rnn.inner_loop
    monkeypatch.setattr(rnn, "inner_loop", lambda **kw: masks.append(kw["mask"]) or loop(**kw))
    eager = layer(x, mask=MASK)
    assert np.array_equal(
        masks[0], bits("11111", "11000", "11100", "11100", "10000", "10000", "11100")
    )

    specs = [tf.TensorSpec((None, None, 3)), tf.TensorSpec((None, None), tf.bool)]
    graph = tf.function(lambda x, mask: layer(x, mask=mask), specs, autograph=False)
    assert_close(graph(x, MASK), eager)


def test_loading_keeps_directions_apart_when_python_reuses_an_address(monkeypatch, tmp_path):
    inputs = keras.Input((None, None, 3))
    model = keras.Model(inputs, keras_attn.HierarchicalAttention(2)(inputs))
    model.save(tmp_path / "model.keras")
    # While loading, Keras tells objects apart by `id`, which a freed RNN hands on to the next.
    monkeypatch.setitem(
        keras.saving.serialize_keras_object.__globals__,
        "id",
        lambda x: 1 if isinstance(x, keras.layers.RNN) else id(x),
    )
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    documents = np.random.default_rng(0).normal(size=(1, 2, 5, 3))
    np.testing.assert_array_equal(loaded(documents), model(documents))
