import keras
import numpy as np
import pytest
import reference as ref
import tensorflow as tf
from harness import MaskProbe, assert_close, bits, built, normal

import keras_attn
from keras_attn.layers.bidirectional_encoder import BidirectionalEncoder
from keras_attn.ops import backend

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
