"""The calls that reach past `keras.ops`, some of them into parts of TensorFlow that may change."""

import numpy as np
import pytest
import tensorflow as tf

from keras_attn.ops import backend, loops, target


def test_is_exporting_only_while_a_saved_model_is_traced(tmp_path):
    module = tf.Module()
    module.ask = tf.function(
        lambda: tf.constant(target.current().export == "any"), input_signature=[]
    )
    assert not module.ask()
    tf.saved_model.save(module, tmp_path)
    assert tf.saved_model.load(tmp_path).ask()
    assert not module.ask()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_knows_when_it_is_traced_and_when_compiled(jit_compile):
    def ask():
        return tf.constant([backend.is_tracing(), target.current().can_compile])

    assert list(ask()) == [False, True]
    assert list(tf.function(ask, jit_compile=jit_compile)()) == [True, not jit_compile]


@pytest.mark.parametrize("devices", [[], ["a GPU"]])
def test_gpu_visible_follows_tensorflow(devices, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", {"GPU": devices}.get)
    assert backend.gpu_visible() == bool(devices)


@pytest.mark.parametrize("traced", [False, True])
def test_scan_stacks_outputs_that_differ_from_the_carry(traced):
    def run(x):
        return loops.scan(lambda total, x: (total + x, {"pair": tf.stack([total, x])}), x[0], x)

    run = tf.function(run, input_signature=[tf.TensorSpec([None])]) if traced else run
    total, stacked = run(tf.constant([1.0, 2.0, 4.0]))
    assert total == 8
    np.testing.assert_array_equal(stacked["pair"], [[1, 1], [2, 2], [4, 4]])
