"""Additive scores for XLA on a CPU, in chunks of a few queries by a few keys.

Every call has the same shape, so one compilation serves all lengths, and a chunk in which no query
sees a key is never computed. The gradient computes each tanh again, which is quicker than reading
it from memory.
"""

import functools
from collections.abc import Callable

from keras import ops

from keras_attn.ops import graphs, loops, target
from keras_attn.ops.scores import additive_scores, mlp_output, mlp_scores
from keras_attn.ops.sizes import larger, pad_axis, parts_needed
from keras_attn.ops.tensors import Tensor, Tensors, dtype_of, shape_of, widen

_QUERIES, _KEYS = 16, 32
_CALL_SIZE = 2**21  # Numbers in the hidden layer of one call's chunks.


def additive_in_chunks(
    query: Tensor, key: Tensor, output_kernel: Tensor, *, wanted: Tensor | None
) -> Tensor:
    """`additive_scores` with one head. A score that is not `wanted` may be anything finite."""
    batch, _, queries, units = shape_of(query)
    keys = shape_of(key)[2]
    down, across = parts_needed(queries, _QUERIES), parts_needed(keys, _KEYS)
    grid = (batch, down, _QUERIES, across, _KEYS)
    cells = batch * down * across
    if wanted is None or target.current().compiled:
        live = ops.ones((cells,), "bool")
        chosen = ops.arange(cells, dtype="int32")
    else:
        wanted = ops.broadcast_to(wanted, (batch, 1, queries, keys))
        wanted = pad_axis(pad_axis(wanted, 2, down * _QUERIES), 3, across * _KEYS)
        live = ops.reshape(ops.any(ops.any(ops.reshape(wanted, grid), 2), 3), (-1,))
        chosen = ops.nonzero(live)[0]

    # The last call is filled up with the first chunk, whose result there is never read.
    at_once = max(_CALL_SIZE // (_QUERIES * _KEYS * units), 1)
    calls = parts_needed(shape_of(chosen)[0], at_once)
    by_call = ops.reshape(pad_axis(chosen, 0, calls * at_once), (calls, at_once))
    tensors = {
        "query": _cut(query, down, _QUERIES),
        "key": _cut(key, across, _KEYS),
        "vector": widen(output_kernel[:, 0]),
        "query_places": by_call // across,
        "key_places": by_call // (down * across) * across + by_call % across,
    }
    gradient = functools.partial(loops.quick_gradient, _backward, _plainly)
    scores = loops.with_gradient(_forward, gradient, tensors)["scores"]

    scores = ops.reshape(scores, (-1, _QUERIES, _KEYS))[: shape_of(chosen)[0]]
    numbers = ops.where(live, ops.cumsum(ops.cast(live, "int32")) - 1, shape_of(chosen)[0])
    scores = loops.move(scores, numbers, chosen)
    scores = ops.moveaxis(ops.reshape(scores, (batch, down, across, _QUERIES, _KEYS)), 3, 2)
    scores = ops.reshape(scores, (batch, 1, down * _QUERIES, across * _KEYS))
    return ops.cast(scores[:, :, :queries, :keys], dtype_of(query))


def mlp_in_chunks(
    query: Tensor, key: Tensor, output_kernel: Tensor, output_bias: Tensor, *, wanted: Tensor | None
) -> Tensor:
    return mlp_output(additive_in_chunks(query, key, output_kernel, wanted=wanted), output_bias)


IN_CHUNKS: dict[Callable, Callable] = {
    additive_scores: additive_in_chunks,
    mlp_scores: mlp_in_chunks,
}


def _cut(x: Tensor, parts: Tensor, size: int) -> Tensor:
    """`(batch, 1, steps, units)` to `(batch * parts, size, units)`, with one part at least."""
    x = pad_axis(pad_axis(widen(x), 2, parts * size), 0, larger(shape_of(x)[0], 1))
    return ops.reshape(x, (-1, size, x.shape[3]))


def _places(whole: Tensors) -> Tensors:
    return {name: whole[f"{name}_places"] for name in ("query", "key")}


def _chunks_at(places: Tensors, whole: Tensors) -> Tensors:
    chunks = {name: ops.take(whole[name], x, axis=0) for name, x in places.items()}
    return {**chunks, "vector": whole["vector"]}


def _plainly(whole: Tensors) -> Tensors:
    return _scores(None, _chunks_at(_places(whole), whole))


def _forward(whole: Tensors) -> Tensors:
    def call(_: tuple, places: Tensors) -> tuple[tuple, Tensors]:
        return (), graphs.shared(_scores, None, _chunks_at(places, whole), xla=True)

    return loops.scan(call, (), _places(whole), turns_at_once=4)[1]


def _backward(both: Tensors) -> Tensors:
    def call(totals: Tensors, turn: Tensors) -> tuple[Tensors, tuple]:
        places = {name: turn[name] for name in ("query", "key")}
        chunks = {**_chunks_at(places, both), "above": turn["above"]}
        found = graphs.shared(_gradient, None, chunks, xla=True)
        added = {name: loops.add_at(totals[name], x, found[name]) for name, x in places.items()}
        return {**added, "vector": totals["vector"] + found["vector"]}, ()

    zeros = {name: ops.zeros_like(both[name]) for name in ("query", "key", "vector")}
    return loops.scan(call, zeros, {**_places(both), "above": both["scores"]}, turns_at_once=4)[0]


def _hidden(chunks: Tensors) -> Tensor:
    return ops.tanh(ops.expand_dims(chunks["query"], -2) + ops.expand_dims(chunks["key"], -3))


def _scores(_: None, chunks: Tensors) -> Tensors:
    return {"scores": ops.sum(_hidden(chunks) * chunks["vector"], axis=-1)}


def _gradient(_: None, chunks: Tensors) -> Tensors:
    hidden, above = _hidden(chunks), chunks["above"]
    lines = ops.reshape(hidden, (-1, hidden.shape[-1]))
    # Written query by query, this is one loop for XLA, and twice as fast as a reduction.
    of_key = sum(
        above[:, i, :, None] * (1.0 - ops.square(hidden[:, i])) for i in range(hidden.shape[1])
    )
    of_query = ops.sum(above[..., None] * (1.0 - ops.square(hidden)), axis=2)
    return {
        "query": of_query * chunks["vector"],
        "key": of_key * chunks["vector"],
        "vector": ops.matmul(ops.reshape(above, (1, -1)), lines)[0],
    }
