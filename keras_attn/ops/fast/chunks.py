"""Additive scores for XLA on a CPU, in chunks whose hidden layer stays in the cache.

The gradient computes each chunk's tanh again, which is quicker than reading it from memory.
"""

import functools
from collections.abc import Callable

from keras import ops

from keras_attn.ops import backend, loops
from keras_attn.ops.fast.tiles import Grid
from keras_attn.ops.scores import additive_scores, mlp_output, mlp_scores
from keras_attn.ops.sizes import Size, even_parts
from keras_attn.ops.tensors import Tensor, Tensors, dtype_of, widen

_CHUNK_SIZE = 2**19
_QUERIES = 16


def additive_in_chunks(query: Tensor, key: Tensor, output_kernel: Tensor) -> Tensor:
    """`additive_scores` with one head, for lengths known at trace time."""
    wide = {"query": query[:, 0], "key": key[:, 0], "vector": output_kernel[:, 0]}
    forward, backward = (
        functools.partial(backend.run_shared, function, (_QUERIES, _CHUNK_SIZE), xla=True)
        for function in (_forward, _backward)
    )
    gradient = functools.partial(loops.quick_gradient, backward, _plainly)
    found = loops.with_gradient(forward, gradient, {name: widen(x) for name, x in wide.items()})
    return ops.cast(found["scores"], dtype_of(query))


def mlp_in_chunks(query: Tensor, key: Tensor, output_kernel: Tensor, output_bias: Tensor) -> Tensor:
    """`mlp_scores`, likewise."""
    return mlp_output(additive_in_chunks(query, key, output_kernel), output_bias)


IN_CHUNKS: dict[Callable, Callable] = {
    additive_scores: additive_in_chunks,
    mlp_scores: mlp_in_chunks,
}


def _plainly(whole: Tensors) -> Tensors:
    return _scores(0, 0, whole)


def _forward(sizes: tuple[int, int], whole: Tensors) -> Tensors:
    batch, queries, units = ops.shape(whole["query"])
    parts = even_parts(queries, sizes[0])
    grid = Grid(*even_parts(batch, sizes[1] // (parts[1] * whole["key"].shape[1] * units)), *parts)
    axes = {"query": "bq.", "key": "b..", "vector": "."}
    tiles = {name: grid.cut(whole[name], axes[name]) for name in axes}
    cells = loops.map_recomputing(_scores, tiles, grid.row_parts, grid.query_parts, _gradient)
    return {"scores": grid.join(cells["scores"])[:batch, :, :queries]}


def _backward(sizes: tuple[int, int], both: Tensors) -> Tensors:
    """XLA drops the forward pass, of which `_gradient` needs nothing."""
    whole = {name: x for name, x in both.items() if name != "scores"}
    return loops.taped(functools.partial(_forward, sizes), whole, {"scores": both["scores"]})


def _hidden(chunk: Tensors) -> Tensor:
    return ops.tanh(chunk["query"][:, :, None] + chunk["key"][:, None])


def _scores(row: Size, column: Size, chunk: Tensors) -> Tensors:
    return {"scores": ops.sum(_hidden(chunk) * chunk["vector"], axis=-1)[:, None]}


def _gradient(row: Size, column: Size, chunk: Tensors, _: Tensors, upstream: Tensors) -> Tensors:
    hidden, above = _hidden(chunk), upstream["scores"][:, 0]
    lines = ops.reshape(hidden, (-1, hidden.shape[-1]))
    # Written query by query, this is one loop for XLA, and twice as fast as a reduction.
    of_key = sum(
        above[:, i, :, None] * (1.0 - ops.square(hidden[:, i])) for i in range(hidden.shape[1])
    )
    of_query = ops.sum(above[..., None] * (1.0 - ops.square(hidden)), axis=2)
    return {
        "query": of_query * chunk["vector"],
        "key": of_key * chunk["vector"],
        "vector": ops.matmul(ops.reshape(above, (1, -1)), lines)[0],
    }
