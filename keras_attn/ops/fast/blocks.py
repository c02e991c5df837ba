"""Attention a few rows and queries at a time, so that memory grows only with the length.

No block's scores are kept: the gradient computes them again. Under a causal mask, a block skips
the keys that none of its queries sees.
"""

from keras import ops

from keras_attn.ops import loops, target
from keras_attn.ops.attention import Attended, Core, Operands, Recipe, weigh
from keras_attn.ops.fast import layout
from keras_attn.ops.fast.tiles import Grid
from keras_attn.ops.masks import zero_masked
from keras_attn.ops.noise import vary_seed
from keras_attn.ops.scores import dot_scores
from keras_attn.ops.sizes import Size, even_parts, larger, pad_axis, parts_needed, smaller
from keras_attn.ops.tensors import Tensor, Tensors, dtype_of, grouped_matmul, widen

_KEY_LENGTHS = 16  # Causal blocks have at most so many: oneDNN keeps its kernels for every shape.


def attend_in_blocks(
    core: Core, recipe: Recipe, operands: Operands, pairs: int, fewest_queries: int, by_hand: bool
) -> Attended:
    """Run `core` on blocks of about `pairs` pairs of a query and a key.

    Each block costs a pass over its row's keys, which `fewest_queries` makes worthwhile. For that
    a block may be four times as large. `by_hand` takes the quicker gradient of a plain dot product.
    """
    sizes = layout.sizes_of(operands)
    room = pairs // larger(sizes["k"], 1)
    fewest = smaller(fewest_queries, larger(4 * room, 16))
    parts = even_parts(sizes["q"], larger(room, fewest))
    grid = Grid(*even_parts(sizes["b"], room // parts[1]), *parts)
    if isinstance(count := grid.row_parts * grid.query_parts, int) and count == 1:
        return core(recipe, operands)
    skips_keys = not recipe.return_weights and target.current().frees_shapes(operands.query)

    def block_of(row: Size, column: Size, tile: Tensors) -> Operands:
        if "seed" in tile:
            number = row * grid.query_parts + column
            tile = {**tile, "seed": vary_seed(tile["seed"], stream=2, step=number)}
        if "causal_offset" in tile:
            tile = {**tile, "causal_offset": tile["causal_offset"] + column * grid.queries}
            if skips_keys:
                step = larger(parts_needed(sizes["k"], _KEY_LENGTHS), grid.queries)
                seen = {"k": step * parts_needed(tile["causal_offset"] + grid.queries, step)}
                tile = {name: layout.trim(name, x, seen) for name, x in tile.items()}
        return layout.operands_from(tile)

    def attend_block(row: Size, column: Size, tile: Tensors) -> Tensors:
        return layout.by_name(core(recipe, block_of(row, column, tile)))

    def gradient(
        row: Size, column: Size, tile: Tensors, result: Tensors, above: Tensors
    ) -> Tensors:
        block = block_of(row, column, tile)
        found = _dot_gradient(recipe, block, result["context"], above["context"])
        return {name: pad_axis(x, 2, ops.shape(tile[name])[2]) for name, x in found.items()}

    tiles = {
        name: grid.cut(*layout.spread(name, tensor, sizes))
        for name, tensor in layout.by_name(operands).items()
    }
    cells = loops.map_recomputing(
        attend_block, tiles, grid.row_parts, grid.query_parts, gradient if by_hand else None
    )
    return Attended(**{name: layout.trim(name, grid.join(x), sizes) for name, x in cells.items()})


def _dot_gradient(recipe: Recipe, block: Operands, context: Tensor, above: Tensor) -> Tensors:
    """With the context known, the softmax's gradient takes half the passes (Dao et al. 2022)."""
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
    return {name: ops.cast(x, dtype_of(getattr(block, name))) for name, x in found.items()}


def _summed_over_queries(pairs: Tensor, vectors: Tensor, groups: int) -> Tensor:
    """`pairsᵀ @ vectors`, added up over the heads of each group."""
    batch, heads, queries, keys = ops.shape(pairs)
    stacked = (batch, groups, heads // groups * queries)
    pairs = ops.transpose(ops.reshape(pairs, (*stacked, keys)), (0, 1, 3, 2))
    return ops.matmul(pairs, ops.reshape(vectors, (*stacked, vectors.shape[-1])))
