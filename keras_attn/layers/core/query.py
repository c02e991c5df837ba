"""The call that all query layers share, and its two halves: `prepare` and `attend`."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.attention_layer import AttentionLayer
from keras_attn.layers.core.base import is_ours
from keras_attn.layers.core.hidden import given_rules, set_apart
from keras_attn.layers.core.masking import first_given, inherited_training, mask_of, with_mask
from keras_attn.layers.core.real_tokens import Packed, on_real_tokens, skips_padding
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.steps import GRIDS, SEQUENCE, STEP, Steps, refuse_grid
from keras_attn.ops import rules, target
from keras_attn.ops.attention import Attended, Operands, in_use
from keras_attn.ops.masks import all_of, clear_masked
from keras_attn.ops.tensors import Shape, Tensor, dtype_of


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

    A subclass supplies `_build`, `_project_memory` and `_read`.
    """

    weight_axes: tuple[Axes, ...] = (Axes("cross", keys="value", queries="query"),)

    head_axis: int | None = None
    """The size of the weights' axis of heads or groups, if they have one."""

    packs: ClassVar[bool] = False
    """Whether the layer can work on real tokens alone."""

    def build(
        self, query_shape: Shape, value_shape: Shape | None = None, key_shape: Shape | None = None
    ) -> None:
        self.query_width = checks.layout("query", query_shape, SEQUENCE, STEP)
        value_shape = first_given(value_shape, query_shape)
        self.value_width = checks.layout("value", value_shape, SEQUENCE, *GRIDS)
        self.key_width = checks.layout("key", first_given(key_shape, value_shape), SEQUENCE, *GRIDS)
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
        if packing:
            return self._attend_packed(query, value, key, packing=packing, training=training)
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
        if use_causal_mask and len(value.shape) > 3:
            refuse_grid("`use_causal_mask`")
        memories = self._memories(value, key, value_mask, key_mask)
        masked = attention_mask is not None or attention_bias is not None
        whole = masked or use_causal_mask or return_attention_scores
        if (
            self.packs
            and is_ours(self)
            and not whole
            and tuple(query.shape)[1:-1] not in ((), (1,))
        ):
            checks.same_axes("query", query.shape[:1], "value", value.shape[:1], "batch size")
            queries = self._as_memory("query", query, query_mask, self.query_width)
            if skips_padding(self, queries, memories[0]):
                call = functools.partial(self._attend_packed, training=training)
                return on_real_tokens(self, call, queries, memories)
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
        query = self._as_input("query", query, self.query_width, SEQUENCE, STEP)
        query_mask = checks.padding_mask("query_mask", query_mask, query)
        checks.same_axes("query", query.shape[:1], "value", prepared.value.shape[:1], "batch size")
        one_step = len(query.shape) == 2
        queries = 1 if one_step else query.shape[1]
        pairs = (query.shape[0], self.head_axis or 1, queries, prepared.key.shape[2])
        if training is None and self.seed_generator:
            training = inherited_training(query)
        reading = self._attend(
            query,
            prepared,
            position,
            query_mask=query_mask,
            given=given_rules(attention_mask, attention_bias, pairs, one_step),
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

    def _memories(
        self, value: Tensor, key: Tensor | None, value_mask: Any, key_mask: Any
    ) -> list[Steps]:
        """The value, and the key if there is one, each with the mask of both."""
        values = self._as_memory("value", value, value_mask, self.value_width)
        if values.grid:
            self._check_grid()
        if key is None:
            checks.tensor("value", value, self.key_width, SEQUENCE, *GRIDS)
            if key_mask is None:
                return [values]
        keys = self._as_memory("key", first_given(key, value), key_mask, self.key_width)
        shapes = (tuple(x.shape)[:-1] for x in (first_given(key, value), value))
        checks.same_axes("key", next(shapes), "value", next(shapes), "all but width")
        return [x._replace(mask=all_of(values.mask, keys.mask)) for x in (values, keys)]

    def _prepare(self, memories: list[Steps], *, may_be_hidden: bool) -> Prepared:
        """With `may_be_hidden`, an `attention_mask` may yet hide a key that holds NaN."""
        mask, tensors = memories[0].mask, [clear_masked(x.x, x.mask) for x in memories]
        if not may_be_hidden or target.current().export:
            return Prepared(*self._project_memory(tensors[-1], tensors[0], mask), mask)
        finite, spoilt = zip(*map(set_apart, tensors), strict=True)
        key, value = self._project_memory(finite[-1], finite[0], mask)
        return Prepared(key + ops.cast(spoilt[-1], dtype_of(key)), value + spoilt[0], mask)

    def _attend(
        self,
        query: Tensor,
        prepared: Prepared,
        position: int | Tensor | None,
        *,
        query_mask: Tensor | None = None,
        causal: bool = False,
        return_weights: bool = False,
        given: Sequence[Any] = (),
        seed: Tensor | None = None,
    ) -> Reading:
        """`attend` without checks or side effects, for loops. `given` is from `given_rules`."""
        one_step = len(query.shape) == 2
        if one_step:
            query = query[:, None]
            query_mask = None if query_mask is None else query_mask[:, None]
        (batch, queries, _), keys = ops.shape(query), ops.shape(prepared.key)[2]
        order = [rules.causal(queries, keys, keys - queries)] if causal else []
        asking = in_use(given[0].mask, None)[0] if given else None
        operands = Operands(
            clear_masked(query, all_of(query_mask, asking)),
            prepared.key,
            prepared.value,
            rules=(rules.Padding(query_mask, prepared.mask), *order, *given),
            seed=seed,
        )
        heads = [self.head_axis] if self.head_axis else []
        shape = (batch, *heads, *([] if one_step else [queries]), keys)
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

    def _attend_packed(self, *tokens: Tensor, packing: Packed, training: bool | None) -> Tensor:
        """The output of a layer that `packs`, from its packed query, value and any key."""
        raise NotImplementedError

    def _check_grid(self) -> None:
        """Refuse a grid of values if this layer needs a sequence of keys."""

    def _report(self, statistics: Tensor) -> None:
        """Receive the batch-first statistics of a sample, outside any loop."""
        raise NotImplementedError
