"""Cutting tensors into a grid of rows by queries, and joining the results of its cells."""

from typing import NamedTuple

from keras import ops

from keras_attn.ops.sizes import Size, pad_axis
from keras_attn.ops.tensors import Tensor


class Grid(NamedTuple):
    """The batch in `row_parts` parts of `rows`, and the queries in `query_parts` of `queries`."""

    row_parts: Size
    rows: Size
    query_parts: Size
    queries: Size

    def cut(self, x: Tensor, axes: str | list[str]) -> Tensor:
        """Give `x` two leading axes, for the grid. Each is 1 unless `axes` has its "b" or "q"."""
        parts = {"q": (self.query_parts, self.queries), "b": (self.row_parts, self.rows)}
        for done, (letter, (count, size)) in enumerate(parts.items()):
            if letter not in axes:
                x = ops.expand_dims(x, 0)
                continue
            axis, shape = axes.index(letter) + done, ops.shape(x)
            x = pad_axis(x, axis, count * size)
            x = ops.reshape(x, (*shape[:axis], count, size, *shape[axis + 1 :]))
            x = ops.moveaxis(x, axis, 0)
        return x

    def join(self, cells: Tensor) -> Tensor:
        """`(cells, rows, heads, queries, ...)` to `(all rows, heads, all queries, ...)`."""
        _, _, heads, _, *rest = ops.shape(cells)
        grid = (self.row_parts, self.query_parts, self.rows, heads, self.queries, *rest)
        whole = (self.row_parts * self.rows, heads, self.query_parts * self.queries, *rest)
        return ops.reshape(ops.moveaxis(ops.reshape(cells, grid), 1, 3), whole)
