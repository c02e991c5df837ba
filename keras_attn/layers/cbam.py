from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.weighted import OneInputAttention, Projection
from keras_attn.layers.squeeze_excitation import ChannelGate, count_channels
from keras_attn.ops.masks import clear_masked, zero_masked
from keras_attn.ops.places import convolve, count_places, largest, max_of_places, mean_of_places
from keras_attn.ops.tensors import Shape, Tensor


class CBAM(OneInputAttention):
    """The convolutional block attention module (Woo et al. 2018, equations 1 to 3).

    It gates each channel by `sigmoid(MLP(mean) + MLP(max))`, pooled over the real places, and then
    each place by the sigmoid of a convolution of the mean and the maximum of its gated channels.
    It keeps the mask and the shape `(batch, *places, channels)`, with one to three axes of places.
    The weights are a pair: `(batch, channels)` and `(batch, *places)`.

    Args:
        ratio: The MLP's hidden layer has `channels // ratio` units, and at least one.
        kernel_size: The odd size of the convolution along each axis. `place_kernel` is the kernel
            of such a layer of Keras's, from 2 channels to 1, as one column.
        use_bias, kernel_*, bias_*, lora_*: As in `keras.layers.Dense`.
        find_mask: Look for a mask that an earlier step dropped. False if there is no padding.

    Call arguments:
        mask, inputs_mask, return_attention_scores: As in `AttentionPooling`.

    Example:
        >>> keras_attn.CBAM()(keras.Input((5, 7, 64))).shape
        (None, 5, 7, 64)
    """

    weight_axes = (Axes("channels"), Axes("places"))

    def __init__(
        self,
        ratio: int = 16,
        kernel_size: int = 7,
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
        if kernel_size % 2 == 0:
            raise ValueError(f"`kernel_size` must be odd. Received: {kernel_size=}")

    def build(self, inputs_shape: Shape) -> None:
        self.width = count_channels("inputs", inputs_shape)
        self._axes = len(inputs_shape) - 2
        self._layouts = (checks.PLACES[self._axes - 1],)
        self._channels = ChannelGate(self)
        shape = (self.kernel_size**self._axes * 2, 1)
        self._place = Projection(self, "place_kernel", shape, small=True)

    def _attend(self, x: Tensor, mask: Any, with_weights: bool, training: Any) -> tuple:
        x, counts = clear_masked(x, mask), count_places(x, mask)
        pooled = mean_of_places(x, counts), max_of_places(x, mask, counts)
        x, by_channel = self._channels(x, counts, *pooled)
        summary = ops.stack([ops.mean(x, axis=-1), largest(x, axis=-1)], axis=-1)
        kernel = ops.reshape(self._place.kernel, (*[self.kernel_size] * self._axes, 2, 1))
        scores = convolve(summary, mask, ops.cast(kernel, self.compute_dtype))
        if self.use_bias:
            scores = scores + ops.cast(self._place.bias, self.compute_dtype)
        by_place = ops.squeeze(zero_masked(ops.sigmoid(scores), mask), -1)
        return with_mask(x * ops.expand_dims(by_place, -1), mask), (by_channel, by_place)
