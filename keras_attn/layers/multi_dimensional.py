from typing import Any

from keras_attn.layers.core import checks
from keras_attn.layers.core.query import QueryAttention
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.parts.scores import AdditiveScore, BilinearScore, CustomScore, set_score


class MultiDimensionalAttention(QueryAttention):
    """Each of `groups` scores has its own softmax and weighs its own slice of the value.

    With a group for each feature it is the token2token attention of Shen et al. 2018. The output
    is `(batch, queries, value width)`, and the weights `(batch, groups, queries, keys)`.

    Args:
        groups: The number of scores for a pair. It must divide the value's width.
        score: "bilinear" is `qᵀ W_g k`; "additive" is `W₂ tanh(W q + U k + b)`. A `CustomScore`
            of your own gives `(batch, groups, queries, keys)`.
        units: The hidden width of "additive". None means the key's width.
        gate, alignment, dropout, seed, jit_compile, find_mask: As in `LuongAttention`.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

    Call arguments:
        query, value, key, mask, query_mask, value_mask, key_mask, attention_mask, attention_bias,
            use_causal_mask, position, return_attention_scores, packing: As in `LuongAttention`.

    Example:
        >>> keras_attn.MultiDimensionalAttention(3)(keras.Input((5, 8)), keras.Input((7, 12))).shape
        (None, 5, 12)
    """

    weight_axes = (Axes("cross", keys="value", queries="query", rows="group"),)

    def __init__(
        self,
        groups: int,
        score: str | CustomScore = "bilinear",
        *,
        units: int | None = None,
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
        self.head_axis = self.groups
        set_score(self, score, {"bilinear": BilinearScore, "additive": AdditiveScore})

    def _build(self) -> None:
        checks.divides("groups", self.groups, "the width of `value`", self.value_width)
        super()._build()
