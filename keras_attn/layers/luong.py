"""Global attention with a choice of score."""

from typing import Any

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.core.score import CustomScore
from keras_attn.layers.core.scored import ScoredAttention
from keras_attn.layers.parts.scores import luong_score, refuse_unused_units


@register
class LuongAttention(ScoredAttention):
    """Global attention (Luong, Pham and Manning 2015, section 3.1).

    `layer(query, value)` gives `(batch, queries, value width)`, and weights
    `(batch, queries, keys)`.

    Args:
        score: One of
            "dot": `q · k`, for a query and a key of the same width;
            "scaled_dot": `q · k / √width`;
            "general": `qᵀ W k`;
            "concat": `wᵀ tanh(W [q; k])`;
            "mlp": weights in proportion to `sigmoid(w₂ᵀ tanh(W₁ [q; k] + b₁) + b₂)`;
            "location": `(W q)_j` for the j-th real key;
            or a `CustomScore` of your own.
        units: The hidden width of "concat" and "mlp". None means the key's width.
        max_length: The number of positions that "location" scores; later keys get weight 0.

    Example:
        >>> query, value = keras.Input((5, 8)), keras.Input((7, 12))
        >>> layer = keras_attn.LuongAttention("general")
        >>> context, weights = layer(query, value, return_attention_scores=True)
        >>> context.shape, weights.shape
        ((None, 5, 12), (None, 5, 7))
    """

    def __init__(
        self,
        score: str | CustomScore = "general",
        *,
        units: int | None = None,
        max_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.score = score
        self.units = checks.optional_size("units", units)
        self.max_length = checks.optional_size("max_length", max_length)
        self.scorer = luong_score(score, self.units, self.max_length, self.dtype_policy)
        refuse_unused_units(score, units)
