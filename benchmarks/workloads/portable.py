"""Checks and timings that need only Keras and NumPy, on any backend and device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

import keras_attn as ka
from keras_attn.testing import check_layer
from workloads import peers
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


class Work(NamedTuple):
    """Two functions of the input and its mask, each with its layer."""

    ours: tuple[Callable, keras.Layer]
    keras: tuple[Callable, keras.Layer]


def _self_attention(length: int, width: int, kind: str = "") -> Work:
    heads, causal, reach = max(width // 64, 2), kind != "", max(length // 16, 1)
    peer: Any = keras.layers.MultiHeadAttention(heads, width // heads)
    if kind == "grouped":
        peer = keras.layers.GroupQueryAttention(width // heads, heads, heads // 2)
    peer.build((None, None, width), (None, None, width))
    ours = ka.MultiHeadSelfAttention.from_keras(peer, window=reach if kind == "window" else None)

    def by_keras(x: Any, mask: Any) -> Any:
        seen = None if mask is None else mask[:, None]
        if kind == "window":
            steps = ops.arange(length)
            band = (steps[:, None] - steps <= reach)[None]
            seen = band if seen is None else seen & band
        return peer(x, x, attention_mask=seen, use_causal_mask=causal)

    return Work(
        (lambda x, mask: ours(x, mask=mask, use_causal_mask=causal), ours), (by_keras, peer)
    )


def _alike(pair: peers.Pair) -> Work:
    return Work(*((lambda x, mask, layer=layer: layer(x, mask=mask), layer) for layer in pair))


def _bahdanau(_: int, width: int) -> Work:
    ours, peer = peers.bahdanau(width)
    return Work(
        (lambda x, mask: ours(x, x, query_mask=mask, value_mask=mask), ours),
        (lambda x, mask: peer(x, x, mask=mask), peer),
    )


# Each makes its work from a length and a width. Then come the batch, length and width on a GPU.
WORKS: dict[str, tuple[Callable[[int, int], Work], tuple[int, int, int]]] = {
    "self-attention": (_self_attention, (32, 512, 512)),
    "causal": (partial(_self_attention, kind="causal"), (2, 4096, 512)),
    "causal, grouped heads": (partial(_self_attention, kind="grouped"), (2, 4096, 512)),
    "causal, window of T/16": (partial(_self_attention, kind="window"), (2, 4096, 512)),
    "block": (lambda _, width: _alike(peers.block(width, 4 * width)), (64, 256, 512)),
    "Bahdanau": (_bahdanau, (32, 128, 256)),
    "BiLSTM": (lambda _, width: _alike(peers.encoder("lstm", width, width // 2)), (64, 200, 256)),
}


def compare(name: str, shape: tuple[int, ...], padded: bool, seconds: float) -> list[Timing]:
    """Keras's best time and ours, forward and backward, once their outputs are seen to agree."""
    batch, length, width = shape
    work, random = WORKS[name][0](length, width), np.random.default_rng(0)
    lengths = np.linspace(length, 0, batch, endpoint=False) if padded else np.full(batch, length)
    real = np.arange(length) < lengths[:, None]
    x = ops.convert_to_tensor(random.standard_normal(shape), work.ours[1].compute_dtype)
    mask = ops.convert_to_tensor(real) if padded else None
    ways = {
        f"{side} {way}": step
        for side, (call, layer) in (("keras", work.keras), ("ours", work.ours))
        for way, step in _steps(call, layer, x, mask)
    }

    def check(found: dict[str, Any]) -> None:
        outputs = {way: ops.convert_to_numpy(ops.cast(y, "float32")) for way, y in found.items()}
        all_close({way: [y[real]] for way, y in outputs.items()}, tolerance=0.03)

    times = race(ways, check, seconds=seconds, fewest_rounds=3)
    sides = ([t for way, t in times.items() if way.startswith(side)] for side in ("keras", "ours"))
    return [min(side, key=lambda timing: timing.median) for side in sides]


def _steps(call: Callable, layer: keras.Layer, x: Any, mask: Any) -> Iterator[tuple[str, Callable]]:
    """Each way to run a training step. It returns the output once the device has finished."""
    variables = layer.trainable_weights
    if keras.backend.backend() == "tensorflow":
        for way, xla in (("graph", False), ("XLA", True)):
            yield way, _by_tensorflow(call, variables, x, mask, xla)
    else:
        by_backend = _by_jax if keras.backend.backend() == "jax" else _by_torch
        yield "step", by_backend(call, variables, x, mask)


def _by_tensorflow(call: Callable, variables: list, x: Any, mask: Any, xla: bool) -> Callable:
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")  # It takes each new graph for needless retracing.

    @tf.function(jit_compile=xla, autograph=False)
    def graph(x: Any, mask: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = call(x, mask)
        return y, tape.gradient(y, [x, *variables], x)

    def step() -> Any:
        y, _ = graph(x, mask)
        tf.test.experimental.sync_devices()
        return y

    return step


def _by_jax(call: Callable, variables: list, x: Any, mask: Any) -> Callable:
    import jax

    @jax.jit
    def compiled(x: Any, values: list, mask: Any) -> Any:
        def stateless(x: Any, values: list) -> Any:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return call(x, mask)

        y, backward = jax.vjp(stateless, x, values)
        return y, backward(x.astype(y.dtype))

    values = [variable.value for variable in variables]
    return lambda: jax.block_until_ready(compiled(x, values, mask))[0]


def _by_torch(call: Callable, variables: list, x: Any, mask: Any) -> Callable:
    import torch

    sources = [x.detach().requires_grad_(), *(variable.value for variable in variables)]

    def step() -> Any:
        y = call(sources[0], mask)
        torch.autograd.grad(y, sources, x.to(y.dtype))
        if y.is_cuda:
            torch.cuda.synchronize()
        return y

    return step
