from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.running import Core
from keras_attn.layers.core.steps import Steps
from keras_attn.layers.core.weighted import OneInputAttention, Projection
from keras_attn.ops.attention import Attended, Operands
from keras_attn.ops.masks import clear_masked
from keras_attn.ops.rules import Padding
from keras_attn.ops.tensors import Shape, Tensor, dtype_of, merge_heads, shape_of, split_heads


class LearnedQueries:
    """Weighted means, scored by `u_gᵀ tanh(W h + b)` for each of `count` learned vectors u."""

    def __init__(self, owner: Any, count: int, bias: str | None, gated: bool = False) -> None:
        self._core, shape = owner._core, (owner.width, owner.units or owner.width)
        self._hidden = Projection(owner, "kernel", shape, bias=bias)
        self._queries = Projection(owner, "queries", (count, shape[1]), bias=None, small=True)
        self._gate = Projection(owner, "gate_kernel", shape) if gated else None

    def __call__(
        self, x: Tensor, mask: Any, slices: int, training: Any, weights_shape: Shape | None
    ) -> Attended:
        """Each learned query is a head, which reads its own of `slices` slices, or the whole."""
        x, (count, units) = clear_masked(x, mask), self._queries.shape
        query = ops.cast(self._queries.kernel, dtype_of(x))[None, :, None, :]
        query = ops.broadcast_to(query, (shape_of(x)[0], count, 1, units))
        key = ops.tanh(self._hidden(x))
        key = key * ops.sigmoid(self._gate(x)) if self._gate else key
        heads, rules = (query, split_heads(key, 1), split_heads(x, slices)), (Padding(keys=mask),)
        operands = Operands(*heads, rules=rules, seed=self._core.seed(training))
        return self._core.run(operands, weights_shape)


class AttentionPooling(OneInputAttention):
    """A weighted mean over time, scored by `uᵀ tanh(W h + b)` (Yang et al. 2016).

    `(batch, steps, width)` to `(batch, width)`. The weights are `(batch, steps)`, or
    `(batch, groups, steps)` with several groups. A grid is read row by row.

    Args:
        units: The width of the hidden layer. None means the input's width.
        groups: The number of slices of the features, each with its own weights. One for each
            feature is the source2token attention of Shen et al. 2018.
        gated: Score by `uᵀ (tanh(W h + b) ⊙ sigmoid(G h + c))`, as in Ilse et al. 2018.
        alignment, dropout, seed, jit_compile, find_mask: As in `LuongAttention`.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

    Call arguments:
        mask, inputs_mask: Two names for the padding mask: the input's shape less its width.
        return_attention_scores: Return `(output, weights)`.

    Example:
        >>> keras_attn.AttentionPooling()(keras.Input((7, 12))).shape
        (None, 12)
    """

    weight_axes = (Axes("pooling", rows="group"),)
    keeps_mask = False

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
        super().__init__(**locals())
        self._core = Core(self)

    def build(self, inputs_shape: Shape) -> None:
        self.width = checks.layout("inputs", inputs_shape)
        checks.divides("groups", self.groups, "the input's width", self.width)
        self._pool = LearnedQueries(self, self.groups, "bias", self.gated)

    def _attend(self, x: Tensor, mask: Any, with_weights: bool, training: Any) -> tuple:
        x, mask, *_ = Steps.of(x, mask)
        batch, steps, _ = shape_of(x)
        shape = (batch, steps) if self.groups == 1 else (batch, self.groups, steps)
        attended = self._pool(x, mask, self.groups, training, shape if with_weights else None)
        return ops.squeeze(merge_heads(attended.context), 1), attended.weights

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (inputs_shape[0], inputs_shape[-1])
