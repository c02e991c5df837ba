import math
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.weighted import WeightedLayer, learned_vectors
from keras_attn.ops.masks import clear_masked
from keras_attn.ops.tensors import Shape, Tensor, shape_of


class LearnedTokens(WeightedLayer):
    """Puts learnt `tokens` before the steps of each row (Dosovitskiy et al. 2021, equation 1).

    `(batch, steps, width)` to `(batch, count + steps, width)`. A grid of two or three axes is read
    row by row. The mask grows to match, and the new tokens are always real.

    Args:
        count: The number of tokens: a ViT's class token, say, and its registers.
        kernel_*: As in `Dense`, for the tokens. By default they start normal, with `stddev=0.02`.
        use_bias, bias_*, lora_*: Every layer takes these, but this one has no weight for them.
        find_mask: Look for a mask that an earlier step dropped. False if there is no padding.

    Call arguments:
        mask: The padding mask, shaped like the input less its width.

    Example:
        >>> keras_attn.LearnedTokens()(keras.Input((4, 6, 32))).shape
        (None, 25, 32)
    """

    keeps_mask = False  # It passes on a longer one.

    def __init__(
        self,
        count: int = 1,
        *,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        find_mask: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**locals())

    def build(self, inputs_shape: Shape) -> None:
        self.width = checks.layout("inputs", inputs_shape)
        self._tokens = learned_vectors(self, "tokens", (self.count, self.width))

    def call(
        self, inputs: Tensor, *, mask: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        x, mask, *_ = self._as_steps(inputs, self.width, mask, None)
        tokens = ops.cast(self._tokens.kernel, self.compute_dtype)
        tokens = ops.broadcast_to(tokens, (shape_of(x)[0], *self._tokens.shape))
        output = ops.concatenate([tokens, clear_masked(x, mask)], axis=1)
        return with_mask(output, self.compute_mask(x, mask))

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> Tensor | None:
        if previous_mask is None:
            return None
        real = ops.cast(previous_mask, "int32")
        if len(real.shape) > 2:  # `ops.reshape` cannot flatten a symbolic mask of unknown sizes.
            real = keras.layers.Reshape((-1,))(real)
        return ops.pad(real, [(0, 0), (self.count, 0)], constant_values=1) != 0

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        batch, *places, width = inputs_shape
        return (batch, None if None in places else self.count + math.prod(places), width)
