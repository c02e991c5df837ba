import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.query import QueryAttention
from keras_attn.layers.parts.scores import CustomScore, set_score
from keras_attn.ops import alignment
from keras_attn.ops.tensors import Tensor

_ESTIMATORS = {"straight_through": alignment.straight_through, "reinforce": alignment.reinforce}
_samples: contextvars.ContextVar[list[Tensor]] = contextvars.ContextVar("samples")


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


class HardAttention(QueryAttention):
    """Attention that reads exactly one key, with one-hot weights (Xu et al. 2015, section 4.1).

    Training samples a key from the softmax, so `alignment` must stay that. Inference takes the best
    key. The output is `(batch, queries, value width)`, and the weights `(batch, queries, keys)`.

    Args:
        estimator: How a gradient gets past the sample.
            "straight_through" uses the softmax's gradient. It is biased, but works with `fit`.
            "reinforce" is unbiased, and needs the model wrapped in `keras_attn.Reinforce`.
        score, units, max_length, gate, alignment, dropout, seed, jit_compile, find_mask, use_bias,
            kernel_*, bias_*, lora_*: As in `LuongAttention`.

    Call arguments:
        query, value, key, mask, query_mask, value_mask, key_mask, attention_mask, attention_bias,
            use_causal_mask, position, return_attention_scores, packing: As in `LuongAttention`.

    Example:
        >>> keras_attn.HardAttention()(keras.Input((5, 8)), keras.Input((7, 12))).shape
        (None, 5, 12)
    """

    def __init__(
        self,
        score: str | CustomScore = "general",
        *,
        estimator: str = "straight_through",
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
        self.estimator = checks.option("estimator", estimator, _ESTIMATORS)
        if self.alignment != "softmax":
            raise ValueError(
                "`HardAttention` samples from a softmax, so it takes no other `alignment`. For "
                f"sparse weights use `LuongAttention`. Received: alignment={self.alignment!r}"
            )
        self._core.align = _ESTIMATORS[estimator]
        self.seed_generator: Any = self.seed_generator or keras.random.SeedGenerator(self.seed)

    def _report(self, statistics: Tensor) -> None:
        samples = _samples.get(None)
        if samples is None:
            raise ValueError(
                f"Layer '{self.name}' has estimator=\"reinforce\", so it learns only from each "
                "example's loss, which it cannot see. Train `keras_attn.Reinforce(model)`, or "
                'use estimator="straight_through".'
            )
        samples.append(ops.sum(statistics, axis=tuple(range(1, len(statistics.shape) - 1))))
