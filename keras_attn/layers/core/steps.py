"""A layer's one input as a line of steps, whether it came as a sequence or as a grid."""

from typing import Any, NamedTuple

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import with_mask
from keras_attn.ops.fast.packing import Packing
from keras_attn.ops.masks import mask_or_ones, real_positions, segment_positions
from keras_attn.ops.tensors import Shape, Tensor

SEQUENCE = "batch, steps, width"
STEP = "batch, width"
GRID = "batch, height, columns, width"


class Steps(NamedTuple):
    """A checked input.

    Attributes:
        x: `(batch, steps, width)`. A grid is read row by row.
        mask, segments: `(batch, steps)`, or None.
        grid: The batch size, height and columns of a grid, else None.
        packing, padded: Once it is `packed`, where its tokens came from.
    """

    x: Tensor
    mask: Tensor | None
    segments: Tensor | None
    grid: Shape | None
    packing: Packing | None = None
    padded: "Steps | None" = None

    @classmethod
    def of(cls, x: Tensor, mask: Tensor | None, segment_ids: Any = None) -> "Steps":
        """From an input and its mask, both checked."""
        segments = checks.segment_ids(segment_ids, x)
        if len(x.shape) == 3:
            return cls(x, mask, segments, None)
        return cls(flatten_grid(x), flatten_grid(mask), flatten_grid(segments), ops.shape(x)[:3])

    def packed(self) -> "Steps":
        """The real tokens alone, each as a row of one step, and so with no mask."""
        packing = Packing(mask_or_ones(self.mask, self.x))
        return Steps(packing.pack(self.x), None, packing.pick(self.segments), None, packing, self)

    def positions(self) -> Tensor:
        """For each step, the number of real steps before it in its own text."""
        if self.packing and self.padded:
            return self.packing.pick(self.padded.positions())
        mask = mask_or_ones(self.mask, self.x)
        if self.segments is None:
            return real_positions(mask)
        return segment_positions(self.segments, mask)

    def give_back(self, y: Tensor) -> Tensor:
        """A new `(batch, steps, width)` in the input's form, with its mask."""
        if self.packing and self.padded:
            return self.padded.give_back(self.packing.unpack(y))
        if self.grid is None:
            return with_mask(y, self.mask)
        mask = None if self.mask is None else ops.reshape(self.mask, self.grid)
        return with_mask(ops.reshape(y, (*self.grid, y.shape[-1])), mask)


def flatten_grid(x: Tensor | None) -> Tensor | None:
    """`(batch, height, columns, ...)` to `(batch, height * columns, ...)`."""
    if x is None:
        return None
    batch, height, columns, *rest = ops.shape(x)
    return ops.reshape(x, (batch, height * columns, *rest))


def refuse_grid(what: str, name: str = "value") -> None:
    """Refuse an image's grid for something that depends on the order of the keys."""
    raise ValueError(
        f"{what} needs a sequence of keys, but `{name}` is a grid ({GRID}). If reading order is "
        "meant, reshape it to (batch, keys, width)."
    )
