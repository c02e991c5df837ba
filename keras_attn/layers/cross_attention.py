from typing import Any, Self

from keras_attn.layers.core.query import QueryAttention
from keras_attn.layers.core.running import Heads
from keras_attn.layers.core.weighted import Projection
from keras_attn.layers.weights.from_keras import convert
from keras_attn.ops.attention import Attended, Operands
from keras_attn.ops.tensors import Shape, Tensor


class MultiHeadCrossAttention(QueryAttention):
    """Heads `softmax(Q Kᵀ / √key_dim) V` from one sequence to another (Vaswani et al. 2017, 3.2).

    They are joined and projected to `(batch, queries, query width)`. The weights are
    `(batch, heads, queries, keys)`.

    Args:
        num_heads, key_dim, num_key_value_heads, value_dim, output_dim, use_gate, scale, softcap,
            qk_norm, alignment, dropout, seed, jit_compile, find_mask, use_bias, kernel_*, bias_*,
            lora_*: As in `MultiHeadSelfAttention`.

    Call arguments:
        query, value, key, mask, query_mask, value_mask, key_mask, attention_mask, attention_bias,
            use_causal_mask, position, return_attention_scores, packing: As in `LuongAttention`.

    Example:
        >>> keras_attn.MultiHeadCrossAttention(2)(keras.Input((5, 8)), keras.Input((7, 12))).shape
        (None, 5, 8)
    """

    packs = True

    def __init__(
        self,
        num_heads: int,
        key_dim: int | None = None,
        *,
        num_key_value_heads: int | None = None,
        value_dim: int | None = None,
        output_dim: int | None = None,
        use_gate: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        qk_norm: bool = False,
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
        self.head_axis, self._heads = self.num_heads, Heads(self)

    @classmethod
    def from_keras(cls, layer: Any, **options: Any) -> Self:
        """A built copy of a trained `keras.layers.MultiHeadAttention` or `GroupQueryAttention`.

        It is called as `layer` is, with the same outputs wherever a query is real and sees a key,
        but a causal mask aligns at the last key. The rest is as in `MultiHeadSelfAttention`.
        """
        return convert(layer, cls, options, alone=False)

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape | None = None, key_shape: Shape | None = None
    ) -> Shape:
        return (*query_shape[:-1], self.output_dim or query_shape[-1])

    def _build(self) -> None:
        self._heads.size_for(self.query_width)
        queries, keys, values = self._heads.widths
        self._query = Projection(self, "query_kernel", (self.query_width, queries))
        self._key = Projection(self, "key_kernel", (self.key_width, keys))
        self._value = Projection(self, "value_kernel", (self.value_width, values))
        self._heads.build(self.query_width)

    def _project_memory(self, key: Tensor, value: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
        split = self._heads.split
        return split("key", self._key(key)), split("value", self._value(value))

    def _read(
        self, operands: Operands, position: Any, weights_shape: Shape | None, masks: tuple = ()
    ) -> tuple[Tensor, Attended]:
        query = self._heads.split("query", self._query(operands.query)) * self._heads.scale
        attended = self._core.run(operands._replace(query=query), weights_shape, masks)
        return self._heads.join(attended, operands.query), attended
