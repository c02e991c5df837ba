"""What the layers for convolutional networks share."""

from typing import Any

import keras
from keras import ops

from keras_attn.layers.core.projection import Projection
from keras_attn.layers.core.steps import GRIDS, SEQUENCE
from keras_attn.ops.masks import zero_masked
from keras_attn.ops.tensors import Shape, Tensor

PLACES = (SEQUENCE, *GRIDS)


class Excitation:
    """`W₂ relu(W₁ z + b₁) + b₂` through `width // ratio` units: a score for each channel."""

    def __init__(self, owner: Any, width: int, ratio: int) -> None:
        units = max(width // ratio, 1)
        self._hidden = Projection(owner, "hidden_kernel", (width, units), initializer=_one_alive)
        self._output = Projection(owner, "output_kernel", (units, width))

    def __call__(self, pooled: Tensor) -> Tensor:
        return self._output(self._hidden(pooled, ops.relu))


def channel_gates(scores: Tensor, counts: Tensor) -> Tensor:
    """The sigmoid of `(batch, width)` scores, and zeros for a row with no real place."""
    return zero_masked(ops.sigmoid(scores), counts[:, 0] > 0)


def scale_channels(x: Tensor, gates: Tensor) -> Tensor:
    """`(batch, *places, width)` times `(batch, width)`."""
    return x * ops.expand_dims(gates, tuple(range(1, len(x.shape) - 1)))


def place_gates(scores: Tensor, mask: Tensor | None) -> Tensor:
    """From `(batch, *places, 1)` scores to `(batch, *places)` gates, which are zero at padding."""
    return ops.squeeze(zero_masked(ops.sigmoid(scores), mask), -1)


def _one_alive(shape: Shape, dtype: str) -> Tensor:
    """Glorot's, but the first unit is the mean of the channels.

    Pooled over a ReLU's outputs, all images look much alike. So a random unit is on for all of
    them or for none, and with only one or two the gate would often start dead.
    """
    random = keras.initializers.GlorotUniform()(shape, dtype)
    return ops.concatenate([ops.full((shape[0], 1), 1 / shape[0], dtype), random[:, 1:]], axis=1)
