"""When the core is compiled, how often, and what surrounds it in the graph."""

import json
import os
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from exporting import as_if_on_a_gpu, op_names
from harness import (
    arrays,
    assert_all_close,
    assert_close,
    bits,
    forces_xla,
    normal,
    operations,
    randomise,
)
from layer_cases import CASES, each

import keras_attn as ka
from keras_attn.ops import backend
from keras_attn.ops.fast import paths, xla


def graph_of(case, layer, **options):
    specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), case.symbols())
    function = tf.function(lambda *batch: case.run(layer, *batch), autograph=False, **options)
    return function.get_concrete_function(*specs).graph.as_graph_def()


@pytest.fixture
def gpu(monkeypatch):
    device = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: [device])


@pytest.mark.usefixtures("gpu")
@each(CASES, "dot", "block", "structured", "hierarchical_plain", "memory_linear", "bahdanau_gru")
def test_every_part_takes_the_option_that_turns_xla_off_on_a_gpu(case):
    assert not forces_xla(graph_of(case, case.layer(jit_compile=False)))


@pytest.mark.usefixtures("gpu")
def test_auto_chooses_xla_when_a_gpu_is_visible():
    assert forces_xla(graph_of(CASES["block"], CASES["block"].layer()))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("why", ["determinism", "apple"])
def test_auto_leaves_xla_off_where_keras_does(why, monkeypatch):
    from tensorflow.python.framework import config

    if why == "apple":
        monkeypatch.setattr("platform.system", lambda: "Darwin")
    else:
        tf.config.experimental.enable_op_determinism()
    try:
        assert not forces_xla(graph_of(CASES["dot"], CASES["dot"].layer()))
    finally:
        config.disable_op_determinism()


@pytest.mark.parametrize(
    ("score", "length", "compiled"),
    [("concat", 256, True), ("concat", 64, False), ("concat", None, True), ("dot", 256, False)],
)
@pytest.mark.slow
def test_on_a_cpu_auto_compiles_only_additive_scores_that_may_be_long(
    monkeypatch, score, length, compiled
):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: [])
    layer = ka.LuongAttention(score)
    function = tf.function(lambda x: layer(x), autograph=False)
    graph = function.get_concrete_function(tf.TensorSpec((None, length, 3))).graph
    assert forces_xla(graph.as_graph_def()) == compiled


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(("dtype", "size"), [("float16", 1), ("float16", 400), ("bfloat16", 1)])
def test_on_a_gpu_scores_and_weights_stay_in_half_precision_and_do_not_overflow(dtype, size):
    query, value = (tf.cast(size * normal(2, n, 8, seed=n), dtype) for n in (3, 5))
    layer, mask = ka.LuongAttention("dot", dtype=f"mixed_{dtype}"), bits("11101", "00000")

    @tf.function(jit_compile=True, autograph=False)
    def run(query, value):
        context, weights = layer(query, value, value_mask=mask, return_attention_scores=True)
        return weights, tf.gradients(context, query)[0]

    weights, slope = (tf.cast(x, "float32").numpy() for x in run(query, value))
    scores = np.float64(tf.cast(query[0], "float32")) @ np.float64(tf.cast(value[0], "float32")).T
    shares = np.exp(np.where(mask[0], scores - scores[:, mask[0]].max(1, keepdims=True), -np.inf))
    assert (np.abs(scores).max() > 65504) == (size > 1)
    assert_close(weights, [shares / shares.sum(1, keepdims=True), np.zeros((3, 5))], 0.02)
    assert np.isfinite(slope).all()
    graph = run.get_concrete_function(query, value).graph
    costly = [x for x in graph.get_operations() if x.type in ("BatchMatMulV2", "Softmax")]
    assert {x.outputs[0].dtype.name for x in costly} == {dtype}


def test_inside_compiled_code_a_layer_adds_no_function_and_no_padding():
    case = CASES["general"]
    graph = graph_of(case, case.layer(jit_compile=True), jit_compile=True)
    assert not graph.library.function
    assert "Pad" not in {node.op for node in graph.node}


def attention_lstm(jit_compile):
    embedding = keras.layers.Embedding(5, 3, mask_zero=True)
    lstm = keras.layers.LSTM(7, return_sequences=True)
    attention = ka.AttentionPooling(jit_compile=jit_compile)
    return randomise(keras.Sequential([keras.Input((None,)), embedding, lstm, attention]))


@pytest.mark.slow
def test_an_attention_lstm_compiles_its_attention_and_not_its_loop():
    ids = np.array([[1, 2, 3], [0, 4, 2]], "float32")
    model = attention_lstm(jit_compile=True)

    def gradients(model, ids):
        with tf.GradientTape() as tape:
            output = model(ids)
        found = tape.gradient(output, model.trainable_weights)
        return output, [tf.convert_to_tensor(g) for g in found]

    spec = tf.TensorSpec((None, None))
    graph = tf.function(lambda ids: gradients(model, ids), autograph=False).get_concrete_function(
        spec
    )
    assert_all_close(graph(ids), arrays(gradients(attention_lstm(jit_compile=False), ids)))
    functions = graph.graph.as_graph_def().library.function
    compiled = [f for f in functions if "_XlaMustCompile" in f.attr and f.attr["_XlaMustCompile"].b]
    inside = {node.op for f in compiled for node in f.node_def}
    assert {"Softmax", "BatchMatMulV2"} <= inside
    assert not inside & {"While", "StatelessWhile"}


@pytest.mark.parametrize(
    ("name", "projections"),
    [
        ("self", 4),
        ("self_window_grouped_rotary", 4),
        ("cross", 4),
        ("multi_bilinear", 1),
        ("block_decoder", 10),
    ],
)
def test_projections_are_2d_products(name, projections):
    case = CASES[name]
    ops = [node.op for node in operations(graph_of(case, case.layer(jit_compile=False)))]
    attentions = len(case.outputs) - 1
    assert ops.count("MatMul") == projections
    assert ops.count("BatchMatMulV2") == 2 * attentions  # Scores and contexts.
    assert "Einsum" not in ops


@each(CASES, "reinforce", "self_window_grouped_rotary")
@pytest.mark.parametrize("keys", [0, 17])
def test_eager_calls_are_padded_and_cut_back(case, keys):
    layer, batch = case.layer(jit_compile=True), case.batch(np.nan, k=keys)
    assert_all_close(case.run(layer, *batch), case.expect(layer, *batch))


def test_the_padding_that_xla_adds_is_hidden_when_there_is_no_mask():
    layer, value = ka.LuongAttention("dot", jit_compile=True), normal(3, 5, 2)
    specs = [tf.TensorSpec((None, None, 2))] * 2 + [tf.TensorSpec((None, None, None), tf.bool)]
    graph = tf.function(lambda q, v, m: layer(q, v, attention_mask=m), specs, autograph=False)
    query, mean = np.zeros((3, 2, 2), "float32"), value.mean(axis=1, keepdims=True).repeat(2, 1)
    assert_close(layer(query, value), mean)
    assert_close(graph(query, value, np.ones((1, 1, 5), bool)), mean)  # Axes that prove to be 1.


COUNT_COMPILATIONS = """
import json, pathlib, sys
import keras, numpy as np, tensorflow as tf
import keras_attn

def compilations():
    return len(list(pathlib.Path(sys.argv[1]).glob("*attention_core*before_optimizations.txt")))

batches = [np.ones((5 + steps % 4, steps, 4), "float32") for steps in range(2, 17)]
encoder = keras_attn.MultiHeadSelfAttention(2, jit_compile=True)
decoder = keras_attn.TransformerBlock(2, 3, causal=True, cross_attention=True, jit_compile=True)
for x in batches:
    decoder(x, encoder(x))
eager = compilations()

x = keras.Input((None, 4))
model = keras.Model(x, decoder(x, encoder(x)))
model.compile("sgd", "mse")
spec = tf.TensorSpec((None, None, 4))
data = tf.data.Dataset.from_generator(lambda: zip(batches, batches), output_signature=(spec, spec))
model.fit(data.repeat(), epochs=2, steps_per_epoch=len(batches), shuffle=False, verbose=0)
print(json.dumps([eager, compilations() - eager]))
"""


@pytest.mark.slow
def test_three_kinds_of_attention_at_15_shapes_compile_for_two_rounded_lengths(tmp_path):
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={tmp_path}".strip()
    environment = {**os.environ, "XLA_FLAGS": flags}
    command = [sys.executable, "-c", COUNT_COMPILATIONS, tmp_path]
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    eager, in_fit = json.loads(printed.splitlines()[-1])
    assert eager == 2
    assert in_fit == 2 * 2  # Forward and backward.


def test_a_whole_model_compiled_on_a_gpu_warns_of_varied_lengths(monkeypatch):
    monkeypatch.setattr(paths, "PATHS", ())  # They take long to trace.

    def trace(length=None, jit_compile=True):
        layer = ka.MultiHeadSelfAttention(1)
        graph = tf.function(lambda x: layer(x), jit_compile=jit_compile, autograph=False)
        graph.get_concrete_function(tf.TensorSpec((None, length, 2)))

    xla._warn_once.cache_clear()
    with warnings.catch_warnings(action="error", category=xla.CompilesForEachLength):
        trace()  # On a CPU, Keras compiles only when it is asked to.
        monkeypatch.setattr(backend, "gpu_visible", lambda: True)
        trace(length=5)
        trace(jit_compile=False)
    with pytest.warns(UserWarning, match="pass `jit_compile=False` to `model.compile`"):
        trace()


@pytest.mark.slow
def test_on_a_gpu_an_encoder_uses_cudnn_only_outside_xla():
    case = CASES["hierarchical_gru"]
    with as_if_on_a_gpu(), warnings.catch_warnings(action="ignore"):
        layer = case.layer()
        outside, inside = (graph_of(case, layer, jit_compile=x) for x in (False, True))
    assert "CudnnRNNV3" in op_names(outside)
    assert not any(op.startswith("Cudnn") for op in op_names(inside))
