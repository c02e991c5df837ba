from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.running import Core
from keras_attn.layers.core.steps import Steps
from keras_attn.layers.core.weighted import OneInputAttention
from keras_attn.layers.pooling import LearnedQueries
from keras_attn.ops.masks import mask_or_ones, mean_of_rows
from keras_attn.ops.tensors import Shape, Tensor, dtype_of, shape_of, widen


class StructuredSelfAttention(OneInputAttention):
    """Several weighted means `A H`, where `A = softmax(W₂ tanh(W₁ Hᵀ))` (Lin et al. 2017).

    `(batch, steps, width)` to `(batch, hops, width)`. The weights A are `(batch, hops, steps)`.

    Args:
        units: The width of the hidden layer. None means the input's width.
        hops: The number of weighted means, which the penalty keeps apart.
        penalty: The model's loss gains `penalty * ‖A Aᵀ - I‖²`, averaged over non-empty rows.
        alignment, dropout, seed, jit_compile, find_mask: As in `LuongAttention`.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

    Call arguments:
        mask, inputs_mask, return_attention_scores: As in `AttentionPooling`.

    Example:
        >>> keras_attn.StructuredSelfAttention(units=16, hops=3)(keras.Input((7, 12))).shape
        (None, 3, 12)
    """

    weight_axes = (Axes("pooling", rows="hop"),)
    keeps_mask = False

    def __init__(
        self,
        units: int | None,
        hops: int,
        *,
        penalty: float = 1.0,
        alignment: str = "softmax",
        dropout: float = 0.0,
        seed: int | None = None,
        jit_compile: bool | str = "auto",
        find_mask: bool = True,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**locals())
        self._core = Core(self)

    def build(self, inputs_shape: Shape) -> None:
        self.width = checks.layout("inputs", inputs_shape)
        self._pool = LearnedQueries(self, self.hops, bias=None)

    def _attend(self, x: Tensor, mask: Any, with_weights: bool, training: Any) -> tuple:
        x, mask, *_ = Steps.of(x, mask)
        batch, steps, _ = shape_of(x)
        attended = self._pool(x, mask, 1, training, (batch, self.hops, steps))
        output, weights = ops.squeeze(attended.context, 2), attended.weights
        if self.penalty:
            overlaps = ops.matmul(widen(weights), ops.transpose(widen(weights), (0, 2, 1)))
            gaps = ops.square(overlaps - ops.eye(self.hops, dtype=dtype_of(overlaps)))
            non_empty = ops.any(mask_or_ones(mask, x), axis=1)
            self.add_loss(self.penalty * mean_of_rows(ops.sum(gaps, axis=(1, 2)), non_empty))
        return output, weights

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (inputs_shape[0], self.hops, inputs_shape[-1])
