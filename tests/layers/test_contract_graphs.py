"""Eager, graph and XLA agree, with the batch size and the lengths unknown when tracing."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import arrays, assert_all_close, forces_xla, policy
from layer_cases import CASES, each

from keras_attn.layers.hard import collect_samples


def trace(case, function):
    specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), case.symbols())
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def check_against_eager(case, jit_compile):
    eager, layer = case.layer(jit_compile=False), case.layer(jit_compile=jit_compile)
    graph = trace(case, lambda *batch: case.with_gradients(layer, *batch))
    assert forces_xla(graph.graph.as_graph_def()) == (jit_compile and case.attends)

    batch = case.batch(np.nan)
    results, gradients = graph(*batch)
    assert_all_close(results, case.expect(layer, *batch))
    assert_all_close(gradients, arrays(case.with_gradients(eager, *batch)[1]), 2e-4)

    # These sizes round to the same ones, so they cost no further compilation.
    other = case.batch(np.nan, q=3, k=13, w=7)
    assert_all_close(graph(*other)[0], case.expect(layer, *other))


@each(CASES)
def test_a_graph_with_xla_gives_the_eager_outputs_and_gradients(case):
    check_against_eager(case, jit_compile=True)


# One case for each path through the core. The export runs every case as a graph with no XLA.
@each(CASES, "mlp", "predictive", "straight_through", "self_window_grouped_rotary", "bahdanau_gru")
def test_a_graph_without_xla_gives_the_eager_outputs_and_gradients(case):
    check_against_eager(case, jit_compile=False)


@each(CASES, "straight_through", "cross", "memory", "hierarchical_lstm", "luong_lstm_local")
def test_a_graph_with_no_masks_takes_lengths_of_zero(case):
    layer = case.layer(jit_compile=False)
    graph = trace(case, lambda tensors, _: case.run(layer, tensors, {}))
    for axis in {axis for slot in case.form.inputs for axis in slot.axes}:
        tensors, masks = case.batch(**{"b": 2, axis: 0})
        eager = case.run(layer, tensors, {name: np.ones_like(m) for name, m in masks.items()})
        assert_all_close(graph(tensors, masks), arrays(eager))


@each(CASES, "mlp", "self_window_grouped_rotary")
@pytest.mark.parametrize(("name", "tolerance"), [("mixed_float16", 0.05), ("float64", 1e-11)])
def test_xla_keeps_the_precision(case, name, tolerance):
    with policy(name):
        layer = case.layer(jit_compile=True)
    batch = case.batch(np.nan)
    assert_all_close(case.run(layer, *batch), case.expect(layer, *batch), tolerance)


@each(CASES, "straight_through", "pooling")
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_a_graph_draws_new_random_numbers_at_each_call(case, jit_compile):
    layer = case.layer(dropout=0.5, seed=1, jit_compile=jit_compile)
    with collect_samples():
        graph = trace(case, lambda *batch: case.run(layer, *batch, training=True)[0])
    first, second = (graph(*case.batch(np.nan)) for _ in range(2))
    assert np.isfinite(first).all()
    assert not np.allclose(first, second)
