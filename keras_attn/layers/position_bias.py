import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.owner import SublayerOwner
from keras_attn.layers.core.weighted import WeightedLayer, learned_vectors
from keras_attn.ops.tensors import Tensor

_MOST_ROWS = 2**20


class PositionBias(SublayerOwner):
    """Subclass this, and pass an instance as the `position_bias` of a self-attention or a block.

    `call` takes `(n,)` integer distances, each a key's position minus its query's, and gives
    `(n, num_heads)` numbers to add to the scores. It sees each distance once, not each pair, so
    a number may depend on nothing but its own distance. Layers given one instance share it.
    On a grid, it is called for each axis, and the results are added.

    Attributes:
        num_heads: The number of heads of the layer that holds it.

    Example:
        >>> class Decay(keras_attn.PositionBias):
        ...     def build(self, num_heads):
        ...         self.rates = self.add_weight(shape=(num_heads,), initializer="ones")
        ...     def call(self, distances):
        ...         return -self.rates * abs(keras.ops.cast(distances, "float32"))[:, None]
        >>> keras_attn.MultiHeadSelfAttention(2, position_bias=Decay())(keras.Input((5, 8))).shape
        (None, 5, 8)
    """

    def build(self, num_heads: int) -> None:
        """Make the weights."""

    def call(self, distances: Tensor) -> Tensor:
        raise NotImplementedError(f"`{type(self).__name__}` must define `call(self, distances)`.")

    def along(self, distances: Sequence[Tensor]) -> Tensor:
        """`(n, num_heads)`, from the `(n,)` distances along each axis."""
        return sum((self(x) for x in distances[1:]), self(distances[0]))

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        # Scores are in float32 under mixed precision too.
        return super().add_weight(*args, **{"autocast": False, **kwargs})

    def build_for(self, num_heads: int, axes: int = 1) -> None:
        """Build, and run once: that builds any sublayers, and shows a wrong shape."""
        if getattr(self, "num_heads", num_heads) != num_heads:
            raise ValueError(
                f"This `position_bias` already belongs to a layer with {self.num_heads} heads, so "
                f"one with {num_heads} cannot share it. Give that one its own."
            )
        self.num_heads: int = num_heads
        if not self.built:
            self.build(num_heads)
        shape = tuple(self.along([ops.arange(-3, 4, dtype="int32")] * axes).shape)
        if shape != (7, num_heads):
            raise ValueError(
                f"`{type(self).__name__}.call` must take distances of shape (7,) to "
                f"{(7, num_heads)}, one number for each head. It gave {shape}."
            )


class RelativePositionBias(WeightedLayer, PositionBias):
    """A learnt number for each head and distance, in a `table` of `(rows, num_heads)`.

    Pass an instance as the `position_bias` of a self-attention layer, a block or a stack.
    On a grid it has a row for each offset along all axes at once. For a window of side w, pass
    `max_distance=w - 1`, and the table is Swin's (Liu et al. 2021).

    Args:
        max_distance: Keys further away count as this far.
        buckets: If given, the number of rows, shared out as in T5 (Raffel et al. 2020): half for
            each sign, and of those half for exact distances and the rest for ranges that grow
            up to `max_distance`. Otherwise each distance has a row, from `-max_distance` up.
        bidirectional: If False, all later keys count as at distance 0, and the rows run backwards
            from there. That suits a causal layer.
        axes: How many axes the positions have. None takes that from its layer's first input.
        kernel_*: As in `Dense`, for the table, which by default starts as small normal numbers.
        **kwargs: Keras's `name` and `dtype`. Other options of `Dense` do not affect a table.

    Example:
        >>> bias = keras_attn.RelativePositionBias(max_distance=128, buckets=32)
        >>> keras_attn.MultiHeadSelfAttention(2, position_bias=bias)(keras.Input((5, 8))).shape
        (None, 5, 8)
    """

    def __init__(
        self,
        max_distance: int = 128,
        *,
        buckets: int | None = None,
        bidirectional: bool = True,
        axes: int | None = None,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**locals())
        fewest = 4 if bidirectional else 2
        if self.buckets and not 1 <= self.buckets // fewest < self.max_distance:
            raise ValueError(
                f"`buckets` must be at least {fewest}, and under {fewest} times `max_distance`. "
                f"Received: buckets={buckets} with max_distance={max_distance}"
            )

    def build_for(self, num_heads: int, axes: int = 1) -> None:
        self.axes: int = self.axes or axes
        super().build_for(num_heads, axes)

    def build(self, num_heads: int) -> None:
        self.axes = self.axes or 1
        self._side = self.buckets or int(self._rows().max()) + 1
        if self.axes > 1 and self._side**self.axes > _MOST_ROWS:
            raise ValueError(
                f"With max_distance={self.max_distance}, a table over {self.axes} axes would have "
                f"{self._side**self.axes:,} rows. Pass a smaller `max_distance`, or `buckets`."
            )
        self._table = learned_vectors(self, "table", (self._side**self.axes, num_heads))

    def call(self, distances: Tensor) -> Tensor:
        """`distances` are `(n,)`, or on a grid `(n, axes)`."""
        # Swin counts from the key to the query.
        along, rows = [distances] if self.axes == 1 else ops.unstack(-distances, axis=1), 0
        for apart in along:
            clipped = ops.clip(apart, -self.max_distance, self.max_distance) + self.max_distance
            rows = rows * self._side + ops.take(ops.convert_to_tensor(self._rows()), clipped)
        # The reshape makes the table's gradient dense, as every optimizer takes it.
        return ops.take(ops.reshape(self._table.kernel, self._table.shape), rows, axis=0)

    def along(self, distances: Sequence[Tensor]) -> Tensor:
        if len(distances) != self.axes:
            raise ValueError(
                f"This `RelativePositionBias` has a table for {self.axes} axes, but its layer's "
                f"inputs have {len(distances)}. Give that layer its own, or to count a grid's "
                'cells along its rows, pass `grid_positions="flat"`.'
            )
        return self(distances[0] if self.axes == 1 else ops.stack(distances, axis=1))

    def _rows(self) -> np.ndarray:
        """The row of each distance from `-max_distance` to `max_distance`."""
        distances = np.arange(-self.max_distance, self.max_distance + 1, dtype="int32")
        far = abs(distances) if self.bidirectional else np.maximum(-distances, 0)
        if not self.buckets:
            return distances + self.max_distance if self.bidirectional else far
        each = self.buckets // 2 if self.bidirectional else self.buckets
        exact = each // 2
        # In float32, so that a distance on the edge of a range falls where T5 has it.
        ratio = np.maximum(far, exact).astype("float32") / exact
        grown = np.log(ratio) / np.float32(math.log(self.max_distance / exact)) * (each - exact)
        rows = np.where(far < exact, far, np.minimum(exact + grown.astype("int32"), each - 1))
        return (rows + each * (distances > 0) * self.bidirectional).astype("int32")
