"""A gate on each channel of a convolutional network."""

from typing import Any

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import for_bases, register
from keras_attn.layers.core.gate import PLACES, Excitation, channel_gates, scale_channels
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.weighted import WeightedLayer
from keras_attn.ops.masks import clear_masked
from keras_attn.ops.places import count_places, mean_of_places
from keras_attn.ops.tensors import Shape, Tensor


@register
class SqueezeExcitation(WeightedLayer):
    """Multiplies the channels by `sigmoid(W₂ relu(W₁ z))` (Hu et al. 2018, equations 2 to 4).

    z is each channel's mean over the real places. The layer keeps the shape
    `(batch, *places, channels)`, with one to three axes of places, and the mask. The weights are
    `(batch, channels)`.

    Args:
        ratio: The hidden layer has `channels // ratio` units, and at least one.
        use_bias, kernel_initializer, bias_initializer, kernel_regularizer, bias_regularizer,
            kernel_constraint, bias_constraint, lora_rank, lora_alpha: As in `keras.layers.Dense`.
        find_mask: Look for a mask that an earlier step dropped. False if there is no padding.

    Call arguments:
        mask, inputs_mask: The `(batch, *places)` padding mask, under either name.
        return_attention_scores: Return `(output, weights)`.

    Example:
        >>> layer = keras_attn.SqueezeExcitation()
        >>> output, weights = layer(keras.Input((5, 7, 64)), return_attention_scores=True)
        >>> output.shape, weights.shape
        ((None, 5, 7, 64), (None, 64))
    """

    weight_axes = (Axes("channels"),)

    def __init__(
        self,
        ratio: int = 16,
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
        super().__init__(**for_bases(locals()))
        self.ratio = checks.size("ratio", ratio)

    def build(self, inputs_shape: Shape) -> None:
        self.width = checks.layout("inputs", inputs_shape, *PLACES)
        self._excite = Excitation(self, self.width, self.ratio)

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        x = self._as_input("inputs", inputs, self.width, *PLACES)
        mask = self._inputs_mask(x, mask, inputs_mask)
        x, counts = clear_masked(x, mask), count_places(x, mask)
        weights = channel_gates(self._excite(mean_of_places(x, counts)), counts)
        output = with_mask(scale_channels(x, weights), mask)
        return (output, weights) if return_attention_scores else output

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return tuple(inputs_shape)
