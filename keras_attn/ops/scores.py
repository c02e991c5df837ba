"""Score kernels: projected queries and keys in, `(batch, heads, queries, keys)` scores out."""

from keras import ops

from keras_attn.ops import target
from keras_attn.ops.tensors import Tensor, dtype_of, grouped_matmul, linear, widen


def dot_scores(query: Tensor, key: Tensor) -> Tensor:
    """`q · k`.

    Args:
        query: `(batch, heads, queries, width)`.
        key: `(batch, groups, keys, width)`; `groups` divides `heads`.
    """
    turned = ops.transpose(key, (0, 1, 3, 2))
    if dtype_of(query) != "float16":
        return grouped_matmul(query, turned)
    if not target.current().is_xla_on_gpu:  # 256 * 256 already overflows float16.
        return grouped_matmul(widen(query), widen(turned))
    # A GPU's tensor cores need it, so a query whose scores might overflow is shrunk for them.
    query_size, key_size = (ops.abs(widen(ops.stop_gradient(x))) for x in (query, key))
    largest = ops.max(key_size, (1, 2, 3), keepdims=True, initial=0.0)
    factor = ops.maximum(ops.sum(query_size, -1, keepdims=True) * largest / 2**15, 1.0)
    return widen(grouped_matmul(ops.cast(widen(query) / factor, "float16"), turned)) * factor


def additive_scores(query: Tensor, key: Tensor, output_kernel: Tensor) -> Tensor:
    """`tanh(q + k) @ output_kernel`, whose columns become the heads.

    Args:
        query: `(batch, 1, queries, units)`.
        key: `(batch, 1, keys, units)`.
        output_kernel: `(units, heads)`.
    """
    hidden = ops.tanh(ops.transpose(query, (0, 2, 1, 3)) + key)
    return ops.transpose(linear(hidden, output_kernel), (0, 3, 1, 2))


def mlp_scores(query: Tensor, key: Tensor, output_kernel: Tensor, output_bias: Tensor) -> Tensor:
    """`log σ` of an additive score, so that the softmax gives `σ_j / Σ σ`."""
    return mlp_output(additive_scores(query, key, output_kernel), output_bias)


def mlp_output(additive: Tensor, bias: Tensor) -> Tensor:
    return ops.log_sigmoid(widen(additive) + widen(bias))
