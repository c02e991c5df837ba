"""Score kernels: projected queries and keys in, `(batch, heads, queries, keys)` scores out."""

from keras import ops

from keras_attn.ops.tensors import Tensor, dtype_of, grouped_matmul, linear, widen


def dot_scores(query: Tensor, key: Tensor) -> Tensor:
    """`q · k`.

    Args:
        query: `(batch, heads, queries, width)`.
        key: `(batch, groups, keys, width)`; `groups` divides `heads`.
    """
    if dtype_of(query) == "float16":  # 256 * 256 already overflows it.
        query, key = widen(query), widen(key)
    return grouped_matmul(query, ops.transpose(key, (0, 1, 3, 2)))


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
    """The last step of `mlp_scores`."""
    return ops.log_sigmoid(widen(additive) + widen(bias))
