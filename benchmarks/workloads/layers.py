"""Our layers, each beside Keras's and PyTorch's with the same weights. Any backend."""

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn import LocalAttention, MultiHeadSelfAttention, RelativePositionBias
from workloads import peers, torch_peers
from workloads.steps import Way, Work

WINDOW = 64


def multi_head(
    batch: int,
    length: int,
    width: int,
    heads: int,
    *,
    causal: bool = False,
    window: int | None = None,
    grouped: bool = False,
) -> Work:
    shape = (batch, length, width)
    peer: Any = keras.layers.MultiHeadAttention(heads, width // heads)
    if grouped:
        peer = keras.layers.GroupQueryAttention(width // heads, heads, heads // 2)
    peer.build(shape, shape)
    ours = MultiHeadSelfAttention.from_keras(peer, window=window)

    def by_keras(x: Any, mask: Any) -> Any:
        seen = peers.key_mask(mask)
        if window:
            steps = ops.arange(length)
            band = ((steps[:, None] - window <= steps) & (steps <= steps[:, None] + window))[None]
            seen = band if seen is None else seen & band
        return peer(x, x, attention_mask=seen, use_causal_mask=causal)

    def with_torch() -> Way:
        band = _band(length, window) if window else None
        return torch_peers.multi_head(ours.get_weights(), heads, band, causal)

    return Work(
        [shape],
        Way(lambda x, mask: ours(x, mask=mask, use_causal_mask=causal), ours.weights),
        lambda: Way(by_keras, peer.weights),
        with_torch,
    )


def causal_with(option: str, length: int, width: int, heads: int) -> Work:
    """One causal row, with one of the options that act on every pair. Keras has no peer."""
    biases: dict[str, Any] = {"ALiBi": "alibi", "a learnt table": RelativePositionBias(buckets=32)}
    ours = MultiHeadSelfAttention(heads, position_bias=biases.get(option))
    ours.build(shape := (1, length, width))
    segments = np.arange(length)[None] // 1000 if option == "segments" else None
    call = partial(ours, use_causal_mask=True, segment_ids=segments)
    return Work([shape], Way(lambda x, mask: call(x, mask=mask), ours.weights))


def local(batch: int, length: int, width: int) -> Work:
    """For batches with no padding."""
    shape = (batch, length, width)
    ours = LocalAttention(WINDOW)
    ours.build(shape, shape)

    def with_keras() -> Way:
        project = keras.layers.Dense(width, use_bias=False)
        project.build(shape)
        project.set_weights([ours.get_weights()[0][0]])
        band = ops.convert_to_tensor(_band(length, WINDOW)[None])

        class BandedAttention(keras.layers.Attention):
            """`Attention` takes no mask over pairs, but its scoring step does."""

            def _calculate_score_mask(self, *_: Any) -> Any:
                return band

        attention = BandedAttention()
        return Way(lambda query, value, _: attention([project(query), value]), project.weights)

    return Work([shape, shape], reading(ours), with_keras)


def bahdanau(batch: int, length: int, units: int) -> Work:
    shape = (batch, length, units)
    ours, peer = peers.bahdanau(units)
    by_keras = Way(lambda query, value, mask: peer(query, value, mask=mask), peer.weights)
    return Work([shape, shape], reading(ours), lambda: by_keras)


def block(batch: int, length: int, width: int, ff_dim: int) -> Work:
    ours, peer = peers.block(width, ff_dim)
    with_torch = partial(torch_peers.block, ours.get_weights(), peers.HEADS, width, ff_dim)
    return Work([(batch, length, width)], training(ours), partial(training, peer), with_torch)


def encoder(cell: str, batch: int, length: int, width: int, units: int) -> Work:
    ours, peer = peers.encoder(cell, width, units)
    with_torch = partial(torch_peers.encoder, ours.get_weights(), cell, width, units)
    return Work([(batch, length, width)], training(ours), partial(training, peer), with_torch)


def training(layer: keras.Layer) -> Way:
    """The way of a built layer that takes one sequence."""
    return Way(lambda x, mask: layer(x, mask=mask, training=True), layer.trainable_weights)


def reading(layer: keras.Layer) -> Way:
    """The way of a built layer that takes a query and a value."""

    def call(query: Any, value: Any, mask: Any) -> Any:
        return layer(query, value, query_mask=mask, value_mask=mask, training=True)

    return Way(call, layer.trainable_weights)


def _band(length: int, window: int) -> np.ndarray:
    steps = np.arange(length)
    return np.abs(steps[:, None] - steps) <= window
