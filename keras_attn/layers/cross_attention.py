"""Multi-head attention from one sequence to another."""

from typing import Any, Self

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.core.multi_head import MultiHeadLayer
from keras_attn.layers.core.projection import Projection
from keras_attn.layers.core.query import QueryAttention
from keras_attn.layers.core.steps import SEQUENCE, Steps
from keras_attn.layers.weights.from_keras import to_cross_attention
from keras_attn.ops.attention import Attended, Operands
from keras_attn.ops.masks import real_lengths, zero_masked
from keras_attn.ops.tensors import Shape, Tensor, split_heads


@register
class MultiHeadCrossAttention(MultiHeadLayer, QueryAttention):
    """Heads `softmax(Q Kᵀ / √key_dim) V`, joined and projected (Vaswani et al. 2017, 3.2).

    `layer(query, value)` gives `(batch, queries, query width)`, and weights
    `(batch, heads, queries, keys)`.

    Example:
        >>> query, value = keras.Input((5, 8)), keras.Input((7, 12))
        >>> layer = keras_attn.MultiHeadCrossAttention(num_heads=2)
        >>> context, weights = layer(query, value, return_attention_scores=True)
        >>> context.shape, weights.shape
        ((None, 5, 8), (None, 2, 5, 7))
    """

    packs = True

    def __init__(self, num_heads: int, key_dim: int | None = None, **kwargs: Any) -> None:
        super().__init__(num_heads, key_dim, **kwargs)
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
        self, operands: Operands, position: int | Tensor | None, weights_shape: Shape | None
    ) -> tuple[Tensor, Attended]:
        query = self._normed("query", split_heads(self._query(operands.query), self.num_heads))
        scaled = operands._replace(query=query * self.query_scale)
        attended = self._run(self._recipe(), scaled, weights_shape)
        return self._project_output(attended, operands.query), attended

    def _call_packed(self, *arguments: Any) -> Tensor | None:
        query, query_mask, key, value, mask, training = arguments
        if len(query.shape) == 2 or query.shape[1] == 1:
            return None
        query = self._as_input("query", query, self.query_width, SEQUENCE)
        checks.same_axes("query", query.shape[:1], "value", value.shape[:1], "batch size")
        queries = Steps.of(query, checks.padding_mask("query_mask", query_mask, query))
        values = Steps.of(value, mask)
        if not (self._packing_pays(queries) or self._packing_pays(values)):
            return None
        queries = queries.packed()
        return queries.give_back(self._attend_packed(queries, values.packed(), training, key))

    def _attend_packed(
        self, queries: Steps, values: Steps, training: bool | None, key: Tensor | None = None
    ) -> Tensor:
        """The packed output. Any separate `key` is still padded."""
        asking, asked = queries.packing, values.packing
        assert asking
        assert asked
        value = ops.cast(values.x, self.compute_dtype)
        operands = Operands(
            ops.cast(queries.x, self.compute_dtype),
            *self._project_memory(value if key is None else asked.pack(key), value, None),
            queries_from=asking.mask,
            keys_from=asked.mask,
            seed=self._draw_seed(training),
        )
        output, _ = self._read(operands, None, None)
        # A query with no key must not come out as the bias.
        keys: Tensor = asking.pick(ops.expand_dims(real_lengths(asked.mask), 1))
        return zero_masked(output, keys > 0)
