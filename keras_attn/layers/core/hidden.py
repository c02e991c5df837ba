"""A user's `attention_mask` and `attention_bias` as rules, and NaN behind them.

A weight of 0 does not cancel a NaN, and one that reaches a projection spoils its gradient.
"""

from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.steps import Steps
from keras_attn.ops.attention import in_use
from keras_attn.ops.masks import zero_unless
from keras_attn.ops.rules import Added, Allowed, Rule
from keras_attn.ops.tensors import Shape, Tensor, dtype_of


def given_rules(mask: Any, bias: Any, pairs: Shape, one_step: bool = False) -> list[Rule]:
    """The rules for scores of the shape `pairs`. If there is any, the first is an `Allowed`."""
    mask, bias = checks.pairwise(mask, bias, pairs, one_step)
    return [kind(x) for kind, x in ((Allowed, mask), (Added, bias)) if x is not None]


def over_itself(steps: Steps, mask: Any, bias: Any, heads: int) -> tuple[Tensor, list[Rule]]:
    """A self-attention's inputs and rules. In a step that none may see, NaN and ±inf become 0."""
    batch, length, _ = steps.x.shape
    rules: list[Any] = given_rules(mask, bias, (batch, heads, length, length))
    if not rules:
        return steps.x, rules
    seen = ops.expand_dims(in_use(rules[0].mask, steps.mask)[1], -1)
    return zero_unless(ops.logical_or(seen, ops.isfinite(steps.x)), steps.x), rules


def set_apart(x: Tensor) -> tuple[Tensor, Tensor]:
    """`(batch, keys, width)` made finite, and for each key 0, or NaN if it was not.

    That is added after the projection, where a mask that is not known yet can still clear it.
    """
    finite = ops.isfinite(x)
    spoilt = ops.where(ops.all(finite, axis=-1), 0.0, float("nan"))
    return zero_unless(finite, x), ops.cast(ops.expand_dims(spoilt, (1, 3)), dtype_of(x))
