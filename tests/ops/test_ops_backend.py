"""The calls that reach past `keras.ops`, some of them into parts of TensorFlow that may change."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import keras_attn
from keras_attn.ops import backend, graphs, loops, target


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


def test_dropout_counts_more_scores_than_int32_holds():
    def kept():
        return backend.bernoulli((32, 16, 2048, 2048), 0.9, tf.constant([1, 2]))

    graph = tf.function(kept).get_concrete_function().graph
    (size,) = (x.outputs[0] for x in graph.get_operations() if x.type == "Prod")
    with tf.compat.v1.Session(graph=graph) as session:  # It works out only what is asked for.
        assert session.run(size) == 2**31


def test_graphs_for_ever_new_shapes_are_let_go():
    def same(_, tensors):
        return tensors

    def graph_for(length):
        return graphs.shared_graph(same, None, (("x", (length,), "float32"),), xla=False)

    first = weakref.ref(graph_for(0))
    assert first() is graph_for(0)
    for length in range(1, 100):
        graph_for(length)
    gc.collect()
    assert first() is None


def test_an_eager_call_never_walks_the_stack_and_a_traced_one_does_once():
    block, x = keras_attn.TransformerBlock(2, 3), tf.ones((1, 2, 4))
    block(x)
    with mock.patch.object(target, "_is_for_onnx", return_value=False) as walks:
        block(x)
        assert walks.call_count == 0
        tf.function(lambda x: block(x), autograph=False).get_concrete_function(x)
        assert walks.call_count == 1
