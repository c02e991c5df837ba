"""Query layers that are a `Score` over values read as they are."""

from typing import Any, ClassVar

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import ConfigKeys
from keras_attn.layers.core.query import QueryAttention, refuse_grid
from keras_attn.layers.custom_score import CustomScore, as_parameters, try_score
from keras_attn.layers.parts.scores import Score
from keras_attn.ops.attention import Attended, Operands, Recipe
from keras_attn.ops.masks import mask_or_ones, real_positions
from keras_attn.ops.tensors import Tensor, linear, merge_heads, split_heads


class ScoredAttention(QueryAttention):
    """The context is a weighted sum of the values. A subclass sets `scorer`.

    Args:
        gate: Multiply the context by `sigmoid(wᵀ q + b)`, so that a query can choose to read
            little (Xu et al. 2015, section 4.2.1).
    """

    config_keys: ClassVar[ConfigKeys] = (*QueryAttention.config_keys, "gate")
    scorer: Score | CustomScore

    def __init__(self, *, gate: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gate = checks.flag("gate", gate)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if isinstance(self.scorer, CustomScore):
            config["score"] = keras.saving.serialize_keras_object(self.scorer)
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ScoredAttention":
        if isinstance(config.get("score"), dict):
            config = {**config, "score": keras.saving.deserialize_keras_object(config["score"])}
        return super().from_config(config)

    def _build(self) -> None:
        custom = isinstance(self.scorer, CustomScore)
        if not (custom and self.scorer.built):  # Layers may share a user's score.
            self.scorer.build((None, None, self.query_width), (None, None, self.key_width))
        if custom:
            try_score(self.scorer, self.query_width, self.key_width, self.head_axis or 1)
        if self.gate:
            self.gate_kernel = self._kernel("gate_kernel", self.query_width, 1)
            self.gate_bias = self._bias("gate_bias", 1)

    def _project_memory(
        self, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self.scorer.project_key(key, mask), split_heads(value, self.head_axis or 1)

    def _read(
        self, operands: Operands, position: int | Tensor | None, return_weights: bool
    ) -> tuple[Tensor, Attended]:
        query, key_mask = operands.query, operands.key_mask
        if self.scorer.max_keys is not None:
            key_mask = mask_or_ones(key_mask, operands.key, axis=2)
            key_mask = ops.logical_and(key_mask, real_positions(key_mask) < self.scorer.max_keys)
        projected = self.scorer.project_query(query)
        operands = operands._replace(
            query=projected,
            parameters=as_parameters(self.scorer.pairwise_parameters(), projected),
            key_mask=key_mask,
        )
        attended = self._run(self._recipe(), operands, return_weights)
        context = merge_heads(attended.context)
        if self.gate:
            context = context * ops.sigmoid(linear(query, self.gate_kernel, self.gate_bias))
        return context, attended

    def _recipe(self) -> Recipe:
        return Recipe(self.scorer.pairwise)

    def _check_grid(self) -> None:
        if self.scorer.max_keys is not None:
            refuse_grid('score="location"')
