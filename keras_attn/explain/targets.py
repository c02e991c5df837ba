"""Which number among a model's outputs is explained."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_attn.explain.gradients import as_floats
from keras_attn.ops.tensors import Tensor


class Target(NamedTuple):
    """For each row, a cell of the flattened output of that `number`, and a factor of 1 or -1."""

    number: int
    cells: np.ndarray
    signs: np.ndarray

    def take(self, rows: Any) -> "Target":
        return Target(self.number, self.cells[rows], self.signs[rows])

    def pick(self, outputs: Any) -> Tensor:
        """`(rows,)` in float32."""
        flat = ops.reshape(keras.tree.flatten(outputs)[self.number], (len(self.cells), -1))
        chosen = ops.take_along_axis(flat, self.cells[:, None].astype("int32"), axis=1)[:, 0]
        return ops.multiply(ops.cast(chosen, "float32"), self.signs.astype("float32"))

    def factor(self, shape: tuple[int, ...]) -> np.ndarray:
        """What `pick` multiplies an output of that shape by."""
        chosen = np.arange(math.prod(shape[1:])) == self.cells[:, None]
        return (chosen * self.signs[:, None]).reshape(shape).astype("float32")


def has_default(outputs: Any) -> bool:
    """Whether the first output is one number or a vector of classes, and plainly the first."""
    parts = keras.tree.flatten(outputs)
    is_first = len(parts) == 1 or not isinstance(outputs, dict)
    return is_first and sum(size > 1 for size in parts[0].shape[1:-1]) == 0


def target_of(outputs: Any, target: Any) -> Target:
    """From what a caller passes as `target`."""
    parts, number = keras.tree.flatten(outputs), 0
    shapes = keras.tree.map_structure(lambda x: str(tuple(x.shape)), outputs)
    keys = [path[0] for path, _ in keras.tree.flatten_with_path(outputs) if path]
    if isinstance(target, dict) and len(target) == 1 and next(iter(target)) in keys:
        ((key, target),) = target.items()
        number = keys.index(key)
    elif isinstance(target, dict) or (isinstance(outputs, dict) and parts[1:]):
        raise ValueError(
            f"The model's outputs are {shapes}. Choose one, as in `target={{{(keys or [0])[0]!r}: "
            f"None}}`. Received: target={target!r}"
        )
    output = as_floats(parts[number])
    rows, shape = len(output), output.shape[1:] or (1,)
    if target is None and has_default(output):
        return Target(number, output.reshape(rows, math.prod(shape)).argmax(axis=1), np.ones(rows))

    index = np.asarray(ops.convert_to_numpy(target) if ops.is_tensor(target) else target)
    is_per_row = index.ndim > 0 and not isinstance(target, tuple)
    if index.dtype.kind in "iu" and index.size and (not is_per_row or len(index) == rows):
        index = index.reshape(rows if is_per_row else 1, -1)
        sizes = shape if index.shape[1] == len(shape) else [x for x in shape if x > 1]
        if index.shape[1] == len(sizes) and (abs(index + 0.5) < sizes).all():
            cells = np.ravel_multi_index(tuple(index.T), sizes, mode="wrap")
            return Target(number, np.resize(cells, rows), np.ones(rows))
    example = "0" if len(shape) == 1 else str((0,) * len(shape))
    raise ValueError(
        f"For each row the model gives an output of shape {shape}. `target` must be an index into "
        f"that, such as `target={example}`, or a list with one for each of the {rows} rows. "
        f"Received: target={target!r:.80}"
    )
