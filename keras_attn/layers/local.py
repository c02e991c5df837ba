"""Attention over a window of keys."""

from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.core.projection import Projection
from keras_attn.layers.core.score import CustomScore
from keras_attn.layers.core.scored import ScoredAttention
from keras_attn.layers.core.steps import refuse_grid
from keras_attn.layers.parts.scores import luong_score, refuse_unused_units
from keras_attn.ops.attention import Attended, Operands, Recipe
from keras_attn.ops.masks import as_column, mask_or_ones, real_lengths, real_positions
from keras_attn.ops.tensors import Shape, Tensor, dtype_of, widen


@register
class LocalAttention(ScoredAttention):
    """Local attention (Luong, Pham and Manning 2015, section 3.2).

    A query sees the real keys j with `|j - p| <= window`. `layer(query, value)` gives
    `(batch, queries, value width)`, and weights `(batch, queries, keys)`.

    Args:
        window: The half-width of the window, in real tokens.
        score: As in `LuongAttention`.
        mode: Where the centre p lies, for query t in a row of S real keys.
            "monotonic": `p = min(t, S - 1)`.
            "predictive": `p = S sigmoid(wᵀ tanh(W q))`. The weights are multiplied by
            `exp(-(j - p)² / 2σ²)` with `σ = window / 2`, so they sum to less than 1.
        units: The hidden width of the predictor, and of a score that has a hidden layer.
            None means the key's width.
        max_length: As in `LuongAttention`.

    Example:
        >>> query, value = keras.Input((5, 8)), keras.Input((7, 12))
        >>> layer = keras_attn.LocalAttention(window=2)
        >>> context, weights = layer(query, value, return_attention_scores=True)
        >>> context.shape, weights.shape
        ((None, 5, 12), (None, 5, 7))
    """

    def __init__(
        self,
        window: int,
        score: str | CustomScore = "general",
        *,
        mode: str = "monotonic",
        units: int | None = None,
        max_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.window = checks.size("window", window)
        self.score = score
        self.mode = checks.option("mode", mode, ("monotonic", "predictive"))
        self.units = checks.optional_size("units", units)
        self.max_length = checks.optional_size("max_length", max_length)
        self.scorer = luong_score(score, self.units, self.max_length, self.dtype_policy)
        if mode == "monotonic":
            refuse_unused_units(score, units)

    def _build(self) -> None:
        if self.mode == "predictive":
            units = self.units or self.key_width
            shape = (self.query_width, units)
            self._predictor_hidden = Projection(self, "predictor_kernel", shape, bias=None)
            self._predictor_share = Projection(
                self, "predictor_output", (units, 1), bias=None, small=True
            )
        super()._build()

    def _read(
        self, operands: Operands, position: int | Tensor | None, weights_shape: Shape | None
    ) -> tuple[Tensor, Attended]:
        lengths = real_lengths(mask_or_ones(operands.key_mask, operands.key, axis=2))[:, None]
        if self.mode == "predictive":
            hidden = ops.tanh(self._predictor_hidden(widen(operands.query)))
            share = ops.sigmoid(self._predictor_share(hidden))[..., 0]
            centres = ops.cast(lengths, dtype_of(share)) * share
        else:
            steps = real_positions(mask_or_ones(operands.query_mask, operands.query))
            if position is not None:
                steps = steps + as_column(checks.position("position", position, operands.query))
            centres = ops.minimum(steps, lengths - 1)
        return super()._read(operands._replace(centres=centres), position, weights_shape)

    def _recipe(self, **choices: Any) -> Recipe:
        predicts = self.mode == "predictive"
        return super()._recipe(window=self.window, ordered=not predicts, gaussian=predicts)

    def _check_grid(self) -> None:
        refuse_grid("A `window`")
