"""The architectures of a `TextClassifier`: each is a way from embeddings to one vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_attn.layers.bidirectional_encoder import BidirectionalEncoder
from keras_attn.layers.multi_dimensional import MultiDimensionalAttention
from keras_attn.layers.pooling import AttentionPooling
from keras_attn.layers.structured import StructuredSelfAttention
from keras_attn.layers.transformer_stack import TransformerStack


class Encoder(NamedTuple):
    """One architecture.

    Attributes:
        layers: From `(model, its _sublayer)` to a sequence encoder, any layers whose outputs are
            added to its states, and a pooling. Their names are paths in saved files.
        head_name: What one of `heads` is called, or None if it has none.
        recurrent: Whether it is trained as an RNN is.
    """

    layers: Callable[[Any, Callable], list[keras.Layer]]
    head_name: str | None
    recurrent: bool = True


def _lstm(model: Any, make: Callable) -> list[keras.Layer]:
    return [
        make(BidirectionalEncoder, "encoder", model.units),
        make(AttentionPooling, "pooling", model.units),
    ]


def _structured(model: Any, make: Callable) -> list[keras.Layer]:
    return [
        make(BidirectionalEncoder, "encoder", model.units),
        make(StructuredSelfAttention, "pooling", model.units, model.heads, penalty=0.01),
    ]


def _multidim(model: Any, make: Callable) -> list[keras.Layer]:
    return [
        make(BidirectionalEncoder, "encoder", model.units),
        make(MultiDimensionalAttention, "mixing", model.heads),
        make(AttentionPooling, "pooling", model.units, groups=model.heads),
    ]


def _transformer(model: Any, make: Callable) -> list[keras.Layer]:
    return [
        make(TransformerStack, "encoder", 2, model.heads, 2 * model.units, 0.1, model.max_length),
        make(AttentionPooling, "pooling", model.units),
    ]


ENCODERS = {
    "lstm": Encoder(_lstm, None),
    "structured": Encoder(_structured, "hop"),
    "multidim": Encoder(_multidim, "group"),
    "transformer": Encoder(_transformer, "head", recurrent=False),
}
