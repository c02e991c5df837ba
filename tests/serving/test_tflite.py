"""Every layer converts to TFLite, and its interpreter gives the layer's own outputs and weights."""

import re
from functools import partial as bind

import keras
import numpy as np
import pytest
import tensorflow as tf
from exporting import as_if_on_a_gpu, with_random_weights

import keras_attn as ka

WIDTH = 4
# The arguments of a call, as tensors with their axes and the names of their masks.
PAIR = (("q", "query_mask"), ("k", "value_mask"))
MEMORY = (("q", "inputs_mask"), ("k", "memory_mask"))
ALONE = (("k", "mask"),)
TODAY = {"normalization": "rms", "norm_first": True, "gated": True, "qk_norm": True, "softcap": 2}
table = bind(ka.RelativePositionBias, 8, buckets=8)


def decoder(cell, attention, style):
    return lambda: ka.AttentionDecoder(cell(3), attention(), style=style)


ANY_SIZE = {
    "bahdanau": (bind(ka.BahdanauAttention, 3, gate=True), PAIR),
    "luong_location": (bind(ka.LuongAttention, "location", max_length=6), PAIR),
    "local": (bind(ka.LocalAttention, 2, mode="predictive"), PAIR),
    "hard": (ka.HardAttention, PAIR),
    "multi_dimensional": (bind(ka.MultiDimensionalAttention, 2), PAIR),
    "cross": (bind(ka.MultiHeadCrossAttention, 2, num_key_value_heads=1), PAIR),
    "self": (bind(ka.MultiHeadSelfAttention, 2, window=2, rotary=True), ALONE),
    "block": (bind(ka.TransformerBlock, 2, 3, causal=True), ALONE),
    "stack": (lambda: ka.TransformerStack(1, 2, 3, **TODAY, position_bias=table()), ALONE),
    "positions": (ka.PositionalEncoding, ALONE),
    "learned_positions": (bind(ka.PositionalEncoding, learned=True, max_length=40), ALONE),
    "sparse_pooling": (bind(ka.AttentionPooling, alignment="entmax15"), ALONE),
    "pooling": (ka.AttentionPooling, ALONE),
    "structured": (bind(ka.StructuredSelfAttention, 3, 2), ALONE),
    "memory": (bind(ka.RecurrentMemoryAttention, 3, episodes=2), (("", None), PAIR[1])),
}
FIXED_SIZE = {
    "decoder": (decoder(keras.layers.GRUCell, bind(ka.BahdanauAttention, 3), "bahdanau"), MEMORY),
    "encoder": (bind(ka.BidirectionalEncoder, 2), ALONE),
    "hierarchical": (bind(ka.HierarchicalAttention, 2), (("qk", "mask"),)),
}
SIZES = [{"b": 3, "q": 5, "k": 7}, {"b": 2, "q": 1, "k": 40}]


def batch(arguments, sizes):
    """Inputs by name. Padding falls anywhere and holds NaN, and the last row is all padding."""
    random, inputs = np.random.default_rng(0), {}
    for index, (axes, mask_name) in enumerate(arguments):
        shape = [sizes[axis] for axis in "b" + axes]
        inputs[f"x{index}"] = x = random.normal(size=(*shape, WIDTH)).astype("float32")
        if mask_name:
            inputs[mask_name] = mask = random.random(shape) < 0.8
            mask[-1] = False
            x[~mask] = np.nan
    return inputs


def convert(make, arguments, folder, *, fixed):
    """A model of the layer, and the bytes that Keras's own export to TFLite gives."""
    inputs, specs, layer = {}, {}, make()
    for name, x in batch(arguments, SIZES[0]).items():
        shape = x.shape if fixed else [size if size == WIDTH else None for size in x.shape]
        inputs[name] = keras.Input(batch_shape=shape, dtype=x.dtype.name, name=name)
        specs[name] = keras.InputSpec(x.dtype.name, shape, name=name)
    options = {name: x for name, x in inputs.items() if name.endswith("mask")}
    if not isinstance(layer, ka.PositionalEncoding | ka.BidirectionalEncoder):
        options["return_attention_scores"] = True
    outputs = layer(*(x for name, x in inputs.items() if name not in options), **options)
    model = keras.Model(inputs, {f"y{i}": y for i, y in enumerate(keras.tree.flatten(outputs))})
    with as_if_on_a_gpu():
        with_random_weights(model).export(folder / "model.tflite", "litert", False, [specs])
    return model, (folder / "model.tflite").read_bytes()


def select_ops(content):
    return {name.decode() for name in re.findall(rb"Flex([A-Z][a-z]\w+)", content)}


@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize("name", [*ANY_SIZE, *FIXED_SIZE])
def test_built_in_ops_give_the_same_output(name, tmp_path):
    fixed, (make, arguments) = name in FIXED_SIZE, {**ANY_SIZE, **FIXED_SIZE}[name]
    model, content = convert(make, arguments, tmp_path, fixed=fixed)
    assert not select_ops(content)
    run = tf.lite.Interpreter(model_content=content).get_signature_runner("serving_default")
    for sizes in SIZES[:1] if fixed else SIZES:
        inputs = batch(arguments, sizes)
        found = run(**inputs)
        for key, expected in model(inputs).items():
            np.testing.assert_allclose(found[key], expected, atol=1e-5, equal_nan=False)


def test_a_recurrent_layer_of_any_size_converts_with_select_ops(tmp_path):
    _, content = convert(*FIXED_SIZE["decoder"], tmp_path, fixed=False)
    assert "TensorListReserve" in select_ops(content)


def test_every_public_layer_is_converted_here():
    classes = [x for x in map(vars(ka).get, ka.__all__) if isinstance(x, type)]
    layers = {x for x in classes if issubclass(x, keras.Layer) and not issubclass(x, keras.Model)}
    converted = {type(make()) for make, _ in [*ANY_SIZE.values(), *FIXED_SIZE.values()]}
    parts = {ka.CustomScore, ka.PositionBias, ka.RelativePositionBias}
    assert layers - parts == converted
