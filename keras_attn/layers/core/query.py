"""The call that all query layers share, and its two halves: `prepare` and `attend`."""

from typing import Any, ClassVar, NamedTuple

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.attention_layer import AttentionLayer
from keras_attn.layers.core.base import is_ours
from keras_attn.layers.core.masking import first_given, mask_of, with_mask
from keras_attn.layers.core.steps import GRID, SEQUENCE, STEP, flatten_grid, refuse_grid
from keras_attn.ops.attention import Attended, Operands
from keras_attn.ops.masks import all_of, clear_masked
from keras_attn.ops.tensors import Shape, Tensor


class Prepared(NamedTuple):
    """Keys and values, projected once for any number of queries. Every field is batch-first."""

    key: Tensor
    value: Tensor
    mask: Tensor | None


class Reading(NamedTuple):
    """A query layer's output and weights in their public shapes, and its sample's statistics."""

    output: Tensor
    weights: Tensor | None
    statistics: Tensor | None


class QueryAttention(AttentionLayer):
    """Queries attend over keys and read values.

    Call arguments:
        query: `(batch, queries, width)`, or `(batch, width)` for one step, which drops the
            queries axis from the output and the weights.
        value: `(batch, keys, width)`, or an image's `(batch, height, columns, width)`.
            Defaults to `query`, with its mask.
        key: Like `value`, in any width. Defaults to `value`.
        mask: The padding mask, when the layer is called with only a query.
        query_mask, value_mask, key_mask: Padding masks. Each replaces its tensor's implicit one.
        attention_mask: Booleans, `(batch, queries, keys)` or `(batch, heads, queries, keys)`.
        attention_bias: Floats in those shapes, added to the scores. `-inf` hides a key.
        use_causal_mask: Query i sees key j when `j <= i + keys - queries`.
        position: The first query's index, one for all rows or `(batch,)`. Only monotonic local
            attention reads it.
        return_attention_scores: Return `(output, weights)`.

    A subclass supplies `_build`, `_project_memory` and `_read`.
    """

    head_axis: int | None = None
    """The size of the weights' axis of heads or groups, if they have one."""

    packs: ClassVar[bool] = False
    """Whether the layer can work on real tokens alone."""

    def build(
        self, query_shape: Shape, value_shape: Shape | None = None, key_shape: Shape | None = None
    ) -> None:
        self.query_width = checks.layout("query", query_shape, SEQUENCE, STEP)
        value_shape = first_given(value_shape, query_shape)
        self.value_width = checks.layout("value", value_shape, SEQUENCE, GRID)
        self.key_width = checks.layout("key", first_given(key_shape, value_shape), SEQUENCE, GRID)
        self._build()

    def call(
        self,
        query: Tensor,
        value: Tensor | None = None,
        key: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        use_causal_mask: bool = False,
        position: int | Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        checks.tensor("query", query, self.query_width, SEQUENCE, STEP)
        if value is None:
            name = "query_mask" if mask is None else "mask"
            query_mask = checks.padding_mask(name, first_given(mask, query_mask), query)
            value, value_mask = query, first_given(value_mask, query_mask)
        elif mask is not None:
            raise ValueError(
                "`mask` is for a lone input: beside a separate `value` it could mean either "
                "tensor. Pass `value_mask` or `query_mask`."
            )
        if use_causal_mask and len(value.shape) == 4:
            refuse_grid("`use_causal_mask`")
        pairwise = use_causal_mask or attention_mask is not None or attention_bias is not None
        if self.packs and is_ours(self) and not (pairwise or return_attention_scores):
            memory = self._keys_and_values(value, key, value_mask, key_mask)
            if (output := self._call_packed(query, query_mask, *memory, training)) is not None:
                return output
        return self.attend(
            query,
            self.prepare(value, key, value_mask, key_mask=key_mask),
            position,
            query_mask=query_mask,
            attention_mask=attention_mask,
            attention_bias=attention_bias,
            use_causal_mask=use_causal_mask,
            return_attention_scores=return_attention_scores,
            training=training,
        )

    def prepare(
        self,
        value: Tensor,
        key: Tensor | None = None,
        value_mask: Tensor | None = None,
        *,
        key_mask: Tensor | None = None,
    ) -> Prepared:
        """Do the work on keys and values that no query changes. The layer must be built."""
        self._require_built("prepare")
        key, value, mask = self._keys_and_values(value, key, value_mask, key_mask)
        value = clear_masked(value, mask)
        key = value if key is None else clear_masked(key, mask)
        return Prepared(*self._project_memory(key, value, mask), mask)

    def attend(
        self,
        query: Tensor,
        prepared: Prepared,
        position: int | Tensor | None = None,
        *,
        query_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        """Attend over what `prepare` returned. The result is that of calling the layer."""
        self._require_built("attend")
        checks.not_ragged("query", query)
        query_mask = mask_of(query, query_mask)
        query = self._as_input("query", query, self.query_width, SEQUENCE, STEP)
        query_mask = checks.padding_mask("query_mask", query_mask, query)
        checks.same_axes("query", query.shape[:1], "value", prepared.value.shape[:1], "batch size")
        one_step = len(query.shape) == 2
        queries = 1 if one_step else query.shape[1]
        pairs = (query.shape[0], self.head_axis or 1, queries, prepared.key.shape[2])
        reading = self._attend(
            query,
            prepared,
            position,
            query_mask=query_mask,
            **checks.pairwise(attention_mask, attention_bias, pairs, one_step),
            causal=use_causal_mask,
            seed=self._draw_seed(training),
            return_weights=return_attention_scores,
        )
        if reading.statistics is not None:
            self._report(reading.statistics)
        output = with_mask(reading.output, query_mask)
        return (output, reading.weights) if return_attention_scores else output

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape | None = None, key_shape: Shape | None = None
    ) -> Shape:
        return (*query_shape[:-1], first_given(value_shape, query_shape)[-1])

    def _prepare_as_memory(self, memory: Tensor, mask: Tensor | None, batch: Any) -> Prepared:
        """`prepare` for an enclosing layer, whose errors speak of `memory` and `memory_mask`."""
        memory, mask = self._checked_memory(memory, mask, batch)
        return self.prepare(memory, value_mask=mask)

    def _checked_memory(self, memory: Tensor, mask: Any, batch: Any) -> tuple[Tensor, Any]:
        memory, mask = self._memory("memory", memory, mask, self.value_width)
        checks.same_axes("inputs", (batch,), "memory", memory.shape[:1], "batch size")
        return memory, mask

    def _keys_and_values(
        self, value: Tensor, key: Tensor | None, value_mask: Any, key_mask: Any
    ) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """The key if there is one, the value, and their one mask: checked and flattened."""
        value, mask = self._memory("value", value, value_mask, self.value_width)
        if key is None:
            checks.tensor("value", value, self.key_width, SEQUENCE, GRID)
            key_mask = checks.padding_mask("key_mask", key_mask, value)
        else:
            key, key_mask = self._memory("key", key, key_mask, self.key_width)
            checks.same_axes("key", key.shape[:-1], "value", value.shape[:-1], "all but width")
        mask = all_of(mask, key_mask)
        if len(value.shape) == 4:
            self._check_grid()
            value, key, mask = map(flatten_grid, (value, key, mask))
        return key, value, mask

    def _memory(self, name: str, x: Tensor, mask: Any, width: int) -> tuple[Tensor, Tensor | None]:
        checks.not_ragged(name, x)
        mask = mask_of(x, mask)
        x = self._as_input(name, x, width, SEQUENCE, GRID)
        return x, checks.padding_mask(f"{name}_mask", mask, x)

    def _attend(
        self,
        query: Tensor,
        prepared: Prepared,
        position: int | Tensor | None,
        *,
        query_mask: Tensor | None = None,
        causal: bool = False,
        return_weights: bool = False,
        **others: Any,
    ) -> Reading:
        """`attend` without checks or side effects, for loops. `others` are `Operands`."""
        one_step = len(query.shape) == 2
        if one_step:
            query = query[:, None]
            query_mask = None if query_mask is None else query_mask[:, None]
        operands = Operands(
            clear_masked(query, query_mask),
            prepared.key,
            prepared.value,
            query_mask=query_mask,
            key_mask=prepared.mask,
            causal_offset=ops.shape(prepared.key)[2] - ops.shape(query)[1] if causal else None,
            **others,
        )
        batch, queries, _ = ops.shape(query)
        heads = [self.head_axis] if self.head_axis else []
        shape = (batch, *heads, *([] if one_step else [queries]), ops.shape(prepared.key)[2])
        output, attended = self._read(operands, position, shape if return_weights else None)
        output = ops.squeeze(output, 1) if one_step else output
        return Reading(output, attended.weights, attended.statistics)

    def _build(self) -> None:
        """Make the weights, given `query_width`, `key_width` and `value_width`."""
        raise NotImplementedError

    def _project_memory(
        self, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Keys and values in the core's layout."""
        raise NotImplementedError

    def _read(
        self, operands: Operands, position: int | Tensor | None, weights_shape: Shape | None
    ) -> tuple[Tensor, Attended]:
        """Project `operands.query`, still `(batch, queries, width)`, and run the core."""
        raise NotImplementedError

    def _call_packed(self, *arguments: Any) -> Tensor | None:
        """The output of a layer that `packs`, or None where that would not pay."""
        raise NotImplementedError

    def _check_grid(self) -> None:
        """Refuse a grid of values if this layer needs a sequence of keys."""

    def _report(self, statistics: Tensor) -> None:
        """Receive the batch-first statistics of a sample, outside any loop."""
        raise NotImplementedError
