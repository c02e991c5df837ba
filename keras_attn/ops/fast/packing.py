"""The real tokens of a padded batch as one matrix, so that no work is spent on padding."""

from keras import ops

from keras_attn.ops import graphs, loops, target
from keras_attn.ops.masks import real_lengths, real_positions
from keras_attn.ops.sizes import rounded_count
from keras_attn.ops.tensors import Tensor, Tensors, shape_of

# The least work, as steps times the square of their width, that repays the moving.
LEAST_WORK = {"in a graph": 2**22, "eagerly": 2**25}


def packing_pays(x: Tensor, mask: Tensor | None) -> bool:
    """Whether a `(batch, steps, width)` tensor can be packed here, and is large enough."""
    where = target.current()
    if mask is None or where.by_length or where.longest == 0 or not where.suits_ragged_work(x):
        return False
    batch, steps, width = x.shape
    if not where.tracing:
        padding = batch * steps - int(ops.sum(real_lengths(mask)))
        return padding * width**2 >= LEAST_WORK["eagerly"]
    if batch == 1:  # Such a graph may be for a phone, whose runtime wants fixed shapes.
        return False
    return None in (batch, steps) or batch * steps * width**2 >= LEAST_WORK["in a graph"]


class Packing:
    """Where the real tokens of a `(batch, steps)` mask lie. Packed, each is a row of one step.

    A few rows of zeros follow them, which keeps the sizes few.
    """

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        found = graphs.shared(_indices, None, {"real": ops.reshape(mask, (-1,))})
        self._places, self._numbers = found["places"], found["numbers"]

    def pack(self, x: Tensor) -> Tensor:
        """`(batch, steps, width)` to `(tokens, 1, width)`."""
        return loops.move(ops.reshape(x, (-1, 1, x.shape[-1])), self._places, self._numbers)

    def unpack(self, packed: Tensor) -> Tensor:
        """The inverse of `pack`, with zeros at the padding."""
        lines = loops.move(packed, self._numbers, self._places)
        return ops.reshape(lines, (*shape_of(self.mask), packed.shape[-1]))

    def pick(self, numbers: Tensor | None) -> Tensor | None:
        """`(batch, steps)` integers, or `(batch, 1)` for whole rows, to `(tokens, 1)`."""
        if numbers is None:
            return None
        lines = ops.reshape(ops.broadcast_to(numbers, shape_of(self.mask)), (-1, 1))
        return ops.take(ops.pad(lines, [(0, 1), (0, 0)]), self._places, axis=0)


def _indices(_: None, tensors: Tensors) -> Tensors:
    """Each token's place in the batch, and each place's token. Past the end means none."""
    real = tensors["real"]
    places, everywhere = ops.nonzero(real)[0], shape_of(real)[0]
    size = rounded_count(real_lengths(real), everywhere)
    filling = ops.zeros((size - shape_of(places)[0],), "int32") + everywhere
    numbers = ops.where(real, real_positions(real), size)
    return {"places": ops.concatenate([places, filling]), "numbers": numbers}
