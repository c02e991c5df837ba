import math
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.ops.tensors import Tensor

_STEPS_BEFORE_OPEN_DECAY = 1000


@register
class WarmupDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A learning rate that rises linearly to `peak`, then falls.

    Args:
        peak: The highest rate.
        warmup_steps: The step at which it is reached.
        total_steps: With it, the rate falls along a half cosine to 1% of `peak` at this step,
            and stays there. Without it, the rate falls as `1 / √step` from step 1,000.

    Example:
        >>> rate = keras_attn.WarmupDecay(peak=0.5, warmup_steps=100, total_steps=1000)
        >>> optimizer = keras.optimizers.Adam(rate)
        >>> round(float(rate(1000)), 3)
        0.005
    """

    def __init__(self, peak: float, warmup_steps: int, total_steps: int | None = None) -> None:
        self.peak = checks.positive("peak", peak)
        self.warmup_steps = checks.size("warmup_steps", warmup_steps)
        self.total_steps = checks.optional_size("total_steps", total_steps)

    def __call__(self, step: int | Tensor) -> Tensor:
        taken = ops.cast(step, "float32") + 1.0
        if self.total_steps is None:
            decay = ops.sqrt(max(self.warmup_steps, _STEPS_BEFORE_OPEN_DECAY) / taken)
        else:
            span = max(self.total_steps - self.warmup_steps, 1)
            progress = ops.clip((taken - self.warmup_steps) / span, 0.0, 1.0)
            decay = 0.01 + 0.99 * (1.0 + ops.cos(math.pi * progress)) / 2
        return self.peak * ops.minimum(ops.minimum(taken / self.warmup_steps, decay), 1.0)

    def get_config(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("peak", "warmup_steps", "total_steps")}


def plain_rate(optimizer: Any) -> float | None:
    """The learning rate, unless it is a schedule."""
    rate = getattr(optimizer, "inner_optimizer", optimizer).get_config().get("learning_rate")
    return rate if isinstance(rate, float) else None


def check_rate_can_be_set(optimizer: Any, callbacks: Any) -> None:
    """Refuse a callback that would fail on a schedule, perhaps many epochs from now."""
    setters = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)
    for callback in keras.tree.flatten(callbacks):
        if isinstance(callback, setters) and plain_rate(optimizer) is None:
            raise ValueError(
                f"`{type(callback).__name__}` sets the learning rate, but this optimizer's follows "
                "a schedule, as the default one's does. Leave the callback out, or compile with a "
                "plain rate, as in `model.compile(keras.optimizers.Adam(2e-3))`."
            )
