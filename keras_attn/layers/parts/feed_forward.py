"""The feed-forward network of a Transformer block."""

from collections.abc import Callable
from typing import Any

import keras

from keras_attn.layers.core.projection import Projection
from keras_attn.layers.core.weighted import WeightedLayer
from keras_attn.ops.tensors import Shape, Tensor


def gelu_tanh(x: Tensor) -> Tensor:
    """GPT-2's approximation of GELU, for which Keras has no name."""
    return keras.activations.gelu(x, approximate=True)


# oneDNN applies these inside a matrix product.
_FUSED = (keras.activations.relu, keras.activations.gelu, gelu_tanh)


def checked_activation(activation: Any) -> Callable:
    """Any of Keras's that keeps the width, or "gelu_tanh"."""
    found = keras.activations.get(gelu_tanh if activation == "gelu_tanh" else activation)
    if found is keras.activations.glu:
        raise ValueError(
            '`activation="glu"` would halve the width. For a gated network pass `gated=True`, with '
            'activation="sigmoid" for GLU, "silu" for SwiGLU or "gelu" for GEGLU.'
        )
    return found


class FeedForward(WeightedLayer):
    """`W₂ activation(W₁ x + b₁) + b₂`. If `gated`, the activation is multiplied by `W₃ x + b₃`."""

    config_keys = ("ff_dim", "gated")

    def __init__(self, activation: Callable, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activation

    def build(self, inputs_shape: Shape) -> None:
        self._hidden = Projection(self, "hidden_kernel", (inputs_shape[-1], self.ff_dim))
        self._output = Projection(self, "output_kernel", (self.ff_dim, inputs_shape[-1]))
        if self.gated:
            self._linear = Projection(self, "linear_kernel", (inputs_shape[-1], self.ff_dim))

    def call(self, inputs: Tensor) -> Tensor:
        if self.activation in _FUSED:
            hidden = self._hidden(inputs, self.activation)
        else:  # A user's own may count on the axes.
            hidden = self.activation(self._hidden(inputs))
        return self._output(hidden * self._linear(inputs) if self.gated else hidden)
