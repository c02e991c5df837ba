"""Attention for a loop whose gradient scores again: the context is divided, not each weight.

With each query's top score and total kept, the second time takes one pass over the pairs.
"""

from keras import ops

from keras_attn.ops.alignment import HIDDEN
from keras_attn.ops.attention import Attended, Core, Operands, Recipe, score, visible_keys
from keras_attn.ops.backend import apart
from keras_attn.ops.kept import keep
from keras_attn.ops.masks import all_of, zero_masked
from keras_attn.ops.noise import drop
from keras_attn.ops.tensors import grouped_matmul


def attend_dividing_late(_: Core, recipe: Recipe, operands: Operands) -> Attended:
    """`attend` for a plain recipe in float32 and rules with no factor, under TensorFlow's XLA."""
    visible = visible_keys(operands)
    scores = score(recipe, operands, visible)
    if visible is not None:
        scores = scores + apart(ops.where(visible, 0.0, HIDDEN))
    top = keep(ops.max(ops.stop_gradient(scores), -1, keepdims=True, initial=HIDDEN))
    shares = ops.exp(scores - apart(top))
    total = keep(ops.sum(shares, -1, keepdims=True))
    context = keep(grouped_matmul(drop(shares, recipe.dropout, operands.seed), operands.value))
    real = operands.padding.queries
    active = all_of(top[..., 0] > HIDDEN, None if real is None else ops.expand_dims(real, 1))
    return Attended(zero_masked(context / ops.maximum(total, 0.5), active), active=active)
