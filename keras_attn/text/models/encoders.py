"""The architectures of a `TextClassifier`: each is a way from embeddings to one vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_attn.layers.bidirectional_encoder import BidirectionalEncoder
from keras_attn.layers.multi_dimensional import MultiDimensionalAttention
from keras_attn.layers.pooling import AttentionPooling
from keras_attn.layers.structured import StructuredSelfAttention
from keras_attn.layers.transformer_stack import TransformerStack
from keras_attn.text.models.positions import AddPositions


class Encoder(NamedTuple):
    """One architecture.

    Attributes:
        layers: From `(model, its _sublayer)` to layers that run in turn, of which the last pools.
            Their names are paths in saved files.
        head_name: What one of `heads` is called, or None if it has none.
        recurrent: Whether it is trained as an RNN is.
        residual: The names of the layers whose output is added to their input.
    """

    layers: Callable[[Any, Callable], list[keras.Layer]]
    head_name: str | None
    recurrent: bool = True
    residual: tuple[str, ...] = ()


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
        make(AddPositions, "positions", dropout=0.1),
        make(TransformerStack, "encoder", 2, model.heads, 2 * model.units, norm_first=True),
        make(AttentionPooling, "pooling", model.units),
    ]


ENCODERS = {
    "lstm": Encoder(_lstm, None),
    "structured": Encoder(_structured, "hop"),
    "multidim": Encoder(_multidim, "group", residual=("mixing",)),
    "transformer": Encoder(_transformer, "head", recurrent=False),
}
