"""Every layer exports to ONNX with free sizes, and onnxruntime gives its outputs and weights."""

import keras
import numpy as np
import pytest
from converting import ANY_SIZE, FIXED_SIZE, SIZES, batch, by_arguments, model_of
from exporting import as_if_on_a_gpu

import keras_attn as ka

pytestmark = pytest.mark.filterwarnings("ignore:In the future `np.object`")  # From Keras's export.
GROUPS = by_arguments({**ANY_SIZE, **FIXED_SIZE})


@pytest.fixture
def session(need, monkeypatch):
    # Otherwise it copies the whole graph before each of its passes, in case that one fails.
    monkeypatch.setenv("TF2ONNX_CATCH_ERRORS", "false")
    need("tf2onnx")
    return lambda path: need("onnxruntime").InferenceSession(path)


@pytest.mark.parametrize(("makers", "arguments"), GROUPS.values(), ids=GROUPS)
def test_a_layer_takes_any_batch_and_length(makers, arguments, session, tmp_path):
    model, signature = model_of(makers, arguments)
    with as_if_on_a_gpu():
        model.export(tmp_path / "model.onnx", "onnx", False, signature)
    runtime = session(tmp_path / "model.onnx")
    for sizes in SIZES:
        inputs = batch(arguments, sizes)
        expected = model(inputs)
        for key, found in zip(expected, runtime.run(list(expected), inputs), strict=True):
            np.testing.assert_allclose(
                found, expected[key], atol=1e-5, equal_nan=False, err_msg=key
            )


def test_a_model_of_token_ids_made_on_a_cpu(session, tmp_path):
    """No weights are asked for, so outside an export the block would skip its padding."""
    layers = [keras.layers.Embedding(9, 4, mask_zero=True), ka.TransformerBlock(2, 3)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers, ka.AttentionPooling()])
    batches = [np.array(ids, "int32") for ids in ([[3]], [[1, 2, 3], [0, 4, 5], [6, 0, 0]])]
    expected = [model(ids) for ids in batches]
    model.export(tmp_path / "model.onnx", "onnx", False)
    runtime = session(tmp_path / "model.onnx")
    for ids, wanted in zip(batches, expected, strict=True):
        (found,) = runtime.run(None, {runtime.get_inputs()[0].name: ids})
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_int8_kernels_stay_int8_in_the_file_beside_lora(session, tmp_path):
    layer = ka.MultiHeadSelfAttention(2)
    model = keras.Sequential([keras.Input((None, 128)), layer])
    as_floats = 4 * model.count_params()
    layer.quantize("int8")
    layer.enable_lora(1, b_initializer=keras.initializers.Constant(0.1))
    x = np.random.default_rng(0).normal(size=(2, 3, 128)).astype("float32")
    expected = model(x)
    model.export(tmp_path / "model.onnx", "onnx", False)
    assert (tmp_path / "model.onnx").stat().st_size < as_floats / 2.5
    runtime = session(tmp_path / "model.onnx")
    (found,) = runtime.run(None, {runtime.get_inputs()[0].name: x})
    np.testing.assert_allclose(found, expected, atol=1e-4)
