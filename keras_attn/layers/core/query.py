"""The call that all query layers share, and its two halves: `prepare` and `attend`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import is_ours
from keras_attn.layers.core.masking import first_given, inherited_training, mask_of, with_mask
from keras_attn.layers.core.real_tokens import Packed, token_runner
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.running import Core
from keras_attn.layers.core.steps import Steps, refuse_grid
from keras_attn.layers.core.weighted import Projection, WeightedLayer
from keras_attn.ops import rules, target
from keras_attn.ops.attention import Attended, Operands, in_use
from keras_attn.ops.masks import all_of, clear_masked, mask_or_ones, real_positions, zero_unless
from keras_attn.ops.tensors import Shape, Tensor, dtype_of, merge_heads, shape_of, split_heads


class Prepared(NamedTuple):
    """Keys and values, projected once for any number of queries. Every field is batch-first."""

    key: Tensor
    value: Tensor
    mask: Tensor | None


class QueryAttention(WeightedLayer):
    """Queries attend over keys and read values.

    A subclass sets a `scorer`, or else replaces `_build`, `_project_memory` and `_read`.
    """

    weight_axes: tuple[Axes, ...] = (Axes("cross", keys="value", queries="query"),)
    head_axis: int | None = None  # The size of the weights' axis of heads or groups, if any.
    packs = False  # Whether it can work on real tokens alone.

    def __init__(self, /, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._core = Core(self)

    def build(
        self, query_shape: Shape, value_shape: Shape | None = None, key_shape: Shape | None = None
    ) -> None:
        self.query_width = checks.layout("query", query_shape, checks.SEQUENCE, checks.STEP)
        value_shape = first_given(value_shape, query_shape)
        self.value_width = checks.layout("value", value_shape)
        self.key_width = checks.layout("key", first_given(key_shape, value_shape))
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
        packing: Packed | None = None,
    ) -> Any:
        if packing and packing.memory:
            memory = self._project_memory(first_given(key, value), value, None)
            operands = Operands(query, *memory, seed=self._core.seed(training))
            return self._read(operands, None, None, (packing.mask, packing.memory.mask))[0]
        checks.tensor("query", query, self.query_width, checks.SEQUENCE, checks.STEP)
        if value is None:
            name = "query_mask" if mask is None else "mask"
            query_mask = checks.padding_mask(name, first_given(mask, query_mask), query)
            value, value_mask = query, first_given(value_mask, query_mask)
        elif mask is not None:
            raise ValueError(
                "`mask` is for a lone input: beside a separate `value` it could mean either "
                "tensor. Pass `value_mask` or `query_mask`."
            )
        if use_causal_mask and len(value.shape) > 3:
            refuse_grid("`use_causal_mask`")
        memories = self._memories(value, key, value_mask, key_mask)
        masked = attention_mask is not None or attention_bias is not None
        few_queries = tuple(query.shape)[1:-1] in ((), (1,))
        whole = masked or use_causal_mask or return_attention_scores or few_queries
        if self.packs and is_ours(self) and not whole:
            checks.same_batch(query=query, value=value)
            queries = self._as_memory("query", query, query_mask, self.query_width)
            if run := token_runner(self, queries, memories[0]):
                call = functools.partial(QueryAttention.call, self, training=training)
                return run(call, *memories)
        return self.attend(
            query,
            self._prepare(memories, may_be_hidden=masked),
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
        return self._prepare(self._memories(value, key, value_mask, key_mask), may_be_hidden=True)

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
        query = self._as_input("query", query, self.query_width, checks.SEQUENCE, checks.STEP)
        query_mask = checks.padding_mask("query_mask", query_mask, query)
        checks.same_batch(query=query, value=prepared.value)
        one_step = len(query.shape) == 2
        queries = 1 if one_step else query.shape[1]
        pairs = (query.shape[0], self.head_axis or 1, queries, prepared.key.shape[2])
        given = checks.given_rules(attention_mask, attention_bias, pairs, one_step)
        if training is None and self.seed_generator:
            training = inherited_training(query)
        options = self._core.seed(training), return_attention_scores, use_causal_mask, given
        context, weights, _, sample = self._attend(query, prepared, position, query_mask, *options)
        if sample is not None:
            self._report(sample)  # Only `HardAttention` samples.
        output = with_mask(context, query_mask)
        return (output, weights) if return_attention_scores else output

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape | None = None, key_shape: Shape | None = None
    ) -> Shape:
        return (*query_shape[:-1], first_given(value_shape, query_shape)[-1])

    def _memories(self, value: Tensor, key: Tensor, value_mask: Any, key_mask: Any) -> list[Steps]:
        """The value, and the key if there is one, each with the mask of both."""
        values = self._as_memory("value", value, value_mask, self.value_width)
        if values.grid:
            self._check_grid()
        if key is None:
            checks.tensor("value", value, self.key_width)
            if key_mask is None:
                return [values]
            key = value
        keys = self._as_memory("key", key, key_mask, self.key_width)
        checks.same_axes("key", key.shape[:-1], "value", value.shape[:-1], "all but width")
        return [x._replace(mask=all_of(values.mask, keys.mask)) for x in (values, keys)]

    def _prepare(self, memories: list[Steps], *, may_be_hidden: bool) -> Prepared:
        """With `may_be_hidden`, an `attention_mask` may yet hide a key that holds NaN."""
        mask, tensors = memories[0].mask, [clear_masked(x.x, x.mask) for x in memories]
        if not may_be_hidden or target.current().export:
            return Prepared(*self._project_memory(tensors[-1], tensors[0], mask), mask)
        finite, spoilt = zip(*map(_set_apart, tensors), strict=True)
        key, value = self._project_memory(finite[-1], finite[0], mask)
        return Prepared(key + ops.cast(spoilt[-1], dtype_of(key)), value + spoilt[0], mask)

    def _attend(
        self,
        query: Tensor,
        prepared: Prepared,
        position: int | Tensor | None,
        query_mask: Tensor | None = None,
        seed: Tensor | None = None,
        return_weights: bool = False,
        causal: bool = False,
        given: Sequence[Any] = (),
    ) -> Attended:
        """`attend` without checks or side effects, for loops. Its context is the layer's output."""
        one_step = len(query.shape) == 2
        if one_step:
            query, query_mask = query[:, None], None if query_mask is None else query_mask[:, None]
        (batch, queries, _), keys = shape_of(query), shape_of(prepared.key)[2]
        order = [rules.causal(queries, keys, keys - queries)] if causal else []
        asking = in_use(given[0].mask, None)[0] if given else None
        query = clear_masked(query, all_of(query_mask, asking))
        own = (rules.Padding(query_mask, prepared.mask), *order, *given)
        operands = Operands(query, prepared.key, prepared.value, rules=own, seed=seed)
        heads = [self.head_axis] if self.head_axis else []
        shape = (batch, *heads, *([] if one_step else [queries]), keys) if return_weights else None
        output, attended = self._read(operands, position, shape)
        return attended._replace(
            context=ops.squeeze(output, 1) if one_step else output, active=None
        )

    def _build(self) -> None:
        self.scorer.build_for(self.query_width, self.key_width, self.head_axis or 1)
        if self.gate:
            self._gate = Projection(self, "gate_kernel", (self.query_width, 1), small=True)

    def _project_memory(self, key: Tensor, value: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
        """Keys and values in the core's layout."""
        return self.scorer.project_key(key, mask), split_heads(value, self.head_axis or 1)

    def _read(
        self, operands: Operands, position: Any, weights_shape: Shape | None, masks: tuple = ()
    ) -> tuple[Tensor, Attended]:
        """Project `operands.query`, still `(batch, queries, width)`, and run the core."""
        query, scorer = operands.query, self.scorer
        if scorer.max_keys is not None:
            real = mask_or_ones(operands.padding.keys, operands.key, axis=2)
            operands = operands.with_key_mask(all_of(real, real_positions(real) < scorer.max_keys))
        projected = scorer.project_query(query)
        operands = operands._replace(query=projected, parameters=scorer.core_parameters())
        attended = self._core.run(operands, weights_shape, masks, score=scorer.pairwise)
        context = merge_heads(attended.context)
        return context * ops.sigmoid(self._gate(query)) if self.gate else context, attended

    def _check_grid(self) -> None:
        if getattr(self, "max_length", None):
            refuse_grid('score="location"')


def _set_apart(x: Tensor) -> tuple[Tensor, Tensor]:
    """`(batch, keys, width)` made finite, and for each key 0, or NaN if it was not.

    That is added after the projection, where a mask that is not known yet can still clear it.
    """
    finite = ops.isfinite(x)
    spoilt = ops.where(ops.all(finite, axis=-1), 0.0, float("nan"))
    return zero_unless(finite, x), ops.cast(ops.expand_dims(spoilt, (1, 3)), dtype_of(x))
