"""The backend's own attention kernel, which on JAX is cuDNN's flash attention."""

from keras import ops

from keras_attn.ops import backend
from keras_attn.ops.attention import Attended, Core, Operands, Recipe, active_queries, visible_keys
from keras_attn.ops.masks import zero_masked
from keras_attn.ops.tensors import dtype_of


def suits_fused(operands: Operands) -> bool:
    """Whether there is such a kernel, and it takes these shapes."""
    if not backend.has_fused_attention(dtype_of(operands.value)):
        return False
    query, key, value = (x.shape for x in operands[:3])
    # cuDNN has no gradient through a mask at odd lengths.
    even = all(isinstance(n, int) and n > 0 and n % 2 == 0 for n in (query[2], key[2]))
    one_dtype = dtype_of(operands.query) == dtype_of(operands.value)
    return even and one_dtype and query[1] == key[1] and key == value


def attend_fused(_: Core, recipe: Recipe, operands: Operands) -> Attended:
    """`attend` by that kernel."""
    visible = visible_keys(operands)
    batch, heads, queries, _ = operands.query.shape
    active = active_queries(operands, visible, heads)
    keys, offset = operands.key.shape[2], operands.causal_offset
    unmasked = operands.key_mask is None and operands.attention_mask is None
    only_causal = unmasked and isinstance(offset, int) and offset == 0 and queries == keys
    mask = None
    if visible is not None and not only_causal:
        # A query that sees nothing sees everything here, to stay finite, and is zeroed below.
        mask = ops.logical_or(visible, ~ops.any(visible, axis=-1, keepdims=True))
        mask = ops.broadcast_to(mask, (batch, mask.shape[1], queries, keys))
    query, key, value = (ops.swapaxes(x, 1, 2) for x in operands[:3])
    context = ops.dot_product_attention(query, key, value, None, mask, 1.0, only_causal)
    return Attended(zero_masked(ops.swapaxes(context, 1, 2), active), active=active)
