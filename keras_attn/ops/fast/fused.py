"""Attention by the backend's own kernel, with masks in the forms that keep its memory linear."""

from keras import ops

from keras_attn.ops import backend
from keras_attn.ops.attention import (
    Attended,
    Core,
    Operands,
    Recipe,
    active_queries,
    attend,
    visible_keys,
)
from keras_attn.ops.fast.kernels import has_kernel, run_kernel, with_second_derivatives
from keras_attn.ops.masks import clear_masked, real_lengths, zero_masked
from keras_attn.ops.tensors import Tensor, dtype_of


def suits_fused(recipe: Recipe, operands: Operands, *, long: bool) -> bool:
    """Whether the kernel really runs on these. At `long` lengths it gets no mask of pairs."""
    query, key, value = operands[:3]
    if not has_kernel(query) or len({(dtype_of(x), x.shape[3]) for x in (query, key, value)}) > 1:
        return False
    lengths = query.shape[2], key.shape[2]
    if query.shape[0] == 0 or min(lengths) < 2:
        return False
    if recipe.window is not None:
        return backend.on("jax") and recipe.centred_on_self and _is_causal_over_itself(operands)
    if not _needs_pairs(operands):
        return True
    # cuDNN has no gradient through such a mask at odd lengths.
    return not long and (backend.on("torch") or all(n % 2 == 0 for n in lengths))


def attend_fused(_: Core, recipe: Recipe, operands: Operands) -> Attended:
    """`attend` by that kernel."""
    if _is_causal_over_itself(operands):
        visible, context = None, _causal(operands, recipe.window)
    else:
        visible = visible_keys(operands)
        context = _masked(operands, visible)
    active = active_queries(operands, visible, operands.query.shape[1])

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(recipe, operands._replace(query=query, key=key, value=value)).context

    context = with_second_derivatives(zero_masked(context, active), plain, *operands[:3])
    return Attended(context, active=active)


def _is_causal_over_itself(operands: Operands) -> bool:
    """Whether each real query sees the real keys up to its own place, and nothing else."""
    return (
        isinstance(operands.causal_offset, int)
        and operands.causal_offset == 0
        and operands.query.shape[2] == operands.key.shape[2]
        and operands.query_mask is operands.key_mask
        and operands.attention_mask is None
    )


def _needs_pairs(operands: Operands) -> bool:
    by_key = operands.causal_offset is None and operands.attention_mask is None
    return not (by_key or _is_causal_over_itself(operands))


def _causal(operands: Operands, window: int | None) -> Tensor:
    if operands.key_mask is None:
        return run_kernel(*operands[:3], causal=True, window=window)
    # Once the padding is at the end, no real query reaches it.
    order = _real_first(operands.key_mask)
    context = run_kernel(*(_take(x, order) for x in operands[:3]), causal=True, window=window)
    return _take(context, ops.argsort(order, axis=1))


def _masked(operands: Operands, visible: Tensor | None) -> Tensor:
    """A query that sees nothing is shown something here, to stay finite, and is zeroed later."""
    if visible is None:
        return run_kernel(*operands[:3])
    if backend.on("torch") or _needs_pairs(operands):
        shown = ops.logical_or(visible, ~ops.any(visible, axis=-1, keepdims=True))
        return run_kernel(*operands[:3], mask=shown)
    real, order = ops.expand_dims(operands.key_mask, 1), _real_first(operands.key_mask)
    # Clearing also drops whatever cuDNN leaves in the gradients past a row's length.
    key, value = (_take(clear_masked(x, real), order) for x in operands[1:3])
    lengths = ops.maximum(real_lengths(operands.key_mask), 1)
    return run_kernel(operands.query, key, value, key_lengths=lengths)


def _real_first(mask: Tensor) -> Tensor:
    steps = mask.shape[1]
    return ops.argsort(ops.arange(steps, dtype="int32") + steps * ops.cast(~mask, "int32"), axis=1)


def _take(x: Tensor, order: Tensor) -> Tensor:
    return ops.take_along_axis(x, ops.expand_dims(order, (1, 3)), axis=2)
