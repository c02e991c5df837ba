"""The optimizer that fine-tunes a pretrained encoder."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.ops import backend
from keras_attn.ops.tensors import Tensor


@register
class FineTuningAdam(keras.optimizers.Adam):
    """Adam in which layers that start from nothing learn faster than pretrained ones.

    Args:
        learning_rate: That of the pretrained weights.
        new_layers: The names of the other layers.
        factor: Their rate over `learning_rate`.
    """

    def __init__(
        self,
        learning_rate: Any = 1e-4,
        *,
        new_layers: Sequence[str] = (),
        factor: float = 30.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.new_layers = tuple(new_layers)
        self.factor = checks.positive("factor", factor)

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            new = set(self.new_layers)
            self._are_new = tuple(not new.isdisjoint(x.path.split("/")) for x in variables)
            super().build(variables)

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        rate = learning_rate * (self.factor if self._are_new[index] else 1)
        if self.amsgrad or not backend.on("tensorflow"):
            return super().update_step(gradient, variable, rate)
        import tensorflow as tf

        # One pass over the weights where Keras makes a dozen, which is much of a step on a CPU.
        step = ops.cast(self.iterations + 1, variable.dtype)
        beta_1, beta_2, rate, epsilon = (
            ops.convert_to_tensor(x, variable.dtype)
            for x in (self.beta_1, self.beta_2, rate, self.epsilon)
        )
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=beta_1**step,
            beta2_power=beta_2**step,
            lr=rate,
            beta1=beta_1,
            beta2=beta_2,
            epsilon=epsilon,
            grad=ops.cast(tf.convert_to_tensor(gradient), variable.dtype),
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "new_layers": list(self.new_layers), "factor": self.factor}
