"""What comes between a Transformer's embedding and its blocks."""

import math
from typing import Any

import keras

from keras_attn.layers.parts.dropout import QuickDropout
from keras_attn.layers.positional_encoding import PositionalEncoding
from keras_attn.ops.tensors import Shape, Tensor


class AddPositions(keras.Layer):
    """`dropout(√width · embeddings + sinusoids)` (Vaswani et al. 2017, sections 3.4 and 5.4)."""

    def __init__(self, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        self.encoding = PositionalEncoding(dtype=self.dtype_policy, name="encoding")
        self.noise = QuickDropout(dropout, dtype=self.dtype_policy, name="noise")

    def build(self, inputs_shape: Shape) -> None:
        self.encoding.build(inputs_shape)

    def call(
        self, inputs: Tensor, mask: Any = None, start: Any = 0, training: bool | None = None
    ) -> Tensor:
        scaled = inputs * math.sqrt(inputs.shape[-1])
        return self.noise(self.encoding(scaled, mask=mask, start=start), training=training)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape
