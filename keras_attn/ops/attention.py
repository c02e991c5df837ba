"""The core of every mechanism: score, align under a mask, combine."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from keras import ops

from keras_attn.ops import alignment, target
from keras_attn.ops.masks import all_of, clear_masked, non_empty, zero_masked, zero_unless
from keras_attn.ops.noise import drop
from keras_attn.ops.rules import Allowed, Padding, Rule, of_queries
from keras_attn.ops.scores import dot_scores
from keras_attn.ops.tensors import Tensor, dtype_of, grouped_matmul, shape_of, widen


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The choices that make a mechanism. Hashable: equal recipes share compilations.

    Attributes:
        score: A function from `scores`.
        skips_hidden: The score also takes `wanted=`, a mask of the pairs that it must compute.
        align: A function from `alignment`.
        softcap: c in `c · tanh(score / c)`, taken before any bias.
        dropout: The share of weights to drop when there is a seed.
        return_weights: Give the weights in place of the context, which `combine` makes of them.
    """

    score: Callable = dot_scores
    align: Callable = alignment.soft
    softcap: float | None = None
    dropout: float = 0.0
    return_weights: bool = False
    skips_hidden: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it is the context of a softmax of dot products, dropout aside."""
        return self == Recipe(dropout=self.dropout)


class Operands(NamedTuple):
    """The tensors of one attention. Whatever the masks hide must be finite.

    Attributes:
        query: `(batch, heads, queries, width)`, projected.
        key: `(batch, groups, keys, width)`, projected.
        value: `(batch, groups, keys, value width)`. Neighbouring heads share a group.
        parameters: Further arguments of the score kernel.
        rules: All that hides a key or adds to a score. At most one is a `Padding`.
        seed: Given in training, to turn on dropout and sampling.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    parameters: tuple[Tensor, ...] = ()
    rules: tuple[Rule, ...] = ()
    seed: Tensor | None = None

    @property
    def padding(self) -> Padding:
        return next((rule for rule in self.rules if isinstance(rule, Padding)), Padding())

    def with_key_mask(self, keys: Tensor) -> "Operands":
        others = (rule for rule in self.rules if not isinstance(rule, Padding))
        return self._replace(rules=(Padding(self.padding.queries, keys), *others))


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


def attend(recipe: Recipe, operands: Operands) -> Attended:
    """Weigh the values by each query's alignment with the keys that it can see."""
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
    visible = visible_keys(operands)
    scores = score(recipe, operands, visible)
    where, dtype = target.current(), dtype_of(operands.value)
    if visible is not None and where.portable and all(rule.bounded for rule in operands.rules):
        weights, statistics = _align_for_int8(recipe, scores, visible, operands.seed)
    else:
        if visible is not None:
            hidden = ops.cast(ops.logical_not(visible), dtype_of(scores))
            scores = scores + hidden * alignment.HIDDEN
        if where.is_xla_on_gpu and "16" in dtype and recipe.align is alignment.soft:
            # Counted down from the highest, scores lose no more in 16 bits than their weights will.
            top = ops.max(ops.stop_gradient(scores), -1, keepdims=True, initial=alignment.HIDDEN)
            scores = ops.cast(scores - top, dtype)
        weights, statistics = recipe.align(scores, operands.seed)
    for rule in operands.rules:
        if (factor := rule.factor()) is not None:
            weights = weights * ops.cast(factor, dtype_of(weights))
    kept = drop(weights, recipe.dropout, operands.seed)
    return weights, kept, active_queries(operands, visible, weights.shape[1]), statistics


def visible_keys(operands: Operands) -> Tensor | None:
    """Which keys each query may see, in a shape that broadcasts to the scores."""
    return all_of(*(rule.visible() for rule in operands.rules))


def score(recipe: Recipe, operands: Operands, visible: Tensor | None) -> Tensor:
    """The scores, capped and biased, in at least float32."""
    options = {"wanted": _of_real_queries(visible, operands)} if recipe.skips_hidden else {}
    scores = widen(recipe.score(operands.query, operands.key, *operands.parameters, **options))
    if recipe.softcap:
        scores = recipe.softcap * ops.tanh(scores / recipe.softcap)
    for bias in biases(operands, visible):
        scores = scores + ops.cast(bias, dtype_of(scores))
    return scores


def biases(operands: Operands, visible: Tensor | None) -> list[Tensor]:
    found = []
    for rule in operands.rules:
        if (bias := rule.bias()) is not None:
            used = None if rule.bounded else _of_real_queries(visible, operands)
            found.append(bias if used is None else zero_unless(used, bias))
    return found


def active_queries(operands: Operands, visible: Tensor | None, heads: int) -> Tensor | None:
    """`(batch, heads, queries)`: the real queries that see a key. None if all are known to."""
    if visible is not None:
        seeing = ops.any(visible, axis=-1)
    else:
        rows = non_empty(None, operands.key, axis=2)
        seeing = None if rows is None else ops.expand_dims(rows, (1, 2))
    real = operands.padding.queries
    active = all_of(seeing, None if real is None else ops.expand_dims(real, 1))
    batch, _, queries, _ = shape_of(operands.query)
    return None if active is None else ops.broadcast_to(active, (batch, heads, queries))


def _align_for_int8(
    recipe: Recipe, scores: Tensor, visible: Tensor, seed: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """An export may be turned into int8, whose 256 levels must span the scores.

    So hidden keys lie only just far enough below the rest, and the weight left to them is removed.
    """
    shown = ops.cast(visible, dtype_of(scores))
    scores = scores * shown
    # Of sizes, since the converter would cut the scores down to the range of their minimum.
    largest = ops.max(ops.abs(scores), axis=-1, keepdims=True, initial=0.0)
    below = 1.01 * largest + alignment.FAR_ENOUGH
    weights, statistics = recipe.align(scores - (1 - shown) * below, seed)
    return weights * shown, statistics


def _of_real_queries(visible: Tensor | None, operands: Operands) -> Tensor | None:
    real = operands.padding.queries
    return all_of(visible, None if real is None else of_queries(real))


def in_use(allowed: Tensor, real_queries: Tensor | None) -> tuple[Tensor, Tensor]:
    """The queries that an `attention_mask` lets see a key, and the keys that it lets be seen."""
    pairs = ops.any(allowed, axis=1)
    seen = pairs if real_queries is None else all_of(pairs, ops.expand_dims(real_queries, 2))
    return ops.any(pairs, axis=2), ops.any(seen, axis=1)


def clear_unused(operands: Operands) -> Operands:
    """Clear what `attention_mask` hides everywhere: a weight of 0 does not cancel a NaN."""
    for rule in operands.rules:
        if isinstance(rule, Allowed):
            asking, seen = (
                ops.expand_dims(x, 1) for x in in_use(rule.mask, operands.padding.queries)
            )
            query, key, value = map(clear_masked, operands[:3], (asking, seen, seen))
            return operands._replace(query=query, key=key, value=value)
    return operands
