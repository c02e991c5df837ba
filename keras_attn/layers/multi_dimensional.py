"""Attention with a vector of scores for each pair."""

from typing import Any

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.core.score import CustomScore
from keras_attn.layers.core.scored import ScoredAttention
from keras_attn.layers.parts.scores import (
    AdditiveScore,
    BilinearScore,
    check_score,
    refuse_unused_units,
)


@register
class MultiDimensionalAttention(ScoredAttention):
    """Each of `groups` scores has its own softmax and weighs its own slice of the value.

    One group is ordinary attention, and one group for each feature is the token2token attention
    of Shen et al. 2018. `layer(query, value)` gives `(batch, queries, value width)`, and weights
    `(batch, groups, queries, keys)`.

    Args:
        groups: The number of scores for a pair. It must divide the value's width.
        score: "bilinear" is `qᵀ W_g k`; "additive" is `W₂ tanh(W q + U k + b)`. A `CustomScore`
            of your own gives `(batch, groups, queries, keys)`.
        units: The hidden width of "additive". None means the key's width.

    Example:
        >>> query, value = keras.Input((5, 8)), keras.Input((7, 12))
        >>> layer = keras_attn.MultiDimensionalAttention(groups=3)
        >>> context, weights = layer(query, value, return_attention_scores=True)
        >>> context.shape, weights.shape
        ((None, 5, 12), (None, 3, 5, 7))
    """

    def __init__(
        self,
        groups: int,
        score: str | CustomScore = "bilinear",
        *,
        units: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.groups = self.head_axis = checks.size("groups", groups)
        self.score = check_score(score, ("bilinear", "additive"))
        self.units = checks.optional_size("units", units)
        refuse_unused_units(score, units)
        common = {"groups": self.groups, "dtype": self.dtype_policy, "name": "score"}
        if isinstance(score, CustomScore):
            self.scorer = score
        elif score == "additive":
            self.scorer = AdditiveScore(self.units, **common)
        else:
            self.scorer = BilinearScore(**common)

    def _build(self) -> None:
        checks.divides("groups", self.groups, "the width of `value`", self.value_width)
        super()._build()
