"""Causal flash attention (Dao et al. 2022) for XLA on a CPU, in tiles that fit a core's cache.

A running maximum and total let the softmax take the keys a tile at a time, and tiles above
the diagonal are never computed. Each head is one call, so that two cores can work apart.
"""

from collections.abc import Callable

import keras
from keras import ops

from keras_attn.ops import graphs, loops
from keras_attn.ops.alignment import HIDDEN
from keras_attn.ops.attention import Attended, Core, Operands, Recipe, attend
from keras_attn.ops.masks import mask_or_ones
from keras_attn.ops.sizes import Size, even_parts, pad_axis
from keras_attn.ops.tensors import Tensor, Tensors, dtype_of

_SIDE = 256


def suits_flash(operands: Operands) -> bool:
    """Whether this is causal attention in float32, at lengths known when tracing."""
    query, key, value = operands[:3]
    known = operands.causal_offset is not None and None not in (query.shape[2], key.shape[2])
    return known and key.shape[1] == value.shape[1] and dtype_of(value) == "float32"


def attend_flash(_: Core, recipe: Recipe, operands: Operands) -> Attended:
    """`attend`, where `suits_flash`."""
    batch, heads, queries, _ = ops.shape(operands.query)
    groups = operands.key.shape[1]

    def tiled(x: Tensor) -> Tensor:
        """From heads to `(batch * groups, heads of a group, parts, side, width)`."""
        _, _, steps, width = x.shape
        parts, side = even_parts(steps, _SIDE)
        shape = (batch * groups, x.shape[1] // groups, parts, side, width)
        return ops.reshape(pad_axis(x, 2, parts * side), shape)

    def tiled_mask(mask: Tensor | None, x: Tensor) -> Tensor:
        mask = ops.expand_dims(mask_or_ones(mask, x, axis=2), (1, 3))
        return tiled(ops.broadcast_to(mask, (batch, groups, x.shape[2], 1)))

    tiles = {
        **{name: tiled(getattr(operands, name)) for name in ("query", "key", "value")},
        "query_mask": tiled_mask(operands.query_mask, operands.query),
        "key_mask": tiled_mask(operands.key_mask, operands.key),
        "offset": ops.reshape(ops.cast(operands.causal_offset, "int32"), (1, 1)),
    }

    def forward(row: Size, column: Size, head: Tensors) -> Tensors:
        return graphs.shared(_forward, None, head, xla=True)

    def backward(
        row: Size, column: Size, head: Tensors, result: Tensors, above: Tensors
    ) -> Tensors:
        def quickly(both: Tensors) -> Tensors:
            known = {
                **both,
                "above": both["context"],
                **keras.tree.map_structure(ops.stop_gradient, result),
            }
            return graphs.shared(_backward, None, known, xla=True)

        return loops.quick_gradient(quickly, _plainly, head, {"context": above["context"]})

    def joined(x: Tensor) -> Tensor:
        _, parts, side, width = x.shape
        return ops.reshape(x, (batch, heads, parts * side, width))[:, :, :queries]

    found = loops.map_recomputing(forward, tiles, batch * groups, heads // groups, backward)
    all_see = operands.query_mask is None and operands.key_mask is None
    all_see = all_see and isinstance(operands.causal_offset, int) and operands.causal_offset >= 0
    active = None if all_see else joined(found["log_total"])[..., 0] < -HIDDEN
    return Attended(joined(found["context"]), active=active)


def _plainly(head: Tensors) -> Tensors:
    whole = {
        x: ops.reshape(head[x], (1, 1, -1, head[x].shape[2])) for x in ("query", "key", "value")
    }
    masks = {name: ops.reshape(head[name], (1, -1)) for name in ("query_mask", "key_mask")}
    context = attend(Recipe(), Operands(**whole, **masks, causal_offset=head["offset"])).context
    return {"context": ops.reshape(context, (*head["query"].shape[:2], -1))}


def _forward(_: None, head: Tensors) -> Tensors:
    """The context, and the logarithm of each softmax's total, huge for a query that is idle."""
    parts, side, _ = head["query"].shape
    column, nothing = ops.zeros((side, 1)), ops.zeros((side, head["value"].shape[2]))

    def add_queries(i: Tensor, results: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        def add_keys(j: Tensor, running: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            before, total, context = running
            scores = _scores(head, i, j)
            top = ops.maximum(before, ops.max(scores, axis=1, keepdims=True))
            shares, fading = ops.exp(scores - top), ops.exp(before - top)
            total = total * fading + ops.sum(shares, axis=1, keepdims=True)
            return top, total, context * fading + ops.matmul(shares, head["value"][j])

        top, total, context = _over_visible_keys(
            head, i, add_keys, (column + HIDDEN, column, nothing)
        )
        active = ops.logical_and(top > HIDDEN, head["query_mask"][i])
        return (
            _put(results[0], i, ops.where(active, context / total, 0.0)),
            _put(results[1], i, ops.where(active, top + ops.log(total), -HIDDEN)),
        )

    empty = tuple(ops.zeros((parts, *x.shape)) for x in (nothing, column))
    return dict(zip(("context", "log_total"), _repeat(parts, add_queries, empty), strict=True))


def _backward(_: None, head: Tensors) -> Tensors:
    query, key, value, above = (head[name] for name in ("query", "key", "value", "above"))
    means = ops.sum(above * head["context"], axis=2, keepdims=True)

    def add_queries(i: Tensor, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        def add_keys(j: Tensor, running: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            of_query, of_keys, of_values = running
            weights = ops.exp(_scores(head, i, j) - head["log_total"][i])
            of_scores = weights * (ops.matmul(above[i], ops.transpose(value[j])) - means[i])
            return (
                of_query + ops.matmul(of_scores, key[j]),
                _put(of_keys, j, of_keys[j] + ops.matmul(ops.transpose(of_scores), query[i])),
                _put(of_values, j, of_values[j] + ops.matmul(ops.transpose(weights), above[i])),
            )

        first = (ops.zeros(query.shape[1:]), *gradients[1:])
        of_query, *others = _over_visible_keys(head, i, add_keys, first)
        return _put(gradients[0], i, of_query), *others

    found = _repeat(query.shape[0], add_queries, tuple(map(ops.zeros_like, (query, key, value))))
    return dict(zip(("query", "key", "value"), found, strict=True))


def _scores(head: Tensors, i: Tensor, j: Tensor) -> Tensor:
    query, key = head["query"][i], head["key"][j]
    rows, columns = (ops.arange(x.shape[0]) + n * x.shape[0] for x, n in ((query, i), (key, j)))
    visible = ops.logical_and(columns <= rows[:, None] + head["offset"], head["key_mask"][j][:, 0])
    return ops.where(visible, ops.matmul(query, ops.transpose(key)), HIDDEN)


def _over_visible_keys(head: Tensors, i: Tensor, step: Callable, first: tuple) -> tuple:
    parts, side, _ = head["key"].shape
    last_key = (i + 1) * head["query"].shape[1] - 1 + head["offset"]
    return _repeat(parts, step, first, needed=last_key // side + 1)


def _repeat(most: int, step: Callable, first: tuple, needed: Size | None = None) -> tuple:
    end = most if needed is None else needed
    return ops.while_loop(
        lambda n, _: n < end, lambda n, state: (n + 1, step(n, state)), (0, first), most
    )[1]


def _put(parts: Tensor, index: Tensor, part: Tensor) -> Tensor:
    return ops.slice_update(parts, [index, 0, 0], part[None])
