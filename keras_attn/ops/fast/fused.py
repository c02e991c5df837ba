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
from keras_attn.ops.masks import clear_masked, real_first, real_lengths, zero_masked
from keras_attn.ops.rules import Allowed, Padding, Patterned, Rule
from keras_attn.ops.tensors import Tensor, dtype_of
from keras_attn.patterns import Window


def suits_fused(operands: Operands, *, long: bool) -> bool:
    """Whether the kernel really runs on these. At `long` lengths it gets no mask of pairs."""
    query, key, value = operands[:3]
    if not has_kernel(query) or len({(dtype_of(x), x.shape[3]) for x in (query, key, value)}) > 1:
        return False
    lengths = query.shape[2], key.shape[2]
    if query.shape[0] == 0 or min(lengths) < 2:
        return False
    if not all(isinstance(rule, Allowed) or rule.is_causal for rule in _rules(operands)):
        return backend.on("jax") and _is_causal_over_itself(operands)
    if not _needs_pairs(operands):
        return True
    # cuDNN has no gradient through such a mask at odd lengths.
    return not long and (backend.on("torch") or all(n % 2 == 0 for n in lengths))


def attend_fused(rest: Core, recipe: Recipe, operands: Operands) -> Attended:
    """`attend` by that kernel, or by the other paths if cuDNN is missing or too old for it."""
    visible = None if _is_causal_over_itself(operands) else visible_keys(operands)
    try:
        context = (
            _causal(operands) if _is_causal_over_itself(operands) else _masked(operands, visible)
        )
    except (RuntimeError, NotImplementedError):
        if not backend.on("jax"):
            raise
        return rest(recipe, operands)
    active = active_queries(operands, visible, operands.query.shape[1])

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(recipe, operands._replace(query=query, key=key, value=value)).context

    context = with_second_derivatives(zero_masked(context, active), plain, *operands[:3])
    return Attended(context, active=active)


def _rules(operands: Operands) -> list[Rule]:
    return [rule for rule in operands.rules if not isinstance(rule, Padding)]


def _is_causal_over_itself(operands: Operands) -> bool:
    """Whether each real query sees the real keys up to its own place, in any window."""

    def fits(rule: Rule) -> bool:
        if not isinstance(rule, Patterned) or rule.queries is not rule.keys:
            return False
        band = rule.band()
        return rule.is_causal or (band is not None and rule.pattern == Window(band.radius))

    rules, padding = _rules(operands), operands.padding
    is_causal = any(rule.is_causal for rule in rules)
    return is_causal and all(map(fits, rules)) and padding.queries is padding.keys


def _needs_pairs(operands: Operands) -> bool:
    return bool(_rules(operands)) and not _is_causal_over_itself(operands)


def _causal(operands: Operands) -> Tensor:
    window = min((band.radius for rule in operands.rules if (band := rule.band())), default=None)
    if operands.padding.keys is None:
        return run_kernel(*operands[:3], causal=True, window=window)
    # Once the padding is at the end, no real query reaches it.
    order = real_first(operands.padding.keys)
    context = run_kernel(*(_take(x, order) for x in operands[:3]), causal=True, window=window)
    return _take(context, ops.argsort(order, axis=1))


def _masked(operands: Operands, visible: Tensor | None) -> Tensor:
    """A query that sees nothing is shown something here, to stay finite, and is zeroed later."""
    if visible is None:
        return run_kernel(*operands[:3])
    if backend.on("torch") or _needs_pairs(operands):
        shown = ops.logical_or(visible, ~ops.any(visible, axis=-1, keepdims=True))
        return run_kernel(*operands[:3], mask=shown)
    real, order = ops.expand_dims(operands.padding.keys, 1), real_first(operands.padding.keys)
    # Clearing also drops whatever cuDNN leaves in the gradients past a row's length.
    key, value = (_take(clear_masked(x, real), order) for x in operands[1:3])
    lengths = ops.maximum(real_lengths(operands.padding.keys), 1)
    return run_kernel(operands.query, key, value, key_lengths=lengths)


def _take(x: Tensor, order: Tensor) -> Tensor:
    return ops.take_along_axis(x, ops.expand_dims(order, (1, 3)), axis=2)
