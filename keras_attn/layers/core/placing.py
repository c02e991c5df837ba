"""Where a self-attention's queries and keys lie, and the rules that depend on it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras import ops

from keras_attn.layers.core.steps import Steps, refuse_grid
from keras_attn.ops import target
from keras_attn.ops.fast.packing import Packing
from keras_attn.ops.rules import KEY_RUN, ByDistance, Patterned, Rule, indices
from keras_attn.ops.sizes import Size
from keras_attn.ops.tensors import Tensor, shape_of
from keras_attn.patterns import Pattern


class Placing(NamedTuple):
    queries: tuple[Tensor, ...]  # The count of real steps before each, then a grid's coordinates.
    keys: tuple[Tensor, ...]
    extents: tuple[Size, ...]  # How many places there can be, in the same order.
    whole_rows: bool = False  # The counts run through the whole row, with no segments.
    in_order: bool = False  # They are also 0, 1, 2 and so on, in one row that stands for all.
    flat: bool = False  # Distances and angles on a grid follow the counts, not the coordinates.

    def along(self, places: tuple) -> tuple:
        """Those of the places, or of the extents, in which distances are measured."""
        return places[:1] if self.flat else places[1:] or places

    def rule_of(self, pattern: Pattern) -> Rule:
        on_grid = len(self.queries) > 1
        if on_grid and pattern._looks_ahead is not None:
            refuse_grid(f"The pattern {pattern!r}", "inputs")
        return Patterned(
            pattern, self.queries, self.keys, "rising" if self.whole_rows and not on_grid else None
        )

    def rule_of_bias(self, bias: Callable[[Sequence[Tensor]], Tensor]) -> Rule:
        """The rule that adds `bias(distances along each axis)`, which is `(n, heads)`."""
        sides = [2 * extent + 1 for extent in self.along(self.extents)]
        where, rows = target.current(), math.prod(sides)
        # Runs spare a slow gather, which XLA and a GPU do not have.
        runs = self.in_order and len(sides) == 1 and where.can_compile
        run = KEY_RUN if runs and not (where.gpu or where.portable) else 1

        # An offset along all axes is one number, whose digits are in the base of their sides.
        numbers = ops.arange(rows + run - 1, dtype="int32")
        distances: list[Tensor] = []
        for side in sides[:0:-1]:
            distances.insert(0, numbers % side - side // 2)
            numbers = numbers // side
        biases = bias([numbers - sides[0] // 2, *distances])
        query, key = 0, 0
        for side, of_query, of_key in zip(
            sides, self.along(self.queries), self.along(self.keys), strict=True
        ):
            query, key = query * side + of_query, key * side + of_key + side // 2
        lines = ops.stack([biases[start : start + rows] for start in range(run)], axis=2)
        return ByDistance(ops.transpose(lines, (1, 0, 2)), query, key)


def placing_of(steps: Steps, packing: Packing | None, flat: bool) -> Placing:
    length, whole_rows = shape_of(steps.x)[1], steps.segments is None
    pick: Callable = packing.pick if packing else lambda x: x
    in_order = whole_rows and (packing is not None or steps.mask is None)
    counts = indices(length) if in_order else pick(steps.positions())
    places = (counts, *map(pick, steps.coordinates()))
    return Placing(places, places, (length, *(steps.grid or ())[1:]), whole_rows, in_order, flat)
