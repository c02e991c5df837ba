"""Attention from learned queries, which turns a sequence into a vector."""

from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.attention_layer import AttentionLayer
from keras_attn.layers.core.base import for_bases, register
from keras_attn.layers.core.projection import Projection
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.steps import GRIDS, SEQUENCE
from keras_attn.ops.attention import Attended, Operands
from keras_attn.ops.masks import clear_masked
from keras_attn.ops.rules import Padding
from keras_attn.ops.tensors import Shape, Tensor, merge_heads, split_heads


class LearnedQueryAttention(AttentionLayer):
    """Scores `u_gᵀ tanh(W h + b)` for several learned vectors u."""

    keeps_mask = False

    def _build_score(self, width: int, units: int, queries: int, bias: str | None) -> None:
        self.width = width
        self._hidden = Projection(self, "kernel", (width, units), bias=bias)
        self._queries = Projection(self, "queries", (queries, units), bias=None, small=True)

    def _keys(self, inputs: Tensor) -> Tensor:
        return ops.tanh(self._hidden(inputs))

    def _pool(
        self, inputs: Tensor, mask: Any, slices: int, training: Any, weights_shape: Shape | None
    ) -> Attended:
        """Each learned query is a head, which reads its own of `slices` slices, or the whole."""
        inputs = clear_masked(inputs, mask)
        queries, units = self._queries.kernel.shape
        query = ops.cast(self._queries.kernel, self.compute_dtype)[None, :, None, :]
        operands = Operands(
            ops.broadcast_to(query, (ops.shape(inputs)[0], queries, 1, units)),
            split_heads(self._keys(inputs), 1),
            split_heads(inputs, slices),
            rules=(Padding(keys=mask),),
            seed=self._draw_seed(training),
        )
        return self._run(self._recipe(), operands, weights_shape)


@register
class AttentionPooling(LearnedQueryAttention):
    """A weighted mean over time, scored by `uᵀ tanh(W h + b)` (Yang et al. 2016).

    `(batch, steps, width)` to `(batch, width)`. The weights are `(batch, steps)`, or
    `(batch, groups, steps)` with several groups. A grid is read row by row.

    Args:
        units: The width of the hidden layer. None means the input's width.
        groups: The number of slices of the features, each with its own weights. One for each
            feature is the source2token attention of Shen et al. 2018.
        gated: Score by `uᵀ (tanh(W h + b) ⊙ sigmoid(G h + c))`, as for bags of instances in
            Ilse et al. 2018.
        alignment, dropout, seed, jit_compile, find_mask: As in `LuongAttention`.
        use_bias, kernel_initializer, bias_initializer, kernel_regularizer, bias_regularizer,
            kernel_constraint, bias_constraint, lora_rank, lora_alpha: As in `keras.layers.Dense`,
            also for the layers inside this one.

    Call arguments:
        mask, inputs_mask: The `(batch, steps)` padding mask, under either name.
        return_attention_scores: Return `(output, weights)`.

    Example:
        >>> layer = keras_attn.AttentionPooling()
        >>> output, weights = layer(keras.Input((7, 12)), return_attention_scores=True)
        >>> output.shape, weights.shape
        ((None, 12), (None, 7))
    """

    weight_axes = (Axes("pooling", rows="group"),)

    def __init__(
        self,
        units: int | None = None,
        *,
        groups: int = 1,
        gated: bool = False,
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
        super().__init__(**for_bases(locals()))
        self.units = checks.optional_size("units", units)
        self.groups = checks.size("groups", groups)
        self.gated = checks.flag("gated", gated)

    def build(self, inputs_shape: Shape) -> None:
        width = checks.layout("inputs", inputs_shape, SEQUENCE, *GRIDS)
        checks.divides("groups", self.groups, "the input's width", width)
        self._build_score(width, self.units or width, self.groups, bias="bias")
        if self.gated:
            self._gate = Projection(self, "gate_kernel", (width, self.units or width))

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        inputs, mask, *_ = self._as_steps(inputs, self.width, mask, inputs_mask)
        batch, steps, _ = ops.shape(inputs)
        shape = (batch, steps) if self.groups == 1 else (batch, self.groups, steps)
        wanted = shape if return_attention_scores else None
        attended = self._pool(inputs, mask, self.groups, training, wanted)
        output = ops.squeeze(merge_heads(attended.context), 1)
        return (output, attended.weights) if return_attention_scores else output

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (inputs_shape[0], inputs_shape[-1])

    def _keys(self, inputs: Tensor) -> Tensor:
        keys = super()._keys(inputs)
        return keys * ops.sigmoid(self._gate(inputs)) if self.gated else keys
