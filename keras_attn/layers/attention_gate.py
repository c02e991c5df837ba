from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.weighted import Projection, WeightedLayer
from keras_attn.layers.squeeze_excitation import count_channels
from keras_attn.ops.masks import clear_masked, zero_masked
from keras_attn.ops.places import resize_like
from keras_attn.ops.tensors import Shape, Tensor


class AttentionGate(WeightedLayer):
    """The gate on a skip connection of an Attention U-Net (Oktay et al. 2018, equations 1 and 2).

    It multiplies each place x of the skip by `sigmoid(ψᵀ relu(W x + U g + b) + c)`, where g is the
    signal, resized to the skip by linear interpolation. Both are `(batch, *places, channels)`, with
    the same one to three axes of places, of any sizes. The output has the skip's shape and mask,
    and the weights are `(batch, *places)`.

    Args:
        units: The width of the hidden layer, often half of the skip's channels.
        use_bias, kernel_*, bias_*, lora_*: As in `keras.layers.Dense`.
        find_mask: Look for a mask that an earlier step dropped. False if there is no padding.

    Call arguments:
        skip: The encoder's features.
        signal: The decoder's, which may be coarser.
        skip_mask, signal_mask: Their `(batch, *places)` padding masks. Given both, the real part
            of the signal is stretched over the real part of the skip.
        return_attention_scores: Return `(output, weights)`.

    Example:
        >>> skip, signal = keras.Input((8, 12, 16)), keras.Input((4, 6, 32))
        >>> keras_attn.AttentionGate(8)(skip, signal).shape
        (None, 8, 12, 16)
    """

    weight_axes = (Axes("places", keys="skip"),)

    def __init__(
        self,
        units: int,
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
        checks.size("units", units)

    def build(self, skip_shape: Shape, signal_shape: Shape) -> None:
        skip_width = count_channels("skip", skip_shape)
        signal_width = count_channels("signal", signal_shape)
        self._skip = Projection(self, "skip_kernel", (skip_width, self.units), bias="bias")
        self._signal = Projection(self, "signal_kernel", (signal_width, self.units), bias=None)
        self._output = Projection(self, "output_kernel", (self.units, 1), small=True)

    def call(
        self,
        skip: Tensor,
        signal: Tensor,
        *,
        skip_mask: Tensor | None = None,
        signal_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        skip = self._as_input("skip", skip, self._skip.shape[0])
        layout = checks.PLACES[len(skip.shape) - 3]
        signal = self._as_input("signal", signal, self._signal.shape[0], layout)
        checks.same_batch(skip=skip, signal=signal)
        skip_mask = checks.padding_mask("skip_mask", skip_mask, skip)
        signal_mask = checks.padding_mask("signal_mask", signal_mask, signal)
        skip, signal = clear_masked(skip, skip_mask), clear_masked(signal, signal_mask)
        guide = resize_like(self._signal(signal), signal_mask, skip, skip_mask)
        scores = self._output(ops.relu(self._skip(skip) + guide))
        weights = ops.squeeze(zero_masked(ops.sigmoid(scores), skip_mask), -1)
        output = with_mask(skip * ops.expand_dims(weights, -1), skip_mask)
        return (output, weights) if return_attention_scores else output

    def compute_output_shape(self, skip_shape: Shape, signal_shape: Shape) -> Shape:
        return tuple(skip_shape)
