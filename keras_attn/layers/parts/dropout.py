import keras

from keras_attn.ops.noise import drop
from keras_attn.ops.tensors import Tensor


class QuickDropout(keras.layers.Dropout):
    """Quicker than Keras's, since it draws half as many random bits."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or not self.rate:
            return inputs
        return drop(inputs, self.rate, self.seed_generator.next())
