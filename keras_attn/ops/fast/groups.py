"""Attention over packed tokens: rows of like length form a group, padded to its own longest."""

import itertools
from typing import NamedTuple

from keras import ops

from keras_attn.ops import backend, graphs, loops
from keras_attn.ops.attention import Attended, Operands, Recipe
from keras_attn.ops.fast import layout
from keras_attn.ops.fast.paths import Route
from keras_attn.ops.masks import real_lengths
from keras_attn.ops.noise import vary_seed
from keras_attn.ops.sizes import rounded_count
from keras_attn.ops.tensors import Tensor, Tensors, shape_of

# Where the groups part, in eighths of the rows from the longest down. Long rows are the few.
_EIGHTHS = (1, 3, 5)
_FULL = 0.6  # With this share of the pairs real, one group is quicker than four.


class _Side(NamedTuple):
    """The queries or the keys of a group, each `(rows, steps)`.

    Attributes:
        tokens: Which token stands in each slot. Padding repeats the one before it.
    """

    tokens: Tensor
    mask: Tensor


def attend_in_groups(
    route: Route, recipe: Recipe, operands: Operands, queries: Tensor, keys: Tensor | None = None
) -> Attended:
    """`route` for operands whose tokens are each a row of one step. The result is packed too.

    Args:
        queries, keys: The masks that they were packed from. With no `keys`, they are the queries.
            A rule's tensor that is the same for all rows is not packed, and is only cut short.
    """
    masks = {"queries": queries} | ({} if keys is None else {"keys": keys})
    if None not in (lengths := [mask.shape[1] for mask in masks.values()]):
        route = route.up_to(max(lengths))
    form, tensors = layout.take_apart(operands)
    return Attended(**graphs.shared(_in_groups, (route, recipe, form), tensors | masks))


def _in_groups(plan: tuple[Route, Recipe, Operands], tensors: Tensors) -> Tensors:
    form, of_queries, of_keys = plan[2], tensors["queries"], tensors.get("keys")
    rows = _rows_of_groups(of_queries, of_queries if of_keys is None else of_keys)
    queries = _Slots(of_queries, shape_of(tensors["query"])[0], rows)
    keys = queries if of_keys is None else _Slots(of_keys, shape_of(tensors["key"])[0], rows)

    groups = [{"real": side.mask} for side in keys.sides]
    for name, axes in layout.slots_of(form).items():
        x, slots = tensors[name], queries if "q" in axes else keys
        if not axes.startswith("b"):
            parts = [x] * len(groups)
        elif len(axes) == 2 and x.shape[0] == 1:
            parts = [x[:, : shape_of(side.mask)[1]] for side in slots.sides]
        else:
            parts = slots.spread(x)
        for group, part in zip(groups, parts, strict=True):
            group[name] = part

    found = []
    for number, group in enumerate(groups):
        if form.seed:
            group[form.seed.name] = vary_seed(group[form.seed.name], stream=3, step=number)
        found.append(graphs.shared(_attend, plan, group))
    results = {"context": queries.collect([x["context"] for x in found])}
    if of_keys is not None or not all(rule.is_causal for rule in form.rules):  # Some may see none.
        active = [ops.cast(ops.expand_dims(x["active"], -1), "float32") for x in found]
        results["active"] = ops.squeeze(queries.collect(active), -1) > 0
    return results


def _attend(plan: tuple[Route, Recipe, Operands], tensors: Tensors) -> Tensors:
    route, recipe, form = plan
    return layout.by_name(
        route(recipe, layout.put_together(form, tensors).with_key_mask(tensors["real"]))
    )


def _rows_of_groups(queries: Tensor, keys: Tensor) -> list[Tensor]:
    pairs = ops.multiply(*(ops.cast(real_lengths(mask), "float32") for mask in (queries, keys)))
    order, batch = ops.cast(ops.argsort(-pairs), "int32"), shape_of(pairs)[0]
    full = ops.mean(pairs) >= _FULL * ops.max(pairs, initial=0)
    ends = [ops.where(full, batch, (batch * eighths + 7) // 8) for eighths in _EIGHTHS]
    return [order[start:end] for start, end in itertools.pairwise([0, *ends, batch])]


class _Slots:
    """Moves the packed queries, or keys, into the groups and back.

    A head's vector is the unit that moves, so that no tensor needs transposing.
    """

    def __init__(self, mask: Tensor, tokens: Tensor, rows: list[Tensor]) -> None:
        lengths = real_lengths(mask)
        starts = ops.cumsum(lengths) - lengths
        self._tokens = tokens
        self._routes: dict[int, tuple[Tensor, Tensor]] = {}
        self.sides = []
        for group in rows:
            start, length = (ops.expand_dims(ops.take(x, group, 0), 1) for x in (starts, lengths))
            longest = rounded_count(ops.max(length, initial=0), shape_of(mask)[1], 4, 4)
            steps = ops.arange(longest, dtype="int32")
            own = ops.maximum(start + ops.minimum(steps, length - 1), 0)
            self.sides.append(_Side(own, steps < length))

    def spread(self, x: Tensor) -> list[Tensor]:
        """`(tokens, heads, 1, width)` to each group's `(rows, heads, steps, width)`.

        Or `(tokens, 1)` integers to `(rows, steps)`.
        """
        if len(x.shape) == 2:
            return [ops.take(ops.reshape(x, (-1,)), side.tokens, 0) for side in self.sides]
        _, heads, _, width = x.shape
        there, back = self._route(heads)
        lines = loops.move(ops.reshape(x, (-1, width)), there, back)
        shapes = [shape_of(side.mask) for side in self.sides]
        parts = backend.split(lines, [rows * heads * steps for rows, steps in shapes])
        return [
            ops.reshape(part, (rows, heads, steps, width))
            for part, (rows, steps) in zip(parts, shapes, strict=True)
        ]

    def collect(self, parts: list[Tensor]) -> Tensor:
        """The inverse of `spread`."""
        _, heads, _, width = parts[0].shape
        there, back = self._route(heads)
        lines = ops.concatenate([ops.reshape(part, (-1, width)) for part in parts])
        packed = loops.move(lines, back, there)
        return ops.reshape(packed, (self._tokens, heads, 1, width))

    def _route(self, heads: int) -> tuple[Tensor, Tensor]:
        """For each slot, its vector or else the count of vectors; and for each vector, its slot."""
        if heads not in self._routes:
            count = self._tokens * heads
            each = ops.reshape(ops.arange(heads, dtype="int32"), (heads, 1))
            there = ops.concatenate(
                [
                    ops.reshape(ops.where(mask, tokens * heads + each, count), (-1,))
                    for tokens, mask in ((ops.expand_dims(x, 1) for x in s) for s in self.sides)
                ]
            )
            # Counted back from the end, so that a vector with no slot points past it.
            slots = shape_of(there)[0]
            from_end = (slots - ops.arange(slots, dtype="int32")) * ops.cast(there < count, "int32")
            back = slots - ops.cast(ops.segment_sum(from_end, there, count + 1), "int32")[:-1]
            self._routes[heads] = there, back
        return self._routes[heads]
