"""`.keras` files and SavedModels, from functional models whose masks are given by hand."""

import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
import reference
import tensorflow as tf
from harness import assert_all_close, forces_xla, randomise
from layer_cases import CASES
from tensorflow.core.protobuf import saved_model_pb2

from keras_attn import PositionalEncoding
from keras_attn.ops import backend

LOAD_AND_RUN = """
import pathlib, pickle, sys
import keras, keras_attn

folder = pathlib.Path(sys.argv[1])
outputs = {}
for name, inputs in pickle.loads((folder / "inputs").read_bytes()).items():
    try:
        model = keras.saving.load_model(folder / f"{name}.keras", safe_mode=True)
        outputs[name] = [x.numpy() for x in keras.tree.flatten(model(inputs))]
    except Exception as error:
        outputs[name] = repr(error)
(folder / "outputs").write_bytes(pickle.dumps(outputs))
"""


def flat(batch):
    tensors, masks = batch
    return [*tensors, *masks.values()]


class Graph:
    """A case's layer on symbolic inputs. Positions are added after it, to show its mask."""

    def __init__(self, case):
        self.case, self.layer = case, case.make()
        symbols = case.symbols()
        self.inputs, self.outputs = flat(symbols), case.run(self.layer, *symbols)
        if case.form.keeps_mask:
            self.outputs[0] = PositionalEncoding()(self.outputs[0])
        randomise(self.layer)

    def check(self, outputs, **sizes):
        tensors, masks = self.case.batch(**sizes)
        expected = self.case.expect(self.layer, tensors, masks)
        if self.case.form.keeps_mask:
            for row, real in zip(expected[0], next(iter(masks.values())), strict=True):
                (row[real],) = reference.positional_encoding(None, row[real])
        assert_all_close(outputs, expected)


@pytest.fixture(scope="module")
def graphs():
    return {name: Graph(case) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def reloaded(graphs, tmp_path_factory):
    """What each saved model gives in one new process."""
    folder = tmp_path_factory.mktemp("saved")
    for name, graph in graphs.items():
        keras.Model(graph.inputs, graph.outputs).save(folder / f"{name}.keras")
    inputs = {name: flat(case.batch(np.nan)) for name, case in CASES.items()}
    (folder / "inputs").write_bytes(pickle.dumps(inputs))
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN, folder], check=True)
    return pickle.loads((folder / "outputs").read_bytes())


def exported_graph(folder):
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    return saved.meta_graphs[0].graph_def


SIZES = [{}, {"b": 2, "q": 3, "k": 19, "s": 2, "w": 7}, {"b": 1, "q": 1, "k": 1, "s": 1, "w": 1}]


@pytest.fixture(scope="module")
def export(graphs, tmp_path_factory):
    """Every case in one SavedModel, made where "auto" would choose XLA for each."""
    folder = tmp_path_factory.mktemp("export")
    inputs = [x for graph in graphs.values() for x in graph.inputs]
    model = keras.Model(inputs, [x for graph in graphs.values() for x in graph.outputs])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "gpu_visible", lambda: True)
        model.export(folder, verbose=False)
    return folder


@pytest.fixture(scope="module")
def served(graphs, export):
    """For each case, what the SavedModel gives at each of `SIZES`."""
    loaded, outputs = tf.saved_model.load(export), {name: [] for name in graphs}
    for sizes in SIZES:
        inputs = [x for case in CASES.values() for x in flat(case.batch(np.nan, **sizes))]
        results = iter(loaded.serve(inputs))
        for name, graph in graphs.items():
            outputs[name].append([next(results) for _ in graph.outputs])
    return outputs


@pytest.mark.parametrize("name", CASES)
def test_symbolic_outputs_know_every_width(graphs, name):
    case = CASES[name]
    expected = case.expect(graphs[name].layer, *case.batch(b=1, q=3, k=3))
    for x, array, axes in zip(graphs[name].outputs, expected, case.form.outputs, strict=True):
        sizes = zip("b" + axes, array.shape, strict=True)
        assert x.shape == tuple(n if axis == "." else None for axis, n in sizes)


@pytest.mark.parametrize("name", CASES)
def test_a_keras_file_loads_in_a_new_process(graphs, reloaded, name):
    assert isinstance(reloaded[name], list), reloaded[name]
    graphs[name].check(reloaded[name])


@pytest.mark.parametrize("name", CASES)
def test_an_export_takes_any_batch_size_and_length(graphs, served, name):
    for outputs, sizes in zip(served[name], SIZES, strict=True):
        graphs[name].check(outputs, **sizes)


def test_an_export_holds_no_forced_xla_though_a_gpu_is_visible(export):
    assert not forces_xla(exported_graph(export))


@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_an_export_after_fit_and_predict_holds_xla_only_if_forced(
    jit_compile, tmp_path, monkeypatch
):
    monkeypatch.setattr(backend, "gpu_visible", lambda: True)
    case = CASES["bahdanau"]
    symbols, data = case.symbols(), flat(case.batch())
    model = keras.Model(flat(symbols), case.run(case.make(jit_compile=jit_compile), *symbols)[0])
    model.compile("sgd", "mse")
    model.fit(data, model.predict(data, verbose=0), verbose=0)
    model.export(tmp_path, verbose=False)
    assert forces_xla(exported_graph(tmp_path)) == (jit_compile is True)
