from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.lost_masks.finder import is_loading
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.weighted import OneInputAttention, Projection
from keras_attn.ops.masks import clear_masked, zero_masked
from keras_attn.ops.places import count_places, mean_of_places
from keras_attn.ops.tensors import Shape, Tensor


class ChannelGate:
    """Scales channels by the sigmoid of a sum of `W₂ relu(W₁ z + b₁) + b₂` over pooled z."""

    def __init__(self, owner: Any) -> None:
        width, units = owner.width, max(owner.width // owner.ratio, 1)
        self._hidden = Projection(owner, "hidden_kernel", (width, units), initializer=_one_alive)
        self._output = Projection(owner, "output_kernel", (units, width))

    def __call__(self, x: Tensor, counts: Tensor, *pooled: Tensor) -> tuple[Tensor, Tensor]:
        """The scaled `x`, and the gates, which are zero for a row with no real place."""
        first, *others = (self._output(self._hidden(z, ops.relu)) for z in pooled)
        gates = zero_masked(ops.sigmoid(sum(others, first)), counts[:, 0] > 0)
        return x * ops.expand_dims(gates, tuple(range(1, len(x.shape) - 1))), gates


def count_channels(name: str, shape: Shape) -> int:
    """Channels that come first would be taken for places. A saved model stays as it was."""
    if keras.config.image_data_format() == "channels_first" and not is_loading():
        raise ValueError(
            'The gates take channels last, but `image_data_format` is "channels_first". Call '
            '`keras.config.set_image_data_format("channels_last")` before building the model.'
        )
    return checks.layout(name, shape)


def _one_alive(shape: Shape, dtype: str) -> Tensor:
    """Glorot's, but the first unit is the mean of the channels.

    Pooled over a ReLU's outputs, all images look much alike. So a random unit is on for all of
    them or for none, and with only one or two the gate would often start dead.
    """
    random = keras.initializers.GlorotUniform()(shape, dtype)
    return ops.concatenate([ops.full((shape[0], 1), 1 / shape[0], dtype), random[:, 1:]], axis=1)


class SqueezeExcitation(OneInputAttention):
    """Multiplies the channels by `sigmoid(W₂ relu(W₁ z))` (Hu et al. 2018, equations 2 to 4).

    z is each channel's mean over the real places. The layer keeps the mask and the shape
    `(batch, *places, channels)`, with one to three axes of places. Weights are `(batch, channels)`.

    Args:
        ratio: The hidden layer has `channels // ratio` units, and at least one.
        use_bias, kernel_*, bias_*, lora_*: As in `keras.layers.Dense`.
        find_mask: Look for a mask that an earlier step dropped. False if there is no padding.

    Call arguments:
        mask, inputs_mask, return_attention_scores: As in `AttentionPooling`.

    Example:
        >>> keras_attn.SqueezeExcitation()(keras.Input((5, 7, 64))).shape
        (None, 5, 7, 64)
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
        super().__init__(**locals())

    def build(self, inputs_shape: Shape) -> None:
        self.width = count_channels("inputs", inputs_shape)
        self._channels = ChannelGate(self)

    def _attend(self, x: Tensor, mask: Any, with_weights: bool, training: Any) -> tuple:
        x, counts = clear_masked(x, mask), count_places(x, mask)
        x, weights = self._channels(x, counts, mean_of_places(x, counts))
        return with_mask(x, mask), weights
