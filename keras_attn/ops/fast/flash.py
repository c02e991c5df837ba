"""Causal flash attention (Dao et al. 2022) for XLA on a CPU, in tiles that fit a core's cache.

A running maximum and total let the softmax take the keys a tile at a time, and tiles above
the diagonal are never computed. Each head is one call, so that two cores can work apart.
With oneDNN off, that is over one and a half times as fast as blocks.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.ops import graphs, loops, turns
from keras_attn.ops.alignment import HIDDEN
from keras_attn.ops.attention import Attended, Core, Operands, Recipe, attend, score, visible_keys
from keras_attn.ops.fast import layout
from keras_attn.ops.fast.blocks import gradients_of_biases
from keras_attn.ops.masks import all_of, real_lengths
from keras_attn.ops.sizes import Size, even_parts, larger
from keras_attn.ops.tensors import Tensor, Tensors, dtype_of, shape_of

_SIDE = 256

_Plan = tuple[Operands, tuple[tuple[str, int], ...]]
"""A form, and the side of a tile along the queries and the keys."""


def suits_flash(recipe: Recipe, operands: Operands) -> bool:
    """Whether this is causal attention in float32, at lengths known when tracing."""
    query, key, value = operands[:3]
    hiding = [rule.is_causal for rule in operands.rules if rule.hides_blocks]
    of_pairs = any(
        "qk" in axes for rule in operands.rules for axes in layout.axes_of(rule).values()
    )
    return (
        recipe == Recipe()
        and hiding == [True]
        and not (of_pairs or any(rule.has("factor") for rule in operands.rules))
        and None not in (query.shape[2], key.shape[2])
        and key.shape[1] == value.shape[1]
        and dtype_of(value) == "float32"
    )


def attend_flash(_: Core, recipe: Recipe, operands: Operands) -> Attended:
    sizes, heads = layout.sizes_of(operands), operands.query.shape[1]
    share, batch = heads // operands.key.shape[1], larger(sizes["b"], 1)
    tiles = {axis: even_parts(sizes[axis], _SIDE) for axis in "qk"}
    whole = {"b": batch} | {axis: count * side for axis, (count, side) in tiles.items()}
    form, tensors = layout.take_apart(layout.padded(operands._replace(seed=None), whole))
    plan = form, tuple((axis, side) for axis, (_, side) in tiles.items())
    lines = layout.Lines(form, tensors, "bhg")

    def places(number: Tensor, _: int) -> Tensors:
        row, head = ops.reshape(number // heads, (1,)), ops.reshape(number % heads, (1,))
        return lines.places({"b": row, "h": head, "g": head // share})

    def forward(_: Tensor, head: Tensors) -> Tensors:
        return graphs.shared(_forward, plan, head, xla=True)

    def backward(_: Tensor, head: Tensors, result: Tensors, above: Tensors) -> Tensors:
        def quickly(both: Tensors) -> Tensors:
            known = keras.tree.map_structure(ops.stop_gradient, result)
            return graphs.shared(
                _backward, plan, {**both, "above": both["context"], **known}, xla=True
            )

        def plainly(head: Tensors) -> Tensors:
            context = attend(recipe, layout.put_together(form, head)).context
            return {"context": ops.squeeze(context, (0, 1))}

        return loops.quick_gradient(quickly, plainly, head, {"context": above["context"]})

    found = turns.map_recomputing(
        turns.Turns(batch * heads, places, forward, backward), lines.tables
    )
    context, log_total = (
        layout.trim(ops.reshape(x, (batch, heads, *x.shape[1:])), "bhq", sizes)
        for x in (found["context"], found["log_total"])
    )
    return Attended(context, active=log_total[..., 0] < -HIDDEN)


def _forward(plan: _Plan, head: Tensors) -> Tensors:
    """The context, and the logarithm of each softmax's total, huge for a query that is idle."""
    side, queries = dict(plan[1])["q"], head["query"].shape[2]
    column, nothing = ops.zeros((side, 1)), ops.zeros((side, head["value"].shape[3]))

    def add_queries(i: Tensor, results: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        def add_keys(j: Tensor, running: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            before, total, context = running
            tile = layout.put_together(plan[0], _tile(plan, head, q=i, k=j))
            scores = _scores(tile)
            top = ops.maximum(before, ops.max(scores, axis=1, keepdims=True))
            shares, fading = ops.exp(scores - top), ops.exp(before - top)
            total = total * fading + ops.sum(shares, axis=1, keepdims=True)
            return top, total, context * fading + ops.matmul(shares, tile.value[0, 0])

        rows = layout.put_together(plan[0], _tile(plan, head, q=i))
        first = (column + HIDDEN, column, nothing)
        top, total, context = _over_visible_keys(plan, rows, add_keys, first)
        real = rows.padding.queries
        active = all_of(top > HIDDEN, None if real is None else ops.transpose(real))
        return (
            _put(results[0], i, ops.where(active, context / total, 0.0)),
            _put(results[1], i, ops.where(active, top + ops.log(total), -HIDDEN)),
        )

    empty = tuple(ops.zeros((queries, x.shape[1])) for x in (nothing, column))
    found = _repeat(queries // side, add_queries, empty)
    return dict(zip(("context", "log_total"), found, strict=True))


def _backward(plan: _Plan, head: Tensors) -> Tensors:
    side, queries = dict(plan[1])["q"], head["query"].shape[2]
    means = ops.sum(head["above"] * head["context"], axis=1, keepdims=True)
    block_of = functools.partial(layout.put_together, plan[0])

    def add_queries(i: Tensor, gradients: Tensors) -> Tensors:
        above, mean, log_total = (
            _get(x, i, side) for x in (head["above"], means, head["log_total"])
        )

        def add_keys(j: Tensor, totals: Tensors) -> Tensors:
            tile = _tile(plan, head, q=i, k=j)
            query, key, value = (tile[name][0, 0] for name in layout.OPERANDS)
            weights = ops.exp(_scores(block_of(tile)) - log_total)
            of_scores = weights * (ops.matmul(above, ops.transpose(value)) - mean)
            found = gradients_of_biases(block_of, tile, of_scores[None, None])
            found["query"] = ops.matmul(of_scores, key)
            totals = totals | {name: totals[name] + x for name, x in found.items()}
            for name, pairs, x in (("key", of_scores, query), ("value", weights, above)):
                total = _get(totals[name], j, key.shape[0]) + ops.matmul(ops.transpose(pairs), x)
                totals[name] = _put(totals[name], j, total)
            return totals

        first = gradients | {"query": ops.zeros((side, head["query"].shape[3]))}
        found = _over_visible_keys(plan, block_of(_tile(plan, head, q=i)), add_keys, first)
        return found | {"query": _put(gradients["query"], i, found["query"])}

    inputs = loops.floats({name: head[name] for name in layout.slots_of(plan[0])})
    zeros = {n: ops.zeros_like(x[0, 0] if n in layout.OPERANDS else x) for n, x in inputs.items()}
    found = _repeat(queries // side, add_queries, zeros)
    return {name: ops.reshape(x, shape_of(inputs[name])) for name, x in found.items()}


def _tile(plan: _Plan, head: Tensors, **numbers: Tensor) -> Tensors:
    """The tensors of the tile that has these numbers along the queries and the keys."""
    sides, tile = dict(plan[1]), {}
    for name, axes in layout.slots_of(plan[0]).items():
        x, axes = head[name], layout.own_axes(head[name], axes)
        starts = [numbers[axis] * sides[axis] if axis in numbers else 0 for axis in axes]
        shape = [sides[a] if a in numbers else n for a, n in zip(axes, x.shape, strict=False)]
        tile[name] = ops.slice(x, starts, shape) if numbers.keys() & set(axes) else x
    return tile


def _scores(tile: Operands) -> Tensor:
    visible = visible_keys(tile)
    return ops.where(visible, score(Recipe(), tile, visible), HIDDEN)[0, 0]


def _over_visible_keys(plan: _Plan, rows: Operands, step: Callable, first: Any) -> Any:
    side = dict(plan[1])["k"]
    reach = next(rule for rule in rows.rules if rule.is_causal).reach()
    needed = (real_lengths(ops.reshape(reach, (-1,))) + side - 1) // side
    return _repeat(rows.key.shape[2] // side, step, first, needed)


def _repeat(most: int, step: Callable, first: Any, needed: Size | None = None) -> Any:
    end = most if needed is None else needed
    return ops.while_loop(
        lambda n, _: n < end, lambda n, state: (n + 1, step(n, state)), (0, first), most
    )[1]


def _get(x: Tensor, number: Tensor, side: int) -> Tensor:
    return ops.slice(x, [number * side, 0], [side, x.shape[1]])


def _put(x: Tensor, number: Tensor, part: Tensor) -> Tensor:
    return ops.slice_update(x, [number * part.shape[0], 0], part)
