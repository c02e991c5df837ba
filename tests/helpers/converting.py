"""Small models of every layer, for the tests of other runtimes."""

from functools import partial as bind

import keras
import numpy as np
from exporting import with_random_weights

import keras_attn as ka
from keras_attn.layers.core.recording import ASK, gives_weights
from keras_attn.patterns import Causal, Global, Tiles, Window

WIDTH = 4
# The arguments of a call, as tensors with their axes and the names of their masks.
PAIR = (("q", "query_mask"), ("k", "value_mask"))
MEMORY = (("q", "inputs_mask"), ("k", "memory_mask"))
ALONE = (("k", "mask"),)
IMAGE = (("qk", "mask"),)
TWO_IMAGES = (("qk", "skip_mask"), ("kq", "signal_mask"))
TODAY = {"normalization": "rms", "norm_first": True, "gated": True, "qk_norm": True, "softcap": 2}
FEW = (Window(2) | Global(1)) & Causal()
SWIN = {"pattern": Tiles(3, shift=1), "rotary": True, "layer_scale": 0.1}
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
    "self": (bind(ka.MultiHeadSelfAttention, 1, pattern=FEW, rotary=True, rotary_dim=2), ALONE),
    "stack": (lambda: ka.TransformerStack(1, 2, 3, **TODAY, position_bias=table()), ALONE),
    "positions": (ka.PositionalEncoding, ALONE),
    "learned_positions": (bind(ka.PositionalEncoding, learned=True, max_length=40), ALONE),
    "sparse_pooling": (bind(ka.AttentionPooling, alignment="entmax15", gated=True), ALONE),
    "structured": (bind(ka.StructuredSelfAttention, 3, 2), ALONE),
    "cbam": (bind(ka.CBAM, 2, 3), ALONE),
    "image_squeeze": (bind(ka.SqueezeExcitation, 2), IMAGE),
    "image_cbam": (bind(ka.CBAM, 2, 3), IMAGE),
    "image_tokens": (bind(ka.LearnedTokens, 2), IMAGE),
    "image_block": (lambda: ka.TransformerBlock(1, 3, **SWIN, position_bias=table()), IMAGE),
    "image_skip_gate": (bind(ka.AttentionGate, 3), TWO_IMAGES),
    "memory": (bind(ka.RecurrentMemoryAttention, 3, episodes=2), (("", None), PAIR[1])),
}
FIXED_SIZE = {
    "decoder": (decoder(keras.layers.GRUCell, bind(ka.BahdanauAttention, 3), "bahdanau"), MEMORY),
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


def by_arguments(table):
    """Layers that take the same arguments share a model, since each conversion is slow to start."""
    groups = {}
    for name, (make, arguments) in table.items():
        groups.setdefault(arguments, {})[name] = make
    return {"-".join(makers): (makers, arguments) for arguments, makers in groups.items()}


def model_of(makers, arguments, *, fixed=False):
    """A model that gives each layer's output and weights by name, and its input signature."""
    inputs, specs, outputs = {}, {}, {}
    for name, x in batch(arguments, SIZES[0]).items():
        shape = x.shape if fixed else [size if size == WIDTH else None for size in x.shape]
        inputs[name] = keras.Input(batch_shape=shape, dtype=x.dtype.name, name=name)
        specs[name] = keras.InputSpec(x.dtype.name, shape, name=name)
    masks = {name: x for name, x in inputs.items() if name.endswith("mask")}
    tensors = [x for name, x in inputs.items() if name not in masks]
    for name, make in makers.items():
        layer = make()
        results = layer(*tensors, **masks, **({ASK: True} if gives_weights(layer.call) else {}))
        outputs |= {f"{name}_{i}": y for i, y in enumerate(keras.tree.flatten(results))}
    return with_random_weights(keras.Model(inputs, outputs)), [specs]
