"""Query layers that are a score over values read as they are."""

import dataclasses
from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.projection import Projection
from keras_attn.layers.core.query import QueryAttention
from keras_attn.layers.core.score import CustomScore
from keras_attn.layers.core.steps import refuse_grid
from keras_attn.ops.attention import Attended, Operands, Recipe
from keras_attn.ops.masks import mask_or_ones, real_positions
from keras_attn.ops.tensors import Shape, Tensor, merge_heads, split_heads


class ScoredAttention(QueryAttention):
    """The context is a weighted sum of the values. A subclass sets `scorer`."""

    scorer: CustomScore

    def __init__(self, *, gate: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gate = checks.flag("gate", gate)

    def _build(self) -> None:
        self.scorer.build_for(self.query_width, self.key_width, self.head_axis or 1)
        if self.gate:
            self._gate = Projection(self, "gate_kernel", (self.query_width, 1), small=True)

    def _project_memory(
        self, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self.scorer.project_key(key, mask), split_heads(value, self.head_axis or 1)

    def _read(
        self, operands: Operands, position: int | Tensor | None, weights_shape: Shape | None
    ) -> tuple[Tensor, Attended]:
        query = operands.query
        if self.scorer.max_keys is not None:
            real = mask_or_ones(operands.padding.keys, operands.key, axis=2)
            operands = operands.with_key_mask(
                ops.logical_and(real, real_positions(real) < self.scorer.max_keys)
            )
        operands = operands._replace(
            query=self.scorer.project_query(query), parameters=self.scorer.core_parameters()
        )
        attended = self._run(self._recipe(), operands, weights_shape)
        context = merge_heads(attended.context)
        if self.gate:
            context = context * ops.sigmoid(self._gate(query))
        return context, attended

    def _recipe(self) -> Recipe:
        return dataclasses.replace(super()._recipe(), score=self.scorer.pairwise)

    def _check_grid(self) -> None:
        if self.scorer.max_keys is not None:
            refuse_grid('score="location"')
