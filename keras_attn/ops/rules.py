"""Rules say which keys a query sees, and what is added to its scores.

A rule owns its tensors and names their axes. From those names alone, every fast path can cut,
gather or pad it, so a rule's methods never know whether they see the whole or a block.
"""

# ruff: noqa: RUF009
# `tensor` gives a dataclass's field, and no shared default.

import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple

from keras import ops

from keras_attn.ops import loops
from keras_attn.ops.masks import all_of
from keras_attn.ops.tensors import Tensor, at_least_one, dtype_of, shape_of
from keras_attn.patterns import Causal, Pattern, Places

KEY_RUN = 16
"""Every path keeps so many neighbouring keys together, with any hidden ones that it adds last."""


def tensor(axes: str) -> Any:
    """A field that holds None, a tensor, or a tuple of tensors.

    Args:
        axes: A letter for each axis: batch, heads, queries, keys, distances, or "." for any
            other. Those of the batch, heads and queries may have size 1, and are broadcast.
    """
    return dataclasses.field(default=None, metadata={"axes": axes})


class Band(NamedTuple):
    """No query sees a key more than `radius` real keys from its centre, `(batch, queries)`.

    Attributes:
        ordered: Each centre is the one before it, or one more.
    """

    centres: Tensor
    radius: int
    ordered: bool


@dataclasses.dataclass(frozen=True)
class Rule:
    """Each result broadcasts to the scores, `(batch, heads, queries, keys)`. None has no effect.

    Attributes:
        hides_blocks: Whether neighbouring queries miss so many keys that skipping those pays.
        bounded: Whether the bias is finite and of modest size, also for hidden pairs.
    """

    hides_blocks: ClassVar[bool] = False
    bounded: ClassVar[bool] = True

    def visible(self) -> Tensor | None:
        """True where a query may see a key."""
        return None

    def bias(self) -> Tensor | None:
        """Added to the scores."""
        return None

    def factor(self) -> Tensor | None:
        """Multiplies the weights."""
        return None

    def reach(self) -> Tensor | None:
        """True at least for the keys that any query sees. It need not try every pair."""
        visible = self.visible()
        return None if visible is None else ops.any(visible, axis=2, keepdims=True)

    def order(self) -> Tensor | None:
        """`(queries,)` numbers by which to sort the queries, so that neighbours see alike."""
        return None

    def band(self) -> Band | None:
        """The window that holds all that it shows, if it has one."""
        return None

    @property
    def is_causal(self) -> bool:
        """Whether it hides exactly the keys whose index is past some number for each query."""
        return False

    def has(self, method: str) -> bool:
        """Whether it overrides this method."""
        return getattr(type(self), method) is not getattr(Rule, method)


def of_queries(x: Tensor) -> Tensor:
    """`(batch, queries)` in the shape of the scores. TFLite has no op for `x[:, None]`."""
    return ops.expand_dims(x, (1, 3))


def of_keys(x: Tensor) -> Tensor:
    """`(batch, keys)` in the shape of the scores."""
    return ops.expand_dims(x, (1, 2))


@dataclasses.dataclass(frozen=True)
class Padding(Rule):
    """The real queries and keys. A query that is not real gets zeros."""

    queries: Tensor | None = tensor("bq")
    keys: Tensor | None = tensor("bk")

    def visible(self) -> Tensor | None:
        return None if self.keys is None else of_keys(self.keys)


@dataclasses.dataclass(frozen=True)
class Allowed(Rule):
    """A user's `attention_mask`."""

    mask: Tensor = tensor("bhqk")

    def visible(self) -> Tensor:
        return self.mask


@dataclasses.dataclass(frozen=True)
class Added(Rule):
    """A user's `attention_bias`."""

    numbers: Tensor = tensor("bhqk")
    bounded = False

    def bias(self) -> Tensor:
        return self.numbers


@dataclasses.dataclass(frozen=True)
class Segments(Rule):
    """A query sees only the keys that have its id."""

    queries: Tensor = tensor("bq")
    keys: Tensor = tensor("bk")
    hides_blocks = True

    def visible(self) -> Tensor:
        return ops.equal(of_queries(self.queries), of_keys(self.keys))

    def reach(self) -> Tensor:
        lowest, highest = (end(self.queries, 1, keepdims=True) for end in (ops.min, ops.max))
        return of_keys(all_of(self.keys >= lowest, self.keys <= highest))


@dataclasses.dataclass(frozen=True)
class Patterned(Rule):
    """A pattern over the places of the queries and the keys.

    Attributes:
        centres: Set if the keys' places count the real keys of the row: whether the queries'
            places rise by at most one at each step, or lie anywhere.
    """

    pattern: Pattern
    queries: tuple[Tensor, ...] = tensor("bq")
    keys: tuple[Tensor, ...] = tensor("bk")
    centres: Literal["rising", "anywhere"] | None = None
    hides_blocks = True

    def visible(self) -> Tensor:
        return self.pattern._sees(*self._places())

    def reach(self) -> Tensor:
        return self.pattern._reaches(*self._places())

    def order(self) -> Tensor | None:
        if len(self.queries) == 1:
            return None
        # A grid is read in strips, column by column. The row with most real cells sets the order.
        fullest = ops.argmax(ops.sum(at_least_one(self.queries[0], 0), axis=1))
        *across, along = (ops.take(at_least_one(x, 0), fullest, axis=0) for x in self.queries[1:])
        (height, shift), strip = self.pattern._strips, 0
        for line in across:
            strip = 1024 * (strip + (line + -shift % height) // height)
        return strip + along

    def band(self) -> Band | None:
        if self.centres is None or (radius := self.pattern._radius) is None:
            return None
        return Band(self.queries[0], radius, self.centres == "rising")

    @property
    def is_causal(self) -> bool:
        return type(self.pattern) is Causal

    def _places(self) -> tuple[Places, Places]:
        return [*map(of_queries, self.queries)], [*map(of_keys, self.keys)]


def indices(size: int | Tensor) -> Tensor:
    """`(1, size)`: the places of steps that all count, in every row."""
    return ops.expand_dims(ops.arange(size, dtype="int32"), 0)


def causal(queries: int | Tensor, keys: int | Tensor, offset: int | Tensor) -> Rule:
    """Of so many queries and keys, query i sees key j when `j <= i + offset`."""
    places = (indices(keys),)
    same = queries is keys or (
        isinstance(queries, int) and isinstance(keys, int) and queries == keys
    )
    if same and isinstance(offset, int) and offset == 0:
        return Patterned(Causal(), places, places)
    return Patterned(Causal(), (indices(queries) + offset,), places)


@dataclasses.dataclass(frozen=True)
class ByDistance(Rule):
    """Adds `table[head, key - query, 0]`, where the keys' numbers are raised to index the table.

    Attributes:
        table: `(heads, distances, run)`. If each key's number is one more than the last, a line
            can hold the biases of a whole run of keys, which are far quicker to copy together.
    """

    table: Tensor = tensor("hd.")
    queries: Tensor = tensor("bq")
    keys: Tensor = tensor("bk")

    def bias(self) -> Tensor:
        heads, rows, run = shape_of(self.table)
        first = self.keys if run == 1 else self.keys[:, ::run]
        # Only hidden pairs lie outside the table.
        lines = ops.clip(of_keys(first) - of_queries(self.queries), 0, rows - 1)
        lines = lines + ops.reshape(ops.arange(heads, dtype="int32") * rows, (1, heads, 1, 1))
        found = loops.gather(ops.reshape(self.table, (-1, run)), lines)
        batch, _, queries, runs = shape_of(lines)
        found = ops.reshape(found, (batch, heads, queries, runs * run))
        return found if run == 1 else found[:, :, :, : shape_of(self.keys)[1]]


@dataclasses.dataclass(frozen=True)
class Bell(Rule):
    """Multiplies the weights by a Gaussian around each query's centre."""

    deviation: float
    centres: Tensor = tensor("bq")
    keys: Tensor = tensor("bk")

    def factor(self) -> Tensor:
        apart = of_keys(ops.cast(self.keys, dtype_of(self.centres))) - of_queries(self.centres)
        return ops.exp(-0.5 * ops.square(apart / self.deviation))
