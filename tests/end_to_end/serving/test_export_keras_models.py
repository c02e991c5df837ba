"""Users' own models under the C loader, and what a stock server could not run."""

import inspect
import re
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_text
from c_loader import Loader, meta_graph
from exporting import (
    as_if_on_a_gpu,
    forces_xla,
    on_linux,
    op_names,
    warmup_requests,
    with_random_weights,
)
from keras import layers
from tensorflow.core.protobuf import saved_model_pb2

import keras_attn as ka
from keras_attn.serving.saved_model import check_runs_on_stock_server

pytestmark = on_linux

IDS = np.array([[3, 1, 4, 0, 0], [0, 0, 5, 2, 6], [0, 0, 0, 0, 0], [7, 7, 1, 2, 8]], "int32")
FLOATS = np.random.default_rng(0).normal(size=(2, 5, 4)).astype("float32")


@pytest.fixture(scope="module")
def loader():
    with Loader() as loader:
        yield loader


def pooled(**options):
    pooling = ka.AttentionPooling(name="pool", **options)
    return with_random_weights(keras.Sequential([keras.Input((None, 4)), pooling]))


def test_a_long_request_runs_in_blocks_but_not_from_keras_own_export(loader, tmp_path):
    model = keras.Sequential([keras.Input((None, 4)), ka.BahdanauAttention(64, name="attention")])
    folder = ka.export(with_random_weights(model), tmp_path / "ours")
    long = np.random.default_rng(0).normal(size=(2, 200, 4)).astype("float32")
    for x in (FLOATS, long):
        np.testing.assert_allclose(loader.run(folder, input_0=x)["output_0"], model(x), atol=1e-5)
    model.export(tmp_path / "keras", verbose=False)
    looping = [
        any("While" in name for name in op_names(meta_graph(path).graph_def))
        for path in (folder, tmp_path / "keras")
    ]
    assert looping == [True, False]  # TFLite takes the second.


def test_an_export_made_on_a_gpu_has_the_blocks_of_a_cpu(paths_taken, tmp_path):
    """These scores are too many for a CPU, and a sixteenth of what a GPU takes at once."""
    model = keras.Sequential([keras.Input((2100, 4)), ka.MultiHeadSelfAttention(2)])
    paths_taken.clear()
    with as_if_on_a_gpu():
        tf.function(model, autograph=False).get_concrete_function(tf.TensorSpec((1, 2100, 4)))
        assert "blocks" not in paths_taken
        ka.export(model, tmp_path)
    assert "blocks" in paths_taken


def applying(function):
    class Applying(keras.Model):
        def call(self, x):
            return function(x)

    model = Applying()
    model.build((None, 4))
    return model


def test_a_recurrent_model_from_a_gpu_runs_on_a_cpu_and_explains_itself(loader, tmp_path):
    rnns = [layers.LSTM(3, return_sequences=True), layers.GRU(4, return_sequences=True)]
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32", name="ids"),
            layers.Embedding(9, 4, mask_zero=True),
            *rnns,
            ka.AttentionPooling(name="pool", dropout=0.5),
        ]
    )
    with_random_weights(model)
    with as_if_on_a_gpu():
        folder = ka.export(model, tmp_path)
        traced = tf.function(model, autograph=False).get_concrete_function(tf.constant(IDS))
    assert "CudnnRNNV3" in op_names(traced.graph.as_graph_def())  # The model itself keeps cuDNN.
    assert "CudnnRNNV3" not in op_names(meta_graph(folder).graph_def)

    assert loader.run(folder, ids=IDS[:1, :2]).keys() == {"output_0"}
    answer = loader.run(folder, "explain", ids=IDS)
    np.testing.assert_allclose(answer["output_0"], model(IDS), atol=1e-5)
    expected = ka.attention_weights(model, IDS)["pool"]
    np.testing.assert_allclose(answer["weights/pool"], expected, atol=1e-5)
    for signature, inputs in warmup_requests(folder).items():
        assert len(loader.run(folder, signature, **inputs)["output_0"]) == len(inputs["ids"])


def test_named_inputs_and_outputs_in_half_precision_travel_as_float32(loader, tmp_path):
    inputs = {
        "Query-1.v": keras.Input((4,), dtype="float16", name="Query-1.v"),
        "keys": keras.Input((None, 4), name="keys"),
    }
    attention = ka.LuongAttention(name="luong", dtype="mixed_bfloat16")
    first = attention(inputs["Query-1.v"], inputs["keys"])
    model = keras.Model(inputs, {"first": first, "second": attention(first, inputs["keys"])})
    folder = ka.export(with_random_weights(model), tmp_path)

    request = {"Query-1.v": FLOATS[:, 0], "keys": FLOATS}
    assert warmup_requests(folder)["explain"].keys() == request.keys()
    answer = loader.run(folder, "explain", **request)
    weights = ka.attention_weights(model, request)
    uses = {"weights/luong": weights["luong"], "weights/luong_use_1": weights["luong:1"]}
    expected = {**model(request), **uses}
    assert answer.keys() == expected.keys()
    for name, found in answer.items():
        assert found.dtype == "float32"
        np.testing.assert_allclose(found, tf.cast(expected[name], "float32"), atol=3e-2)


def test_a_subclassed_model_brings_its_lookup_table_and_tokenizer(loader, tmp_path):
    class Reader(keras.Model):
        def __init__(self):
            super().__init__()
            self.words = layers.TextVectorization(vocabulary=["good", "food"])
            self.tokenizer = ka.Tokenizer.train(["good food"])
            self.embedding = layers.Embedding(4, 4, mask_zero=True)
            self.pooling = ka.AttentionPooling()

        def call(self, text, scale):
            pieces = self.tokenizer.tokenize(text).row_lengths()
            return self.pooling(self.embedding(self.words(text))) * scale, pieces

    model, text, scale = Reader(), ["good food", "so so good"], [[2.0], [3.0]]
    expected = model(tf.constant(text), tf.constant(scale))
    guessed = pytest.warns(UserWarning, match="for float32 inputs")
    with pytest.raises(ValueError, match="Pass `input_signature`"), guessed:
        ka.export(model, tmp_path)
    specs = [keras.InputSpec("string", (None,), name="text"), tf.TensorSpec((None, 1))]
    answer = loader.run(ka.export(model, tmp_path, input_signature=specs), text=text, input_1=scale)
    np.testing.assert_allclose(answer["output_0"], expected[0], atol=1e-5)
    np.testing.assert_array_equal(answer["output_1"], expected[1])


def test_a_subclassed_model_without_a_signature_takes_what_it_was_built_for(loader, tmp_path):
    with pytest.warns(UserWarning, match=r"float32 inputs of shape \(None, 4\)"):
        folder = ka.export(applying(lambda x: 2 * x), tmp_path)
    assert warmup_requests(folder).keys() == {"serving_default"}  # It has no weights to explain.
    assert loader.run(folder, input_0=[[1, 2, 3, 4]])["output_0"].tolist() == [[2, 4, 6, 8]]


def test_a_layer_that_forces_xla_is_exported_without_it(loader, tmp_path):
    model = pooled(jit_compile=True)
    expected = model(FLOATS)
    answer = loader.run(ka.export(model, tmp_path), input_0=FLOATS)
    np.testing.assert_allclose(answer["output_0"], expected, atol=1e-5)


def test_with_xla_true_it_runs_only_on_a_server_that_has_xla(loader, tmp_path):
    model = pooled()
    folder = ka.export(model, tmp_path, xla=True)
    with pytest.raises(RuntimeError, match="XLA compilation disabled"):
        loader.run(folder, input_0=FLOATS)
    with Loader(xla=True) as able:
        answer = able.run(folder, input_0=FLOATS)
    np.testing.assert_allclose(answer["output_0"], model(FLOATS), atol=1e-5)
    assert not forces_xla(ka.export(pooled(jit_compile=False), tmp_path, xla=True))


@tf.function(jit_compile=True)
def compiled_square(x):
    return x * x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.numpy_function(np.sin, [x], "float32"), "`PyFunc` at .* calls Python"),
        (lambda x: tf.py_function(tf.sin, [x], "float32"), "`EagerPyFunc` at .* calls Python"),
        (compiled_square, "compiled_square.* needs XLA"),
        (tf.reduce_sum, "'output_0' has the shape \\(\\)"),
        (lambda x: {"turned": tf.transpose(x)}, "'turned' has the shape \\(4, 3\\)"),
        (tf.RaggedTensor.from_tensor, "cannot carry the output 'output_0'"),
        (lambda x: tf.gather([0.5], tf.cast(x, "int32")), "fails on its warm-up .* Pass `warmup`"),
    ],
    ids=["numpy", "python", "xla", "scalar", "no_batch", "ragged", "warm_up"],
)
def test_what_a_stock_server_cannot_run_is_refused_by_name(tmp_path, function, message):
    with pytest.raises(ValueError, match=message):
        ka.export(applying(function), tmp_path, input_signature=[tf.TensorSpec((None, 4))])
    assert not list(tmp_path.iterdir())


def write_ops(folder, ops):
    saved = saved_model_pb2.SavedModel()
    function = saved.meta_graphs.add().graph_def.library.function.add()
    for op in ops:
        function.node_def.add(op=op, name="inner")
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


def test_gpu_ops_and_those_of_other_libraries_are_all_named(tmp_path):
    write_ops(tmp_path, ["MatMul", "CudnnRNNV3", "Addons>Gelu", "XlaCallModule"])
    with pytest.raises(ValueError, match="stock TF Serving") as refusal:
        check_runs_on_stock_server(tmp_path, xla=False)
    named = re.findall("The op `(.*)` at 'inner'", str(refusal.value))
    assert named == ["CudnnRNNV3", "Addons>Gelu", "XlaCallModule"]


def test_every_op_of_tensorflow_text_is_known_to_be_linked(tmp_path):
    modules = [x for name, x in sys.modules.items() if name.startswith(tensorflow_text.__name__)]
    libraries = [x for module in modules for name, x in vars(module).items() if name[:4] == "gen_"]
    wrappers = {name: x for library in libraries for name, x in vars(library).items()}
    ops = [name for name, x in wrappers.items() if name[0].isupper() and inspect.isfunction(x)]
    assert {"SentencepieceTokenizeOp", "NormalizeUTF8", "TFText_NgramsStringJoin"} < set(ops)
    write_ops(tmp_path, [op.replace("TFText_", "TFText>") for op in ops])
    check_runs_on_stock_server(tmp_path, xla=True)


def test_wrong_arguments_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model, base_dir, message in [
        ("model.keras", "out", "call `keras.saving.load_model` first"),
        (keras.Sequential([ka.AttentionPooling()]), "out", "has no weights yet"),
        (pooled(), "gs://bucket/model", "must be a local folder"),
        (keras.Sequential([keras.Input((2,), name="a b"), layers.ReLU()]), "out", "another name"),
        (keras.Sequential([keras.Input((2,), sparse=True), layers.Dense(1)]), "out", "or sparse"),
    ]:
        with pytest.raises(ValueError, match=message):
            ka.export(model, base_dir)
    model = pooled()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(ValueError, match="KERAS_BACKEND=tensorflow"):
        ka.export(model, "out")
    assert not list(tmp_path.iterdir())
