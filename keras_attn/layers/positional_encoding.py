from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.caches import Cache, real_steps_in
from keras_attn.layers.core.weighted import WeightedLayer, learned_vectors
from keras_attn.ops.guards import refuse_where
from keras_attn.ops.masks import as_column, clear_masked, mask_or_ones
from keras_attn.ops.positions import sinusoids
from keras_attn.ops.tensors import Shape, Tensor


class PositionalEncoding(WeightedLayer):
    """Adds `sin(p / 10000^(2i / width))` to feature 2i, and the cosine to feature 2i + 1.

    From Vaswani et al. 2017, section 3.5. It maps `(batch, steps, width)`, or a grid, to the same
    shape, and keeps the mask. The position p counts real tokens, so padding may lie on either side.
    On a grid, each axis gets an equal share of the features.

    Args:
        learned: Add row p of a learnt `table` instead.
        max_length: The number of rows in that table. A later position is refused, or gives NaN
            where the runtime cannot raise an error: under XLA, TFLite and ONNX.
        grid_positions: "axes", or "flat" to count a grid's cells along its rows, as a table does.
        find_mask: Look for a mask that an earlier step dropped. False if there is no padding.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`. Only `kernel_*` apply, to the table.

    Call arguments:
        mask, inputs_mask: As in `AttentionPooling`.
        start: The position of the first real token: one for all rows, or `(batch,)`. When decoding,
            pass the cache that `step` is about to get.
        segment_ids: Integers shaped like the mask. Each text in a row counts from `start`.

    Example:
        >>> keras_attn.PositionalEncoding(learned=True, max_length=64)(keras.Input((5, 8))).shape
        (None, 5, 8)
    """

    def __init__(
        self,
        *,
        learned: bool = False,
        max_length: int | None = None,
        grid_positions: str = "axes",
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
        self.grid_positions = checks.option("grid_positions", grid_positions, ("axes", "flat"))
        if self.learned != (max_length is not None):
            raise ValueError("`learned=True` needs a table's `max_length`. Give both or neither.")

    def build(self, inputs_shape: Shape) -> None:
        width = checks.layout("inputs", inputs_shape)
        self._places_a_grid = len(inputs_shape) > 3 and not self.learned
        if self.learned:
            self._table = learned_vectors(self, "table", (self.max_length, width))

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        start: int | Tensor | Cache | list[Cache] = 0,
        segment_ids: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        width = checks.layout("inputs", inputs.shape)
        width = self._table.shape[1] if self.learned else width
        steps = self._as_steps(inputs, width, mask, inputs_mask, segment_ids)
        first = as_column(checks.position("start", start, inputs))
        if self.learned:
            real = ops.cast(mask_or_ones(steps.mask, steps.x), "int32")
            codes = self._look_up((first + steps.positions()) * real)
        else:
            along = steps.coordinates() if self.grid_positions == "axes" else ()
            positions = [first + x for x in along or [steps.positions()]]
            codes = sinusoids(positions, width, self.compute_dtype)
        return steps.give_back(clear_masked(steps.x + codes, steps.mask))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get("start"), dict | list):
            kwargs["start"] = real_steps_in(kwargs["start"])
        return super().__call__(*args, **kwargs)

    def _look_up(self, positions: Tensor) -> Tensor:
        rows, width = self._table.shape
        # The reshape makes the table's gradient dense, as every optimizer takes it.
        table = ops.reshape(ops.cast(self._table.kernel, self.compute_dtype), (rows, width))
        return refuse_where(
            ops.expand_dims(positions >= rows, -1),
            ops.take(table, ops.minimum(positions, rows - 1), axis=0),
            f"Layer '{self.name}' has `max_length={rows}` positions, but a text needs more. "
            "Cut the inputs, or make the table longer.",
        )
