"""Sinusoidal positions."""

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import SEQUENCE, MaskedLayer, register
from keras_attn.layers.core.masking import with_mask
from keras_attn.ops.masks import as_column, clear_masked, mask_or_ones, real_positions
from keras_attn.ops.positions import sinusoids
from keras_attn.ops.tensors import Shape, Tensor


@register
class PositionalEncoding(MaskedLayer):
    """Adds `sin(p / 10000^(2i / width))` to feature 2i, and the cosine to feature 2i + 1.

    From Vaswani et al. 2017, section 3.5. `(batch, steps, width)` in and out, for any length and
    width. The position p counts real tokens, so padding may lie on either side.

    Call arguments:
        mask, inputs_mask: Two names for the `(batch, steps)` padding mask.
        start: The position of the first real token: one for all rows, or `(batch,)`.
    """

    def build(self, inputs_shape: Shape) -> None:
        checks.layout("inputs", inputs_shape, SEQUENCE)

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        start: int | Tensor = 0,
        training: bool | None = None,
    ) -> Tensor:
        width = checks.layout("inputs", inputs.shape, SEQUENCE)
        inputs = self._as_input("inputs", inputs, width, SEQUENCE)
        mask = self._inputs_mask(inputs, mask, inputs_mask)
        first = as_column(checks.position("start", start, inputs))
        positions = first + real_positions(mask_or_ones(mask, inputs))
        encoded = inputs + sinusoids(positions, width, self.compute_dtype)
        return with_mask(clear_masked(encoded, mask), mask)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return tuple(inputs_shape)
