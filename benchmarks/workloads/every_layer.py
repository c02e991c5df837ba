"""Every public layer at a size that suits a GPU, beside Keras's where it has the same."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras

import keras_attn as ka
from workloads import layers, peers
from workloads.steps import Way, Work

SEQUENCE, IMAGES = (32, 256, 256), (32, 56, 56, 64)


def _way(layer: keras.Layer, shapes: list[tuple[int, ...]], *masks: str) -> Way:
    """`masks` names the arguments that take the mask."""
    layer(*(keras.Input(batch_shape=shape) for shape in shapes))

    def call(*inputs: Any) -> Any:
        return layer(*inputs[:-1], **dict.fromkeys(masks, inputs[-1]), training=True)

    return Way(call, layer.trainable_weights)


def _alone(layer: keras.Layer, shape: tuple[int, ...] = SEQUENCE) -> Work:
    return Work([shape], _way(layer, [shape], "mask"))


def _gate() -> Work:
    shapes: list[tuple[int, ...]] = [IMAGES, (32, 28, 28, 128)]
    return Work(shapes, _way(ka.AttentionGate(32), shapes))


def _reading(layer: keras.Layer, query: tuple[int, ...] = SEQUENCE, mask: str = "value") -> Work:
    return Work([query, SEQUENCE], _way(layer, [query, SEQUENCE], f"{mask}_mask"))


def _luong() -> Work:
    peer = keras.layers.Attention()
    way = Way(lambda query, value, mask: peer([query, value], mask=[None, mask]), [])
    return _reading(ka.LuongAttention("dot"))._replace(keras=lambda: way)


def _cross() -> Work:
    peer = keras.layers.MultiHeadAttention(4, 64)
    peer.build(SEQUENCE, SEQUENCE)
    way = Way(lambda q, v, mask: peer(q, v, attention_mask=peers.key_mask(mask)), peer.weights)
    return _reading(ka.MultiHeadCrossAttention(4))._replace(keras=lambda: way)


def _stack() -> Work:
    first, second = (_way(peers.KerasBlock(256, 1024), [SEQUENCE], "mask") for _ in range(2))
    way = Way(
        lambda x, mask: second.call(first.call(x, mask), mask), first.weights + second.weights
    )
    work = _alone(ka.TransformerStack(2, peers.HEADS, 1024, dropout=0.0))
    return work._replace(keras=lambda: way)


def _self(batch: int, length: int, **options: Any) -> Callable[[], Work]:
    return partial(layers.multi_head, batch, length, 512, 8, **options)


# Each name starts with its layer's. Self-attention is 512 wide, with 8 heads.
ROWS: dict[str, Callable[[], Work]] = {
    "MultiHeadSelfAttention B64 T128": _self(64, 128),
    "MultiHeadSelfAttention B32 T512": _self(32, 512),
    "MultiHeadSelfAttention B8 T1024": _self(8, 1024),
    "MultiHeadSelfAttention B4 T2048": _self(4, 2048),
    "MultiHeadSelfAttention B2 T8192": _self(2, 8192),
    "MultiHeadSelfAttention B2 T8192, causal": _self(2, 8192, causal=True),
    "MultiHeadSelfAttention B2 T8192, window of 128": _self(2, 8192, window=128),
    "RelativePositionBias": lambda: _alone(
        ka.MultiHeadSelfAttention(4, position_bias=ka.RelativePositionBias(buckets=32))
    ),
    "MultiHeadCrossAttention": _cross,
    "TransformerBlock": partial(layers.block, *SEQUENCE, 1024),
    "TransformerBlock, with dropout": lambda: _alone(
        ka.TransformerBlock(4, 1024, attention_dropout=0.1)
    ),
    "TransformerBlock, Swin's windows": lambda: _alone(
        ka.TransformerBlock(2, 256, pattern=ka.patterns.Tiles(7, shift=3)), IMAGES
    ),
    "TransformerStack": _stack,
    "PositionalEncoding": lambda: _alone(ka.PositionalEncoding()),
    "BahdanauAttention": partial(layers.bahdanau, *SEQUENCE),
    "LuongAttention": _luong,
    "LocalAttention": lambda: _reading(ka.LocalAttention(8, mode="predictive")),
    "HardAttention": lambda: _reading(ka.HardAttention()),
    "MultiDimensionalAttention": lambda: _reading(ka.MultiDimensionalAttention(4)),
    "RecurrentMemoryAttention": lambda: _reading(ka.RecurrentMemoryAttention(256), (32, 256)),
    "AttentionDecoder": lambda: _reading(
        ka.AttentionDecoder(keras.layers.GRUCell(256), ka.LuongAttention()), (32, 32, 256), "memory"
    ),
    "AttentionPooling": lambda: _alone(ka.AttentionPooling()),
    "StructuredSelfAttention": lambda: _alone(ka.StructuredSelfAttention(64, 4)),
    "HierarchicalAttention": lambda: _alone(ka.HierarchicalAttention(64), (32, 16, 32, 256)),
    "BidirectionalEncoder": partial(layers.encoder, "lstm", *SEQUENCE, 128),
    "SqueezeExcitation": lambda: _alone(ka.SqueezeExcitation(), IMAGES),
    "CBAM": lambda: _alone(ka.CBAM(), IMAGES),
    "AttentionGate": _gate,
    "LearnedTokens": lambda: _alone(ka.LearnedTokens()),
}
