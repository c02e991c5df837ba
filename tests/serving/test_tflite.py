"""Every layer converts to TFLite, and its interpreter gives the layer's own outputs and weights."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from converting import ANY_SIZE, FIXED_SIZE, SIZES, batch, by_arguments, model_of
from exporting import as_if_on_a_gpu

import keras_attn as ka
from keras_attn.layers.core.sublayers import all_layers

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")


def convert(makers, arguments, folder, *, fixed):
    """A model of the layers, and the bytes that Keras's own export to TFLite gives."""
    model, signature = model_of(makers, arguments, fixed=fixed)
    with as_if_on_a_gpu():
        model.export(folder / "model.tflite", "litert", False, signature)
    return model, (folder / "model.tflite").read_bytes()


def select_ops(content):
    return {name.decode() for name in re.findall(rb"Flex([A-Z][a-z]\w+)", content)}


@pytest.mark.parametrize(
    ("makers", "arguments", "fixed"),
    [
        pytest.param(*group, fixed, id=name)
        for table, fixed in [(ANY_SIZE, False), (FIXED_SIZE, True)]
        for name, group in by_arguments(table).items()
    ],
)
@pytest.mark.slow
def test_built_in_ops_give_the_same_output(makers, arguments, fixed, tmp_path):
    model, content = convert(makers, arguments, tmp_path, fixed=fixed)
    assert not select_ops(content)
    run = tf.lite.Interpreter(model_content=content).get_signature_runner("serving_default")
    for sizes in SIZES[:1] if fixed else SIZES:
        inputs = batch(arguments, sizes)
        found = run(**inputs)
        for key, expected in model(inputs).items():
            np.testing.assert_allclose(
                found[key], expected, atol=1e-5, equal_nan=False, err_msg=key
            )


@pytest.mark.slow
def test_a_recurrent_layer_of_any_size_converts_with_select_ops(tmp_path):
    _, content = convert(*by_arguments(FIXED_SIZE)["decoder"], tmp_path, fixed=False)
    assert "TensorListReserve" in select_ops(content)


@pytest.mark.slow
def test_an_int8_block_with_no_biases_keeps_its_relu(tmp_path):
    """The converter turns a narrower kernel into floats, and then has no fault."""
    block = ka.TransformerBlock(2, 128, use_bias=False)
    model = keras.Sequential([keras.Input((3, 64), name="x"), block])
    block.quantize("int8")
    x = np.random.default_rng(0).normal(size=(2, 3, 64)).astype("float32")
    expected = model(x)
    model.export(tmp_path / "model.tflite", "litert", False)
    run = tf.lite.Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    (found,) = run(x=x).values()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def error_in_int8(model, rows, folder):
    """Of the real steps, as a share of their size. The same padded rows calibrate it."""
    model.export(folder, verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [rows]
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    run = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner()
    (found,), expected = run(**rows).values(), model(rows).numpy()
    return np.linalg.norm((found - expected)[rows["mask"]]) / np.linalg.norm(expected[rows["mask"]])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Statistics")
def test_padding_costs_less_in_int8_than_in_keras_s_layer(tmp_path):
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    rows = {
        "x": random.normal(size=(32, 16, 32)).astype("float32"),
        "mask": np.arange(16) < random.integers(4, 17, (32, 1)),
    }
    inputs = {
        n: keras.Input(batch_shape=a.shape, dtype=a.dtype.name, name=n) for n, a in rows.items()
    }
    x, mask = inputs["x"], inputs["mask"]
    theirs = keras.layers.MultiHeadAttention(4, 8)
    by_keras = keras.Model(inputs, theirs(x, x, attention_mask=keras.ops.expand_dims(mask, 1)))
    by_us = keras.Model(inputs, ka.MultiHeadSelfAttention.from_keras(theirs)(x, mask=mask))
    stack = keras.Model(inputs, ka.TransformerStack(1, 4, 64, norm_first=True)(x, mask=mask))
    errors = [error_in_int8(m, rows, tmp_path / m.name) for m in (by_keras, by_us, stack)]
    assert max(errors[1:]) < 0.06 < errors[0]


def test_every_public_layer_is_converted_here():
    classes = [x for x in map(vars(ka).get, ka.__all__) if isinstance(x, type)]
    layers = {x for x in classes if issubclass(x, keras.Layer) and not issubclass(x, keras.Model)}
    made = [make() for make, _ in [*ANY_SIZE.values(), *FIXED_SIZE.values()]]
    converted = {type(layer) for outer in made for layer in all_layers(outer)}
    assert layers - converted <= {ka.CustomScore, ka.PositionBias}
