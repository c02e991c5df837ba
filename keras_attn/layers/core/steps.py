"""A layer's input as a line of steps, from a sequence or a grid, and the masks given for it."""

import math
from typing import Any, NamedTuple

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import with_mask
from keras_attn.ops.attention import in_use
from keras_attn.ops.masks import mask_or_ones, real_positions, segment_positions, zero_unless
from keras_attn.ops.rules import Rule
from keras_attn.ops.tensors import Shape, Tensor, shape_of


class Steps(NamedTuple):
    """An input and its mask, both checked. A grid is read row by row."""

    x: Tensor  # (batch, steps, width)
    mask: Tensor | None  # (batch, steps)
    segments: Tensor | None  # (batch, steps)
    grid: Shape | None  # The batch size and the size of each axis of a grid.

    @classmethod
    def of(cls, x: Tensor, mask: Tensor | None, segment_ids: Any = None) -> "Steps":
        segments = checks.segment_ids(segment_ids, x)
        if len(x.shape) == 3:
            return cls(x, mask, segments, None)
        *grid, width = shape_of(x)
        line = (grid[0], math.prod(grid[1:]))
        mask, segments = (None if y is None else ops.reshape(y, line) for y in (mask, segments))
        return cls(ops.reshape(x, (*line, width)), mask, segments, tuple(grid))

    def positions(self) -> Tensor:
        """For each step, the number of real steps before it in its own text."""
        mask = mask_or_ones(self.mask, self.x)
        if self.segments is None:
            return real_positions(mask)
        return segment_positions(self.segments, mask)

    def coordinates(self) -> tuple[Tensor, ...]:
        """For each axis of a grid and each cell, how many lines before it hold a real cell."""
        if self.grid is None:
            return ()
        real, found = ops.reshape(mask_or_ones(self.mask, self.x), self.grid), []
        for axis in (axes := range(1, len(self.grid))):
            others = tuple(other for other in axes if other != axis)
            counts = ops.expand_dims(real_positions(ops.any(real, axis=others)), others)
            found.append(ops.reshape(ops.broadcast_to(counts, self.grid), shape_of(self.x)[:2]))
        return tuple(found)

    def give_back(self, y: Tensor) -> Tensor:
        """A new `(batch, steps, width)` in the input's form, with its mask."""
        if self.grid is None:
            return with_mask(y, self.mask)
        mask = None if self.mask is None else ops.reshape(self.mask, self.grid)
        return with_mask(ops.reshape(y, (*self.grid, y.shape[-1])), mask)


def refuse_grid(what: str, name: str = "value") -> None:
    raise ValueError(
        f"{what} needs a sequence of keys, but `{name}` is a grid ({checks.GRID}). If reading "
        "order is meant, reshape it to (batch, keys, width)."
    )


def over_itself(steps: Steps, mask: Any, bias: Any, heads: int) -> tuple[Tensor, list[Rule]]:
    """A self-attention's inputs and rules. NaN and ±inf in a step that none may see become 0.

    A weight of 0 does not cancel a NaN, and one that reaches a projection spoils its gradient.
    """
    batch, length, _ = steps.x.shape
    rules = checks.given_rules(mask, bias, (batch, heads, length, length))
    if not rules:
        return steps.x, rules
    seen = ops.expand_dims(in_use(rules[0].mask, steps.mask)[1], -1)
    return zero_unless(ops.logical_or(seen, ops.isfinite(steps.x)), steps.x), rules
