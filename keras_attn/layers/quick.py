"""Quicker dropout and layer normalisation: Keras's take a fifth of a small Transformer's step."""

import keras
from keras import ops

from keras_attn.ops import backend
from keras_attn.ops.noise import drop
from keras_attn.ops.normalization import normalize
from keras_attn.ops.tensors import Tensor


class QuickDropout(keras.layers.Dropout):
    """Draws half as many random bits."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or not self.rate:
            return inputs
        return drop(inputs, self.rate, self.seed_generator.next())


class QuickNormalization(keras.layers.LayerNormalization):
    """Has a shorter gradient, for training where no compiler fuses the derived one."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or not backend.can_compile():
            return super().call(inputs)
        inputs = ops.cast(inputs, self.compute_dtype)
        return normalize(inputs, self.gamma, self.beta, self.epsilon)
