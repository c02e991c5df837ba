"""Our layers, each with a peer made of Keras's own that holds the same weights. Any backend."""

from typing import Any

import keras
import numpy as np

from keras_attn import BahdanauAttention, BidirectionalEncoder, TransformerBlock

HEADS = 4
Pair = tuple[keras.Layer, keras.Layer]


def key_mask(mask: Any) -> Any:
    """The `attention_mask` that serves Keras best. On JAX, only a whole one lets it use cuDNN."""
    if mask is None:
        return None
    if keras.backend.backend() == "jax":
        return keras.ops.broadcast_to(mask[:, None], (*mask.shape, mask.shape[1]))
    return mask[:, None]


class KerasBlock(keras.Layer):
    """The block of Keras's own examples."""

    def __init__(self, width: int, ff_dim: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.supports_masking = True
        self.attention = keras.layers.MultiHeadAttention(HEADS, width // HEADS)
        self.first_norm = keras.layers.LayerNormalization(epsilon=1e-5)
        self.hidden, self.out = keras.layers.Dense(ff_dim, "relu"), keras.layers.Dense(width)
        self.second_norm = keras.layers.LayerNormalization(epsilon=1e-5)
        self.drop = keras.layers.Dropout(dropout)

    def call(self, x: Any, mask: Any = None, training: bool = False) -> Any:
        y = self.attention(x, x, attention_mask=key_mask(mask))
        x = self.first_norm(x + self.drop(y, training=training))
        return self.second_norm(x + self.drop(self.out(self.hidden(x)), training=training))


class KerasBahdanau(keras.Layer):
    """Two projections and `AdditiveAttention`. Queries and values share one mask."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.supports_masking = True
        self.of_query = keras.layers.Dense(units, use_bias=False)
        self.of_key = keras.layers.Dense(units)
        self.attention = keras.layers.AdditiveAttention()

    def call(self, query: Any, value: Any, mask: Any = None) -> Any:
        masks = None if mask is None else [mask, mask]
        return self.attention([self.of_query(query), value, self.of_key(value)], mask=masks)


def block(width: int, ff_dim: int) -> Pair:
    ours: keras.Layer = TransformerBlock(HEADS, ff_dim, dropout=0.0)
    ours.build((None, None, width))
    return ours, like(ours, width)


def like(ours: Any, width: int) -> KerasBlock:
    """Keras's block with the weights of ours."""
    (peer := KerasBlock(width, ours.ff_dim))(np.zeros((1, 2, width), "float32"))
    kernel, bias, *rest = ours.get_weights()
    thirds = zip(np.split(kernel, 3, axis=1), np.split(bias, 3), strict=True)
    _assign(peer, [*sum(thirds, ()), *rest])
    return peer


def bahdanau(units: int) -> Pair:
    ours, x = BahdanauAttention(units), np.zeros((1, 2, units), "float32")
    ours.build(x.shape, x.shape)
    (peer := KerasBahdanau(units))(x, x)
    _assign(peer, ours.get_weights())
    return ours, peer


def encoder(cell: str, width: int, units: int) -> Pair:
    ours: keras.Layer = BidirectionalEncoder(units, cell=cell)
    rnn = getattr(keras.layers, cell.upper())(units, return_sequences=True)
    peer = keras.layers.Bidirectional(rnn)
    ours.build((None, None, width)), peer.build((None, None, width))
    _assign(peer, ours.get_weights())
    return ours, peer


def _assign(layer: keras.Layer, values: list[np.ndarray]) -> None:
    for weight, value in zip(layer.weights, values, strict=True):
        weight.assign(value.reshape(weight.shape))
