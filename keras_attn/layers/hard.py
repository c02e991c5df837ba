"""Attention that reads exactly one key."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.core.score import CustomScore
from keras_attn.layers.luong import LuongAttention
from keras_attn.ops import alignment
from keras_attn.ops.attention import Recipe
from keras_attn.ops.tensors import Tensor

_ESTIMATORS = {"straight_through": alignment.straight_through, "reinforce": alignment.reinforce}
_samples: contextvars.ContextVar[list[Tensor] | None] = contextvars.ContextVar(
    "reinforce_samples", default=None
)


@contextlib.contextmanager
def collect_samples() -> Iterator[list[Tensor]]:
    """Gather a `(batch, 2)` tensor from each REINFORCE layer called in training inside the block.

    Its columns are the log probability of the row's choices and the sum of their entropies.
    """
    samples: list[Tensor] = []
    token = _samples.set(samples)
    try:
        yield samples
    finally:
        _samples.reset(token)


@register
class HardAttention(LuongAttention):
    """Hard attention (Xu et al. 2015, section 4.1). The weights are one-hot.

    Training samples a key from the softmax, and inference takes the best one. `layer(query, value)`
    gives `(batch, queries, value width)`, and weights `(batch, queries, keys)`. `alignment` must
    stay "softmax".

    Args:
        estimator: How a gradient gets past the sample.
            "straight_through" uses the softmax's gradient. It is biased, but works with `fit`.
            "reinforce" is unbiased, and needs the model wrapped in `keras_attn.Reinforce`.

    Example:
        >>> query, value = keras.Input((5, 8)), keras.Input((7, 12))
        >>> layer = keras_attn.HardAttention()
        >>> context, weights = layer(query, value, return_attention_scores=True)
        >>> context.shape, weights.shape
        ((None, 5, 12), (None, 5, 7))
    """

    samples = True

    def __init__(
        self,
        score: str | CustomScore = "general",
        *,
        estimator: str = "straight_through",
        **kwargs: Any,
    ) -> None:
        super().__init__(score, **kwargs)
        self.estimator = checks.option("estimator", estimator, _ESTIMATORS)
        if self.alignment != "softmax":
            raise ValueError(
                "`HardAttention` samples from a softmax, so it takes no other `alignment`. For "
                f"sparse weights use `LuongAttention`. Received: alignment={self.alignment!r}"
            )

    def _recipe(self, **choices: Any) -> Recipe:
        return super()._recipe(align=_ESTIMATORS[self.estimator])

    def _report(self, statistics: Tensor) -> None:
        samples = _samples.get()
        if samples is None:
            raise ValueError(
                f"Layer '{self.name}' has estimator=\"reinforce\", so it learns only from each "
                "example's loss, which it cannot see. Train `keras_attn.Reinforce(model)`, or "
                'use estimator="straight_through".'
            )
        samples.append(ops.sum(statistics, axis=tuple(range(1, len(statistics.shape) - 1))))
