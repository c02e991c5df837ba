"""The core of every mechanism: score, align under a mask, combine."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from keras import ops

from keras_attn.ops import alignment, target
from keras_attn.ops.masks import (
    all_of,
    clear_masked,
    mask_or_ones,
    non_empty,
    real_positions,
    zero_masked,
    zero_unless,
)
from keras_attn.ops.noise import drop
from keras_attn.ops.scores import dot_scores
from keras_attn.ops.tensors import Tensor, dtype_of, grouped_matmul, widen


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The choices that make a mechanism. Hashable: equal recipes share compilations.

    Attributes:
        score: A function from `scores`.
        skips_hidden: The score also takes `wanted=`, a mask of the pairs that it must compute.
        align: A function from `alignment`.
        window: Keys further than this from a query's centre are hidden.
        ordered: Each query's centre is the one before it, or one more.
        centred_on_self: The queries are the last keys, and each is its own centre.
        gaussian: Multiply the weights by a bell around the centre, with σ = `window` / 2.
        softcap: c in `c · tanh(score / c)`, taken before any bias.
        dropout: The share of weights to drop when there is a seed.
        return_weights: Give the weights in place of the context, which `combine` makes of them.
    """

    score: Callable = dot_scores
    align: Callable = alignment.soft
    window: int | None = None
    ordered: bool = True
    centred_on_self: bool = False
    gaussian: bool = False
    softcap: float | None = None
    dropout: float = 0.0
    return_weights: bool = False
    skips_hidden: bool = False


class Operands(NamedTuple):
    """The tensors of one attention. Whatever the masks hide must be finite.

    Attributes:
        query: `(batch, heads, queries, width)`, projected.
        key: `(batch, groups, keys, width)`, projected.
        value: `(batch, groups, keys, value width)`. Neighbouring heads share a group.
        parameters: Further arguments of the score kernel.
        query_mask: `(batch, queries)`.
        key_mask: `(batch, keys)`.
        attention_mask: `(batch, heads, queries, keys)`; all axes but the last may be 1.
        causal_offset: Query i sees key j when `j <= i + causal_offset`.
        centres: `(batch, queries)`, where each query lies, counted in real keys.
        seed: Given in training, to turn on dropout and sampling.
        attention_bias: Added to the scores, and shaped like `attention_mask`.
        distance_bias: `(keys, 2, heads)`: added to the score of a key that lies so far before
            (0) or after (1) its query's centre.
        query_segments, key_segments: Shaped like the masks. A query sees only keys of its own.
        key_positions: `(batch, keys)`, in place of the count of real keys before each.
        queries_from, keys_from: Where tokens come packed, each as a row of one step: the masks
            that they were packed from. Only the path of groups takes these.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    parameters: tuple[Tensor, ...] = ()
    query_mask: Tensor | None = None
    key_mask: Tensor | None = None
    attention_mask: Tensor | None = None
    causal_offset: int | Tensor | None = None
    centres: Tensor | None = None
    seed: Tensor | None = None
    attention_bias: Tensor | None = None
    distance_bias: Tensor | None = None
    query_segments: Tensor | None = None
    key_segments: Tensor | None = None
    key_positions: Tensor | None = None
    queries_from: Tensor | None = None
    keys_from: Tensor | None = None


class Attended(NamedTuple):
    """What an attention gives. All of it is zero for a query that is masked or sees no key.

    Attributes:
        context: `(batch, heads, queries, value width)`.
        weights: In its place if asked for: `(batch, heads, queries, keys)`, before dropout.
        active: `(batch, heads, queries)`, True where a query saw a key; None if all did.
        statistics: What the alignment reports about its sample, if anything.
    """

    context: Tensor | None = None
    weights: Tensor | None = None
    active: Tensor | None = None
    statistics: Tensor | None = None


Core: TypeAlias = Callable[[Recipe, Operands], Attended]
"""`attend`, or another way to its result."""


def fields_in_use(recipe: Recipe, operands: Operands) -> set[str]:
    """The names of the optional fields that are not at their defaults."""
    chosen = {x.name for x in dataclasses.fields(recipe) if getattr(recipe, x.name) != x.default}
    optional = Operands._field_defaults.items()
    return chosen | {name for name, default in optional if getattr(operands, name) is not default}


def attend(recipe: Recipe, operands: Operands) -> Attended:
    """Weigh the values by each query's alignment with the keys that it can see."""
    assert operands.queries_from is None, "No path took these packed tokens."
    weights, kept, active, statistics = weigh(recipe, operands)
    dtype = dtype_of(operands.value)
    statistics = None if statistics is None else zero_masked(statistics, active)
    if recipe.return_weights:
        return Attended(None, zero_masked(ops.cast(weights, dtype), active), active, statistics)
    context = grouped_matmul(ops.cast(kept, dtype), operands.value)
    return Attended(zero_masked(context, active), None, active, statistics)


def combine(weights: Tensor, dropout: float, operands: Operands) -> Tensor:
    """The context, from the weights that `attend` returns."""
    return grouped_matmul(drop(weights, dropout, operands.seed), operands.value)


def weigh(
    recipe: Recipe, operands: Operands
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The weights before and after dropout, the active queries, and the statistics."""
    distances = None if operands.centres is None else _distances(operands)
    in_window = None if recipe.window is None else ops.abs(distances) <= recipe.window
    visible = all_of(visible_keys(operands), in_window)

    options = {"wanted": _of_real_queries(visible, operands)} if recipe.skips_hidden else {}
    scores = widen(recipe.score(operands.query, operands.key, *operands.parameters, **options))
    if recipe.softcap:
        scores = recipe.softcap * ops.tanh(scores / recipe.softcap)
    for bias in _biases(operands, distances, visible):
        scores = scores + ops.cast(bias, dtype_of(scores))
    weights, statistics = _align_visible(recipe, operands, scores, visible)
    if recipe.gaussian and distances is not None:
        weights = weights * ops.exp(-2.0 * ops.square(distances / recipe.window))
    kept = drop(weights, recipe.dropout, operands.seed)
    return weights, kept, active_queries(operands, visible, weights.shape[1]), statistics


def visible_keys(operands: Operands) -> Tensor | None:
    """Which keys each query may see, in a shape that broadcasts to the scores."""
    causal = None
    if operands.causal_offset is not None:
        queries = ops.arange(ops.shape(operands.query)[2], dtype="int32")
        keys = ops.arange(ops.shape(operands.key)[2], dtype="int32")
        causal = keys[None, None, None, :] <= queries[None, None, :, None] + operands.causal_offset
    real = None if operands.key_mask is None else ops.expand_dims(operands.key_mask, (1, 2))
    same = None
    if operands.key_segments is not None:
        of_keys = ops.expand_dims(operands.key_segments, (1, 2))
        same = ops.equal(ops.expand_dims(operands.query_segments, (1, 3)), of_keys)
    return all_of(real, causal, same, operands.attention_mask)


def active_queries(operands: Operands, visible: Tensor | None, heads: int) -> Tensor | None:
    """`(batch, heads, queries)`: the real queries that see a key. None if all are known to."""
    if visible is not None:
        seeing = ops.any(visible, axis=-1)
    else:
        rows = non_empty(None, operands.key, axis=2)
        seeing = None if rows is None else ops.expand_dims(rows, (1, 2))
    real = None if operands.query_mask is None else ops.expand_dims(operands.query_mask, 1)
    active = all_of(seeing, real)
    batch, _, queries, _ = ops.shape(operands.query)
    return None if active is None else ops.broadcast_to(active, (batch, heads, queries))


def _align_visible(
    recipe: Recipe, operands: Operands, scores: Tensor, visible: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    seed, dtype = operands.seed, dtype_of(scores)
    if visible is None:
        return recipe.align(scores, seed)
    # A bias may be -inf, below which nothing lies.
    if not target.current().portable or operands.attention_bias is not None:
        hidden = ops.cast(ops.logical_not(visible), dtype)
        return recipe.align(scores + hidden * alignment.HIDDEN, seed)
    # An export may be turned into int8, whose 256 levels must span the scores. So hidden keys lie
    # only just far enough below the rest, and the little weight left to them is taken away.
    shown = ops.cast(visible, dtype)
    scores = scores * shown
    # Of sizes, since the converter would cut the scores down to the range of their minimum.
    largest = ops.max(ops.abs(scores), axis=-1, keepdims=True, initial=0.0)
    below = 1.01 * largest + alignment.FAR_ENOUGH
    weights, statistics = recipe.align(scores - (1 - shown) * below, seed)
    return weights * shown, statistics


def _of_real_queries(visible: Tensor | None, operands: Operands) -> Tensor | None:
    real = operands.query_mask
    return all_of(visible, None if real is None else ops.expand_dims(real, (1, 3)))


def _biases(operands: Operands, distances: Tensor | None, visible: Tensor | None) -> Iterator[Any]:
    if (table := operands.distance_bias) is not None:
        apart = ops.cast(ops.squeeze(distances, 1), "int32")
        rows = 2 * ops.abs(apart) + ops.cast(apart > 0, "int32")
        rows = ops.minimum(rows, 2 * ops.shape(table)[0] - 1)  # Only hidden pairs lie further.
        found = ops.take(ops.reshape(table, (-1, table.shape[2])), rows, axis=0)
        yield ops.transpose(found, (0, 3, 1, 2))
    if (bias := operands.attention_bias) is not None:
        used = _of_real_queries(visible, operands)
        yield bias if used is None else zero_unless(used, bias)  # Padding may hold NaN.


def _distances(operands: Operands) -> Tensor:
    """`(batch, 1, queries, keys)`: each key's position less each query's centre."""
    centres = widen(operands.centres)
    if (positions := operands.key_positions) is None:
        positions = real_positions(mask_or_ones(operands.key_mask, operands.key, axis=2))
    # Not `[:, None]`, for which TFLite has no built-in op once two sizes are unknown.
    positions = ops.expand_dims(ops.cast(positions, dtype_of(centres)), (1, 2))
    return positions - ops.expand_dims(centres, (1, 3))


def clear_unused(operands: Operands) -> Operands:
    """Clear what `attention_mask` hides everywhere: a weight of 0 does not cancel a NaN."""
    if operands.attention_mask is None:
        return operands
    pairs = ops.any(operands.attention_mask, axis=1, keepdims=True)
    seen = ops.any(pairs, axis=2)
    return operands._replace(
        query=clear_masked(operands.query, ops.any(pairs, axis=3)),
        key=clear_masked(operands.key, seen),
        value=clear_masked(operands.value, seen),
    )
