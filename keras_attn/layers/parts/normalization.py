"""The norms of a Transformer block."""

from typing import Any

import keras
from keras import ops

from keras_attn.ops import target
from keras_attn.ops.masks import zero_masked
from keras_attn.ops.normalization import normalize
from keras_attn.ops.tensors import Shape, Tensor, dtype_of


class QuickNormalization(keras.layers.LayerNormalization):
    """Takes fewer passes than Keras's, forward and backward, where no compiler fuses them."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        # Converters know Keras's form.
        if not target.current().can_compile or target.current().portable:
            return super().call(inputs)
        inputs = ops.cast(inputs, self.compute_dtype)
        beta = self.beta if self.center else ops.zeros_like(self.gamma)
        return normalize(inputs, self.gamma, beta, self.epsilon, own_gradient=bool(training))


class RMSNormalization(keras.Layer):
    """Keras's layer of this name would drop the mask, and call the weight `scale`."""

    def __init__(self, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        self.supports_masking = True

    def build(self, inputs_shape: Shape) -> None:
        self.gamma = self.add_weight(inputs_shape[-1:], "ones", autocast=False, name="gamma")

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        return ops.rms_normalization(inputs, self.gamma, epsilon=self.epsilon)


def ready_for_norms(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x`, whose padding is zero, with ±1 there in an export that may be turned into int8.

    A norm divides by a step's spread, and one over no spread would take up all 256 levels.
    """
    if mask is None or not target.current().portable:
        return x
    signs = ops.cast(ops.arange(x.shape[-1], dtype="int32") % 2 * 2 - 1, dtype_of(x))
    return x + zero_masked(signs, ops.logical_not(mask))


NORMS = {"layer": QuickNormalization, "rms": RMSNormalization}
