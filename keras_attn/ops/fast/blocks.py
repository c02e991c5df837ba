"""Attention a few rows and queries at a time, so that memory grows only with the length.

A block takes only the keys that the rules let its queries reach. Its scores are not kept: the
gradient computes them again.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_attn.ops import backend, loops, target, turns
from keras_attn.ops.attention import Attended, Core, Operands, Recipe, biases, visible_keys, weigh
from keras_attn.ops.fast import layout
from keras_attn.ops.masks import all_of, real_lengths, zero_masked
from keras_attn.ops.noise import vary_seed
from keras_attn.ops.rules import KEY_RUN
from keras_attn.ops.scores import dot_scores
from keras_attn.ops.sizes import Size, even_parts, larger, parts_needed, rounded_count, smaller
from keras_attn.ops.tensors import Tensor, Tensors, dtype_of, grouped_matmul, shape_of, widen

# Where shapes are fixed, a block takes all the keys, or their number over one of these.
_SHARES = (32, 8, 2, 1)


class Limits(NamedTuple):
    """When blocks start, and how large they are. Sizes count the numbers held for all pairs.

    Attributes:
        row: Blocks are used for a row of the batch that would hold more.
        block: What a block holds, unless it then has under `fewest_queries`. Each block costs a
            pass over its keys, which so many repay: for that it may be four times as large.
        most_queries: The fewer queries a block has, the fewer keys they reach.
    """

    row: int
    block: int
    fewest_queries: int
    most_queries: int = 2**30


class _Grid(NamedTuple):
    """The batch in `row_parts` parts of `rows`, and the queries in `query_parts` of `queries`."""

    row_parts: Size
    rows: Size
    query_parts: Size
    queries: Size

    def join(self, cells: Tensor) -> Tensor:
        """`(cells, rows, heads, queries, ...)` to `(all rows, heads, all queries, ...)`."""
        _, _, heads, _, *rest = shape_of(cells)
        grid = (self.row_parts, self.query_parts, self.rows, heads, self.queries, *rest)
        whole = (self.row_parts * self.rows, heads, self.query_parts * self.queries, *rest)
        return ops.reshape(ops.moveaxis(ops.reshape(cells, grid), 1, 3), whole)


def attend_in_blocks(
    core: Core, recipe: Recipe, operands: Operands, limits: Limits, by_hand: bool
) -> Attended:
    """Run `core` on blocks. `limits` count pairs. `by_hand` allows a quicker gradient."""
    sizes = layout.sizes_of(operands)
    room = limits.block // larger(sizes["k"], 1)
    queries = larger(room, smaller(limits.fewest_queries, larger(4 * room, 16)))
    parts = even_parts(sizes["q"], smaller(queries, limits.most_queries))
    grid = _Grid(*even_parts(sizes["b"], room // parts[1]), *parts)
    if isinstance(count := grid.row_parts * grid.query_parts, int) and count == 1:
        return core(recipe, operands)

    free = target.current().frees_shapes(operands.query)
    skips = any(rule.hides_blocks for rule in operands.rules) and not recipe.return_weights
    skips = skips and (free or (isinstance(sizes["k"], int) and not backend.on("torch")))
    whole = {axis: larger(size, 1) for axis, size in sizes.items()}
    runs = parts_needed(sizes["k"], KEY_RUN)
    operands = layout.padded(operands, whole | ({"k": runs * KEY_RUN} if skips else {}))
    ranks = [x for rule in operands.rules if skips and (x := rule.order()) is not None]
    order = ops.argsort(ranks[0]) if ranks else ops.arange(whole["q"], dtype="int32")
    form, tensors = layout.take_apart(operands)
    letters = "q" if isinstance(grid.row_parts, int) and grid.row_parts == 1 else "bq"

    def rows_and_queries(number: Tensor) -> Tensors:
        """The last part along an axis is filled up with its last row or query."""
        row, column = number // grid.query_parts, number % grid.query_parts
        rows = ops.arange(grid.rows, dtype="int32") + row * grid.rows
        queries = ops.arange(grid.queries, dtype="int32") + column * grid.queries
        queries = loops.gather(order, ops.minimum(queries, whole["q"] - 1))
        return {"b": ops.minimum(rows, whole["b"] - 1), "q": ops.cast(queries, "int32")}

    widths, chosen, needed = [runs], None, None
    if skips:
        needed = _needed_runs(form, tensors, letters, rows_and_queries, count)
    if skips and not free:
        widths = sorted(
            {
                max(parts_needed(runs, n), min(runs, 2 * limits.fewest_queries // KEY_RUN), 1)
                for n in _SHARES
            }
        )
        chosen = sum(ops.cast(real_lengths(needed) > width, "int32") for width in widths)
    lines = layout.Lines(form, tensors, letters + "k" * skips)

    def places(number: Tensor, way: int) -> Tensors:
        if not skips:
            return lines.places(rows_and_queries(number))
        own = ops.take(needed, number, axis=0)
        width = (
            rounded_count(larger(real_lengths(own), 1), runs, least_step=2) if free else widths[way]
        )
        first = ops.cast(ops.argsort(ops.cast(ops.logical_not(own), "int32")), "int32")[:width]
        return lines.places({**rows_and_queries(number), "k": first})

    def block_at(number: Tensor, tensors: Tensors) -> Operands:
        block = layout.put_together(form, tensors)
        if block.seed is None:
            return block
        return block._replace(seed=vary_seed(block.seed, stream=2, step=number))

    def forward(number: Tensor, parts: Tensors) -> Tensors:
        return layout.by_name(core(recipe, block_at(number, lines.block(parts))))

    def gradient(number: Tensor, parts: Tensors, result: Tensors, above: Tensors) -> Tensors:
        both = result["context"], above["context"]
        return _dot_gradient(recipe, lambda x: block_at(number, x), lines.block(parts), *both)

    by_hand = by_hand and recipe.is_plain and not any(rule.has("factor") for rule in form.rules)
    work = turns.Turns(count, places, forward, gradient if by_hand else None, len(widths), chosen)
    results = {}
    for name, cells in turns.map_recomputing(work, lines.tables).items():
        x = layout.trim(grid.join(cells), layout.RESULTS[name], sizes)
        results[name] = ops.take(x, ops.argsort(order)[: sizes["q"]], axis=2) if ranks else x
    return Attended(**results)


def _needed_runs(
    form: Operands, tensors: Tensors, letters: str, rows_and_queries: Callable, count: Size
) -> Tensor:
    """`(blocks, runs of keys)`: True where a block may see a key of the run."""
    lines = layout.Lines(form, {n: ops.stop_gradient(x) for n, x in tensors.items()}, letters)
    of_rules = {name: x for name, x in lines.tables.items() if name not in layout.OPERANDS}

    def needed(_: tuple, number: Tensor) -> tuple[tuple, Tensor]:
        parts = turns.take(of_rules, lines.places(rows_and_queries(number)))
        rules = layout.put_together(form, tensors | parts).rules
        reach = ops.any(all_of(*(rule.reach() for rule in rules)), axis=(0, 1, 2))
        return (), ops.any(ops.reshape(reach, (-1, KEY_RUN)), axis=1)

    if backend.on("torch"):  # Its `scan` takes no empty carry.
        return ops.stack([needed((), number)[1] for number in range(count)])
    return loops.scan(needed, (), ops.arange(count, dtype="int32"))[1]


def _dot_gradient(
    recipe: Recipe, block_of: Callable, tensors: Tensors, context: Tensor, above: Tensor
) -> Tensors:
    """With the context known, the softmax's gradient takes half the passes (Dao et al. 2022)."""
    block = block_of(tensors)
    weights, kept, active, _ = weigh(recipe, block)
    query, key, value = map(widen, block[:3])
    above = zero_masked(widen(above), active)
    mean = ops.sum(above * widen(context), axis=-1, keepdims=True)
    if kept is weights:  # One more column makes the product subtract the mean, and saves a pass.
        with_ones = ops.concatenate([value, ops.ones_like(value[..., :1])], axis=-1)
        of_scores = dot_scores(ops.concatenate([above, -mean], -1), with_ones) * weights
    else:
        of_scores = dot_scores(above, value) * kept - mean * weights
    found = {
        "query": grouped_matmul(of_scores, key),
        "key": _summed_over_queries(of_scores, query, key.shape[1]),
        "value": _summed_over_queries(kept, above, value.shape[1]),
    }
    found = {name: ops.cast(x, dtype_of(tensors[name])) for name, x in found.items()}
    return found | gradients_of_biases(block_of, tensors, of_scores)


def gradients_of_biases(block_of: Callable, tensors: Tensors, of_scores: Tensor) -> Tensors:
    """The gradients of the rules' own tensors, from that of the scores. For TensorFlow."""
    own = {name: x for name, x in loops.floats(tensors).items() if name not in layout.OPERANDS}

    def added(own: Tensors) -> Tensors:
        block = block_of(tensors | own)
        total = sum(ops.cast(x, dtype_of(of_scores)) for x in biases(block, visible_keys(block)))
        return {"scores": ops.broadcast_to(total, shape_of(of_scores))}

    has_bias = any(rule.has("bias") for rule in block_of(tensors).rules)
    return loops.taped(added, own, {"scores": of_scores}) if has_bias else {}


def _summed_over_queries(pairs: Tensor, vectors: Tensor, groups: int) -> Tensor:
    """`pairsᵀ @ vectors`, added up over the heads of each group."""
    batch, heads, queries, keys = shape_of(pairs)
    stacked = (batch, groups, heads // groups * queries)
    pairs = ops.transpose(ops.reshape(pairs, (*stacked, keys)), (0, 1, 3, 2))
    return ops.matmul(pairs, ops.reshape(vectors, (*stacked, vectors.shape[-1])))
