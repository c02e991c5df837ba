"""Multi-head attention from one sequence to another."""

from typing import Any, Self

from keras_attn.layers.core.base import register
from keras_attn.layers.core.multi_head import MultiHeadLayer
from keras_attn.layers.core.query import QueryAttention
from keras_attn.layers.weights.from_keras import to_cross_attention
from keras_attn.ops.attention import Attended, Operands, Recipe
from keras_attn.ops.tensors import Shape, Tensor, linear, split_heads


@register
class MultiHeadCrossAttention(MultiHeadLayer, QueryAttention):
    """Heads `softmax(Q Kᵀ / √key_dim) V`, joined and projected (Vaswani et al. 2017, 3.2).

    `layer(query, value)` gives `(batch, queries, query width)`, and weights
    `(batch, heads, queries, keys)`. `QueryAttention` describes the call.

    Args:
        num_heads: The number of heads.
        key_dim: The width of a head. None means the query's width over `num_heads`.
        num_key_value_heads: Fewer heads of keys and values, each shared by neighbouring query
            heads (Ainslie et al. 2023). It must divide `num_heads`.
        **kwargs: `dropout`, `seed`, `jit_compile`, and those of any Keras layer.
    """

    def __init__(
        self,
        num_heads: int,
        *,
        key_dim: int | None = None,
        num_key_value_heads: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_heads, key_dim=key_dim, num_key_value_heads=num_key_value_heads, **kwargs
        )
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
        return tuple(query_shape)

    def _build(self) -> None:
        self._size_heads(self.query_width)
        queries, memory = self.num_heads * self.head_width, self.memory_heads * self.head_width
        self.query_kernel = self._kernel("query_kernel", self.query_width, queries)
        self.query_bias = self._bias("query_bias", queries)
        self.key_kernel = self._kernel("key_kernel", self.key_width, memory)
        self.key_bias = self._bias("key_bias", memory)
        self.value_kernel = self._kernel("value_kernel", self.value_width, memory)
        self.value_bias = self._bias("value_bias", memory)
        self._build_output(self.query_width)

    def _project_memory(
        self, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        key = linear(key, self.key_kernel, self.key_bias)
        value = linear(value, self.value_kernel, self.value_bias)
        return split_heads(key, self.memory_heads), split_heads(value, self.memory_heads)

    def _read(
        self, operands: Operands, position: int | Tensor | None, return_weights: bool
    ) -> tuple[Tensor, Attended]:
        query = linear(operands.query, self.query_kernel, self.query_bias) * self.query_scale
        query = split_heads(query, self.num_heads)
        attended = self._run(Recipe(), operands._replace(query=query), return_weights)
        return self._project_output(attended), attended
