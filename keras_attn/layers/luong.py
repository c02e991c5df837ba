from typing import Any

from keras_attn.layers.core.query import QueryAttention
from keras_attn.layers.parts.scores import CustomScore, set_score


class LuongAttention(QueryAttention):
    """Global attention with a choice of score (Luong, Pham and Manning 2015, section 3.1).

    `layer(query, value)` is `(batch, queries, value width)`, with weights `(batch, queries, keys)`.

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
        gate: Multiply the context by `sigmoid(wᵀ q + b)`, so that a query can choose to read
            little (Xu et al. 2015, section 4.2.1).
        alignment: "softmax"; or "sparsemax" or "entmax15", whose weights have exact zeros.
        dropout: The share of attention weights dropped in training.
        seed: Seeds dropout and sampling. None follows `keras.utils.set_random_seed`.
        jit_compile: Whether XLA compiles the scores, softmax and weighted sum. "auto" does on a
            GPU, and on a CPU where that is faster, but never in an export.
        find_mask: Look for a mask that an earlier step dropped. False if there is no padding.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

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
        position: For monotonic local attention, the first query's index: one, or `(batch,)`.
        return_attention_scores: Return `(output, weights)`.
        packing: Given only by a block that has left the padding out, to its cross-attention.

    Example:
        >>> keras_attn.LuongAttention("general")(keras.Input((5, 8)), keras.Input((7, 12))).shape
        (None, 5, 12)
    """

    def __init__(
        self,
        score: str | CustomScore = "general",
        *,
        units: int | None = None,
        max_length: int | None = None,
        gate: bool = False,
        alignment: str = "softmax",
        dropout: float = 0.0,
        seed: int | None = None,
        jit_compile: bool | str = "auto",
        find_mask: bool = True,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**locals())
        set_score(self, score)
