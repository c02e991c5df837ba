"""Layer normalisation that is quicker than Keras's."""

import keras
from keras import ops

from keras_attn.ops import backend
from keras_attn.ops.normalization import normalize
from keras_attn.ops.tensors import Tensor


class QuickNormalization(keras.layers.LayerNormalization):
    """Has a shorter gradient, for training where no compiler fuses the derived one."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or not backend.can_compile():
            return super().call(inputs)
        inputs = ops.cast(inputs, self.compute_dtype)
        return normalize(inputs, self.gamma, self.beta, self.epsilon)
