"""The feed-forward network of a Transformer block."""

from collections.abc import Callable
from typing import Any

import keras

from keras_attn.layers.core.base import MaskedLayer
from keras_attn.layers.core.projection import Projection
from keras_attn.ops.tensors import Shape, Tensor


def gelu_tanh(x: Tensor) -> Tensor:
    """GPT-2's approximation of GELU, for which Keras has no name."""
    return keras.activations.gelu(x, approximate=True)


class FeedForward(MaskedLayer):
    """`W₂ activation(W₁ x + b₁) + b₂`."""

    def __init__(self, units: int, activation: Callable, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.activation = activation

    def build(self, inputs_shape: Shape) -> None:
        self._hidden = Projection(self, "hidden_kernel", (inputs_shape[-1], self.units))
        self._output = Projection(self, "output_kernel", (self.units, inputs_shape[-1]))

    def call(self, inputs: Tensor) -> Tensor:
        return self._output(self.activation(self._hidden(inputs)))
