"""The rules about TensorFlow's graphs, with a look at whether those graphs force XLA."""

import contextlib
import pathlib

import keras
import numpy as np
import pytest
from harness import arrays, assert_all_close, forces_xla, policy
from layer_cases import CASES, each
from tensorflow.core.protobuf import saved_model_pb2

from keras_attn.layers.hard import collect_samples
from keras_attn.ops import backend, target
from keras_attn.testing import backends
from keras_attn.testing.backends import trace


def exported_graph(folder):
    saved = pathlib.Path(folder, "saved_model.pb").read_bytes()
    return saved_model_pb2.SavedModel.FromString(saved).meta_graphs[0].graph_def


@pytest.fixture
def forced(monkeypatch):
    """For each graph that a rule traces or exports, whether it forces XLA."""
    found, export = [], keras.Model.export

    def watch_trace(*arguments):
        traced = trace(*arguments)
        found.append(forces_xla(traced.graph.as_graph_def()))
        return traced

    def watch_export(model, folder, **options):
        export(model, folder, **options)
        found.append(forces_xla(exported_graph(folder)))

    monkeypatch.setattr(backends, "trace", watch_trace)
    monkeypatch.setattr(keras.Model, "export", watch_export)
    return found


# One case for each way of building what the core is given.
@each(
    CASES,
    *("own_score", "predictive", "reinforce", "multi_bilinear", "self_window_grouped_rotary"),
    *("block_decoder", "luong_lstm_local"),
)
@pytest.mark.slow
def test_a_graph_with_xla_gives_the_eager_outputs_and_gradients(case, forced):
    # The branch for long inputs is slow to trace and would not run, so one case stands for all.
    with contextlib.nullcontext() if case is CASES["own_score"] else target.resolved(longest=32):
        case.check("xla")
    assert forced == [case.attends]


@each(CASES, "mlp", "self_window_grouped_rotary")
def test_a_graph_on_a_cpu_gives_the_eager_outputs_and_gradients(case, forced):
    case.check("graph")
    # Additive scores have a branch for long inputs, which XLA compiles.
    assert forced == [case is CASES["mlp"]]


@each(CASES, "cbam", "skip_gate", "tokens")
def test_a_layer_without_the_core_runs_under_xla(case):
    assert case.check("xla") == ["xla"]


# The tests of TFLite export every layer, and those of text models export loops of any length.
@each(CASES, "general")
def test_an_export_takes_any_sizes_and_forces_no_xla_beside_a_gpu(case, forced, monkeypatch):
    monkeypatch.setattr(backend, "gpu_visible", lambda: True)
    case.check("export")
    assert forced == [False]


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_an_export_after_fit_and_predict_holds_xla_only_if_forced(
    jit_compile, tmp_path, monkeypatch
):
    monkeypatch.setattr(backend, "gpu_visible", lambda: True)
    case = CASES["general"]
    symbols, data = case.symbols(), keras.tree.flatten(case.batch())
    output = case.run(case.make(jit_compile=jit_compile), *symbols)[0]
    model = keras.Model(keras.tree.flatten(symbols), output)
    model.compile("sgd", "mse")
    model.fit(data, model.predict(data, verbose=0), verbose=0)
    model.export(tmp_path, verbose=False)
    assert forces_xla(exported_graph(tmp_path)) == (jit_compile is True)


@each(
    CASES,
    *("straight_through", "cross", "memory_linear", "cbam", "skip_gate"),
    slow=("hierarchical_gru", "luong_lstm_local"),
)
def test_a_graph_with_no_masks_takes_lengths_of_zero(case):
    layer = case.layer(jit_compile=False)
    graph = trace(lambda tensors, _: case.run(layer, tensors, {}), case.symbols())
    for axis in case.padded_axes:
        tensors, masks = case.batch(**{"b": 2, axis: 0})
        eager = case.run(layer, tensors, {name: np.ones_like(m) for name, m in masks.items()})
        assert_all_close(graph(tensors, masks), arrays(eager))


@pytest.mark.parametrize(
    ("row", "name", "tolerance"),
    [("mlp", "mixed_float16", 0.05), ("self_window_grouped_rotary", "float64", 1e-11)],
)
def test_xla_keeps_the_precision(row, name, tolerance):
    case = CASES[row]
    with policy(name):
        layer = case.layer(jit_compile=True)
    batch = case.batch(np.nan)
    assert_all_close(case.run(layer, *batch), case.expect(layer, *batch), tolerance)


@pytest.mark.parametrize(("row", "jit_compile"), [("straight_through", True), ("pooling", False)])
def test_a_graph_draws_new_random_numbers_at_each_call(row, jit_compile):
    case = CASES[row]
    layer = case.layer(dropout=0.5, seed=1, jit_compile=jit_compile)
    with collect_samples():
        graph = trace(lambda *batch: case.run(layer, *batch, training=True)[0], case.symbols())
    first, second = (graph(*case.batch(np.nan)) for _ in range(2))
    assert np.isfinite(first).all()
    assert not np.allclose(first, second)
