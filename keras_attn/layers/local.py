import functools
from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.query import QueryAttention
from keras_attn.layers.core.steps import refuse_grid
from keras_attn.layers.core.weighted import Projection
from keras_attn.layers.parts.scores import CustomScore, set_score
from keras_attn.ops.attention import Attended, Operands
from keras_attn.ops.masks import as_column, mask_or_ones, real_lengths, real_positions
from keras_attn.ops.rules import Bell, Patterned, Rule
from keras_attn.ops.tensors import Shape, Tensor, dtype_of, widen
from keras_attn.patterns import Window


class LocalAttention(QueryAttention):
    """Attention over a window of keys (Luong, Pham and Manning 2015, section 3.2).

    A query sees the real keys j with `|j - p| <= window`. `layer(query, value)` gives
    `(batch, queries, value width)`, and weights `(batch, queries, keys)`.

    Args:
        window: The half-width of the window, in real tokens.
        mode: Where the centre p lies, for query t in a row of S real keys.
            "monotonic": `p = min(t, S - 1)`.
            "predictive": `p = S sigmoid(wᵀ tanh(W q))`. The weights are multiplied by
            `exp(-(j - p)² / 2σ²)` with `σ = window / 2`, so they sum to less than 1.
        units: The width of the predictor's hidden layer, and the score's. None means the key's.
        score, max_length, gate, alignment, dropout, seed, jit_compile, find_mask, use_bias,
            kernel_*, bias_*, lora_*: As in `LuongAttention`.

    Call arguments:
        query, value, key, mask, query_mask, value_mask, key_mask, attention_mask, attention_bias,
            use_causal_mask, position, return_attention_scores, packing: As in `LuongAttention`.

    Example:
        >>> keras_attn.LocalAttention(window=2)(keras.Input((5, 8)), keras.Input((7, 12))).shape
        (None, 5, 12)
    """

    def __init__(
        self,
        window: int,
        score: str | CustomScore = "general",
        *,
        mode: str = "monotonic",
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
        checks.size("window", window)
        self.mode = checks.option("mode", mode, ("monotonic", "predictive"))
        set_score(self, score, uses_units=mode == "predictive")

    def _build(self) -> None:
        if self.mode == "predictive":
            units = self.units or self.key_width
            project = functools.partial(Projection, self, bias=None)
            self._hidden = project("predictor_kernel", (self.query_width, units))
            self._share = project("predictor_output", (units, 1), small=True)
        super()._build()

    def _read(
        self, operands: Operands, position: Any, weights_shape: Shape | None, masks: tuple = ()
    ) -> tuple[Tensor, Attended]:
        real = mask_or_ones(operands.padding.keys, operands.key, axis=2)
        lengths, keys = real_lengths(real)[:, None], real_positions(real)
        window = Window(self.window)
        own: tuple[Rule, ...]
        if self.mode == "predictive":
            hidden = ops.tanh(self._hidden(widen(operands.query)))
            share = ops.sigmoid(self._share(hidden))[..., 0]
            centres = ops.cast(lengths, dtype_of(share)) * share
            places = (ops.stop_gradient(centres),), (ops.cast(keys, dtype_of(share)),)
            own = Patterned(window, *places, "anywhere"), Bell(self.window / 2, centres, keys)
        else:
            steps = real_positions(mask_or_ones(operands.padding.queries, operands.query))
            if position is not None:
                steps = steps + as_column(checks.position("position", position, operands.query))
            own = (Patterned(window, (ops.minimum(steps, lengths - 1),), (keys,), "rising"),)
        return super()._read(operands._replace(rules=operands.rules + own), position, weights_shape)

    def _check_grid(self) -> None:
        refuse_grid("A `window`")
