from typing import Any

from keras_attn.layers.core.query import QueryAttention
from keras_attn.layers.parts.scores import AdditiveScore


class BahdanauAttention(QueryAttention):
    """Additive attention (Bahdanau, Cho and Bengio 2015, appendix A.1.2).

    The score is `wᵀ tanh(W q + U k + b)`; the paper has no bias b. `layer(query, value)` gives
    `(batch, queries, value width)`, and weights `(batch, queries, keys)`.

    Args:
        units: The width of the hidden layer. None means the key's width.
        gate, alignment, dropout, seed, jit_compile, find_mask: As in `LuongAttention`.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

    Call arguments:
        query, value, key, mask, query_mask, value_mask, key_mask, attention_mask, attention_bias,
            use_causal_mask, position, return_attention_scores, packing: As in `LuongAttention`.

    Example:
        >>> keras_attn.BahdanauAttention(16)(keras.Input((5, 8)), keras.Input((7, 12))).shape
        (None, 5, 12)
    """

    def __init__(
        self,
        units: int | None,
        *,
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
        self.scorer = self._part(AdditiveScore, "score")
