"""Checks and timings that need only Keras and NumPy, on any backend and device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_attn as ka
from keras_attn.testing import check_layer
from workloads import layers
from workloads.steps import Work, training_step
from workloads.timing import Timing, all_close, race

_ALONE = {"inputs": {"inputs": ("steps", 16)}}
_WITH_HEADS = {**_ALONE, "outputs": [("steps", None), (None, "steps", "steps")]}
_CROSS = {"outputs": [("queries", None), (None, "queries", "keys")]}
_GROUPED: dict[str, Any] = {"key_dim": 8, "num_key_value_heads": 1}

# Heads are 8 wide, so that the fused kernels run.
LAYERS: dict[str, tuple[Callable, dict[str, Any]]] = {
    "self-attention": (partial(ka.MultiHeadSelfAttention, 2, **_GROUPED), _WITH_HEADS),
    "causal block with a window": (
        partial(ka.TransformerBlock, 2, 8, causal=True, window=2, rotary=True, dropout=0.0),
        _WITH_HEADS,
    ),
    "cross-attention": (partial(ka.MultiHeadCrossAttention, 2, **_GROUPED), _CROSS),
    "Bahdanau": (partial(ka.BahdanauAttention, 8), {}),
    "local": (partial(ka.LocalAttention, 2, mode="predictive"), {}),
    "pooling": (ka.AttentionPooling, {**_ALONE, "outputs": [(16,), ("steps",)]}),
    "encoder": (partial(ka.BidirectionalEncoder, 4), {**_ALONE, "outputs": [("steps", 8)]}),
    "decoder": (
        lambda: ka.AttentionDecoder(keras.layers.GRUCell(8), ka.LuongAttention()),
        {"inputs": {"inputs": ("queries", 6), "memory": ("keys", 12)}},
    ),
}


def keeps(layer: str, rule: str) -> bool:
    """False if the rule does not apply here. Raises `AssertionError` if the layer breaks it."""
    make, shapes = LAYERS[layer]
    return bool(check_layer(make, **shapes, only=[rule]))


def _self_attention(batch: int, length: int, width: int, **options: Any) -> Work:
    return layers.multi_head(batch, length, width, max(width // 64, 2), **options)


# Each makes its work from the batch, length and width that follow it, which suit a GPU.
WORKS: dict[str, tuple[Callable[[int, int, int], Work], tuple[int, int, int]]] = {
    "self-attention": (_self_attention, (32, 512, 512)),
    "causal": (partial(_self_attention, causal=True), (2, 4096, 512)),
    "causal, grouped heads": (partial(_self_attention, causal=True, grouped=True), (2, 4096, 512)),
    "causal, window of T/16": (
        lambda b, t, d: _self_attention(b, t, d, causal=True, window=max(t // 16, 1)),
        (2, 4096, 512),
    ),
    "block": (lambda b, t, d: layers.block(b, t, d, 4 * d), (64, 256, 512)),
    "Bahdanau": (layers.bahdanau, (32, 128, 256)),
    "BiLSTM": (lambda b, t, d: layers.encoder("lstm", b, t, d, d // 2), (64, 200, 256)),
}


def compare(name: str, shape: tuple[int, int, int], padded: bool, seconds: float) -> list[Timing]:
    """Keras's best time and ours, forward and backward, once their outputs are seen to agree."""
    batch, length, _ = shape
    work, backend = WORKS[name][0](*shape), keras.backend.backend()
    assert work.keras
    lengths = np.linspace(length, 0, batch, endpoint=False) if padded else np.full(batch, length)
    real = np.arange(length) < lengths[:, None]
    dtype = keras.config.dtype_policy().compute_dtype
    inputs = [ops.convert_to_tensor(x, dtype) for x in work.random_inputs()]
    masks = [ops.convert_to_tensor(real) if padded else None]
    ways = {
        f"{side} {how}": training_step(way, how, inputs, masks)
        for side, way in (("keras", work.keras()), ("ours", work.ours))
        for how in (("graph", "XLA") if backend == "tensorflow" else (backend,))
    }

    def check(found: dict[str, Any]) -> None:
        outputs = {way: ops.convert_to_numpy(ops.cast(y[0], "float32")) for way, y in found.items()}
        all_close({way: [y[real]] for way, y in outputs.items()}, tolerance=0.03)

    times = race(ways, check, seconds=seconds, fewest_rounds=3)
    sides = ([t for way, t in times.items() if way.startswith(side)] for side in ("keras", "ours"))
    return [min(side, key=lambda timing: timing.median) for side in sides]
