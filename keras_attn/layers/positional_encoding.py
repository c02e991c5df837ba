"""Positions added to the inputs: sinusoids, or a learnt table."""

from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.core.projection import Projection
from keras_attn.layers.core.steps import GRID, SEQUENCE
from keras_attn.layers.core.weighted import WeightedLayer
from keras_attn.ops import backend
from keras_attn.ops.masks import as_column, clear_masked
from keras_attn.ops.positions import sinusoids
from keras_attn.ops.tensors import Shape, Tensor


@register
class PositionalEncoding(WeightedLayer):
    """Adds `sin(p / 10000^(2i / width))` to feature 2i, and the cosine to feature 2i + 1.

    From Vaswani et al. 2017, section 3.5. It maps `(batch, steps, width)`, or a grid, to the same
    shape, and keeps the mask. The position p counts real tokens, so padding may lie on either side.

    Args:
        learned: Add row p of a learnt `table` instead.
        max_length: The number of rows in that table. A later position is refused, or gives NaN
            inside a graph.

    Call arguments:
        mask, inputs_mask: The `(batch, steps)` padding mask, under either name.
        start: The position of the first real token: one for all rows, or `(batch,)`.
        segment_ids: Integers shaped like the mask. Each text in a row counts from `start`.

    Example:
        >>> x = keras.layers.Embedding(100, 8, mask_zero=True)(keras.Input((5,), dtype="int32"))
        >>> keras_attn.PositionalEncoding(learned=True, max_length=64)(x).shape
        (None, 5, 8)
    """

    def __init__(
        self, *, learned: bool = False, max_length: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.learned = checks.flag("learned", learned)
        self.max_length = checks.optional_size("max_length", max_length)
        if self.learned != (max_length is not None):
            raise ValueError(
                "`max_length` is the size of the table of `learned=True`, so give both or neither. "
                f"Received: {learned=} and {max_length=}"
            )

    def build(self, inputs_shape: Shape) -> None:
        width = checks.layout("inputs", inputs_shape, SEQUENCE, GRID)
        if self.learned:
            start, shape = keras.initializers.RandomNormal(stddev=0.02), (self.max_length, width)
            self._table = Projection(self, "table", shape, bias=None, initializer=start, small=True)

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        start: int | Tensor = 0,
        segment_ids: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        width = checks.layout("inputs", inputs.shape, SEQUENCE, GRID)
        width = self._table.shape[1] if self.learned else width
        steps = self._as_steps(inputs, width, mask, inputs_mask, segment_ids)
        positions = as_column(checks.position("start", start, inputs)) + steps.positions()
        if self.learned:
            codes = self._look_up(
                positions if steps.mask is None else positions * ops.cast(steps.mask, "int32")
            )
        else:
            codes = sinusoids(positions, width, self.compute_dtype)
        return steps.give_back(clear_masked(steps.x + codes, steps.mask))

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return tuple(inputs_shape)

    def _look_up(self, positions: Tensor) -> Tensor:
        rows, width = self._table.shape
        if backend.has_values(positions) and ops.any(positions >= rows):
            raise ValueError(
                f"Layer '{self.name}' has `max_length={rows}` positions, but a text needs "
                f"{int(ops.max(positions)) + 1}. Cut the inputs, or make the table longer."
            )
        # Past the end, a GPU and XLA would read zeros or the last row, and say nothing.
        beyond = ops.ones((1, width), self.compute_dtype) * float("nan")
        table = ops.concatenate([ops.cast(self._table.kernel, self.compute_dtype), beyond])
        return ops.take(ops.reshape(table, (rows + 1, width)), ops.minimum(positions, rows), axis=0)
