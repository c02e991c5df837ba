"""Additive attention."""

from typing import Any

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.core.scored import ScoredAttention
from keras_attn.layers.parts.scores import AdditiveScore


@register
class BahdanauAttention(ScoredAttention):
    """Scores `wᵀ tanh(W q + U k + b)` (Bahdanau, Cho and Bengio 2015, appendix A.1.2).

    `layer(query, value)` gives `(batch, queries, value width)`, and weights
    `(batch, queries, keys)`. The paper has no bias b.

    Args:
        units: The width of the hidden layer. None means the key's width.

    Example:
        >>> query, value = keras.Input((5, 8)), keras.Input((7, 12))
        >>> layer = keras_attn.BahdanauAttention(16)
        >>> context, weights = layer(query, value, return_attention_scores=True)
        >>> context.shape, weights.shape
        ((None, 5, 12), (None, 5, 7))
    """

    def __init__(self, units: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = checks.optional_size("units", units)
        self.scorer = AdditiveScore(self.units, dtype=self.dtype_policy, name="score")
