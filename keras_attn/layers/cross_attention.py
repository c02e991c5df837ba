"""Multi-head attention from one sequence to another."""

from typing import Any, Self

from keras_attn.layers.core.base import for_bases, register
from keras_attn.layers.core.multi_head import MultiHeadLayer
from keras_attn.layers.core.projection import Projection
from keras_attn.layers.core.query import QueryAttention
from keras_attn.layers.core.real_tokens import Packed
from keras_attn.layers.weights.from_keras import to_cross_attention
from keras_attn.ops.attention import Attended, Operands
from keras_attn.ops.tensors import Shape, Tensor, split_heads


@register
class MultiHeadCrossAttention(MultiHeadLayer, QueryAttention):
    """Heads `softmax(Q Kᵀ / √key_dim) V`, joined and projected (Vaswani et al. 2017, 3.2).

    `layer(query, value)` gives `(batch, queries, query width)`, and weights
    `(batch, heads, queries, keys)`.

    Args:
        num_heads, key_dim, num_key_value_heads, value_dim, output_dim, use_gate, scale, softcap,
            qk_norm, alignment, dropout, seed, jit_compile, find_mask: As in
            `MultiHeadSelfAttention`.
        use_bias, kernel_initializer, bias_initializer, kernel_regularizer, bias_regularizer,
            kernel_constraint, bias_constraint, lora_rank, lora_alpha: As in `keras.layers.Dense`,
            also for the layers inside this one.

    Call arguments:
        query, value, key, mask, query_mask, value_mask, key_mask, attention_mask, attention_bias,
            use_causal_mask, position, return_attention_scores: As in `LuongAttention`.
        packing: Given only by an enclosing block that has left the padding out.

    Example:
        >>> query, value = keras.Input((5, 8)), keras.Input((7, 12))
        >>> layer = keras_attn.MultiHeadCrossAttention(num_heads=2)
        >>> context, weights = layer(query, value, return_attention_scores=True)
        >>> context.shape, weights.shape
        ((None, 5, 8), (None, 2, 5, 7))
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
        super().__init__(**for_bases(locals()))
        self.head_axis = self.num_heads

    @classmethod
    def from_keras(cls, layer: Any, **options: Any) -> Self:
        """A built copy of a trained `keras.layers.MultiHeadAttention` or `GroupQueryAttention`.

        It is called as `layer` is, with the same outputs wherever a query is real and sees a key,
        except that a causal mask aligns at the last key. `options`, such as `name` or
        `jit_compile`, go to the constructor. What cannot be carried over is refused.
        """
        return to_cross_attention(cls, layer, options)

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape | None = None, key_shape: Shape | None = None
    ) -> Shape:
        return (*query_shape[:-1], self.output_dim or query_shape[-1])

    def _build(self) -> None:
        queries, keys, values = self._size_heads(self.query_width)
        self._query = Projection(self, "query_kernel", (self.query_width, queries))
        self._key = Projection(self, "key_kernel", (self.key_width, keys))
        self._value = Projection(self, "value_kernel", (self.value_width, values))
        self._build_output(self.query_width)

    def _project_memory(
        self, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        key = self._normed("key", split_heads(self._key(key), self.memory_heads))
        return key, split_heads(self._value(value), self.memory_heads)

    def _read(
        self,
        operands: Operands,
        position: Any,
        weights_shape: Shape | None,
        packed_from: tuple = (),
    ) -> tuple[Tensor, Attended]:
        query = self._normed("query", split_heads(self._query(operands.query), self.num_heads))
        scaled = operands._replace(query=query * self.query_scale)
        attended = self._run(self._recipe(), scaled, weights_shape, packed_from)
        return self._project_output(attended, operands.query), attended

    def _attend_packed(self, *tokens: Tensor, packing: Packed, training: bool | None) -> Tensor:
        assert packing.memory
        query, *memory = (x for x in tokens if x is not None)
        key, value = self._project_memory(memory[-1], memory[0], None)
        operands = Operands(query, key, value, seed=self._draw_seed(training))
        return self._read(operands, None, None, (packing.mask, packing.memory.mask))[0]
