"""Which number among a model's outputs is explained, and how a card words it."""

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


class Answer(NamedTuple):
    """What the model said of one row. `key` words a positive score, and a negative one."""

    prediction: Any
    title: str
    note: str = ""
    key: tuple[str, ...] = ()
    probability: float | None = None


def class_key(name: str) -> tuple[str, str]:
    return f"for “{name}”", "against it"


def target_of(outputs: Any, target: Any) -> Target:
    number, output, target = _output(outputs, target)
    rows, shape = len(output), output.shape[1:] or (1,)
    if target is None and _is_vector(output):
        return Target(number, output.reshape(rows, -1).argmax(axis=1), np.ones(rows))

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


def _output(outputs: Any, target: Any) -> tuple[int, np.ndarray, Any]:
    """The number of the output that `target` names, that output, and the target inside it."""
    parts, number = keras.tree.flatten(outputs), 0
    keys = [path[0] for path, _ in keras.tree.flatten_with_path(outputs) if path]
    if isinstance(target, dict) and len(target) == 1 and next(iter(target)) in keys:
        ((key, target),) = target.items()
        number = keys.index(key)
    elif isinstance(target, dict) or (isinstance(outputs, dict) and parts[1:]):
        raise ValueError(
            f"The model's outputs are {keys or 'one tensor'}. Choose one, as in "
            f"`target={{{(keys or [0])[0]!r}: None}}`. Received: target={target!r}"
        )
    return number, as_floats(parts[number]), target


def _is_vector(output: Any) -> bool:
    return math.prod(output.shape[1:-1]) == 1


def answers(model: Any, outputs: Any, target: Any, labels: Any) -> tuple[Target, list] | None:
    """None if the output is many numbers, of which no `target` chooses one."""
    first, *others = keras.tree.flatten(outputs)
    if target is None and (not _is_vector(first) or (others and isinstance(outputs, dict))):
        return None
    number, output, target = _output(outputs, target)
    values = output.reshape(len(output), -1)
    last = model
    if others:  # Only a functional model says which layer gives each output.
        own = getattr(model, "output_names", [])[number : number + 1]
        last = next((x for x in getattr(model, "layers", ()) if x.name in own), None)
    chances = _chances(model, last, values, len(labels or ())) if _is_vector(output) else None
    width = (output.shape[1:] or (1,))[-1] if chances is None else chances.shape[1]
    if labels is not None and len(labels) != width:
        raise ValueError(f"`labels` must name each of the {width} outputs. Received: {len(labels)}")
    _, cells, signs = target_of(output if chances is None else chances, target)
    if chances is None:
        said = [_number(np.atleast_1d(x), n, labels) for x, n in zip(output, cells, strict=True)]
    else:
        names = labels or [f"class {n}" for n in range(width)]
        said = [_class(x, n, names) for x, n in zip(chances, cells, strict=True)]
    if width > values.shape[1]:  # What speaks for the first of two classes lowers the one output.
        cells, signs = 0 * cells, 2.0 * cells - 1
    return Target(number, cells, signs), said


def _chances(model: Any, last: Any, values: np.ndarray, labels: int) -> np.ndarray | None:
    """`(rows, classes)`, if the outputs are probabilities or the loss takes them for logits."""
    loss, is_single = getattr(model, "loss", None), values.shape[1] == 1
    while getattr(last, "layers", None):
        last = last.layers[-1]
    is_sigmoid = getattr(last, "activation", None) is keras.activations.sigmoid
    is_pair, are_shares = is_single and labels == 2, not ((values < 0) | (values > 1)).any()
    sum_to_one = not is_single and np.allclose(values.sum(axis=1), 1, 0.02)
    if getattr(loss, "from_logits", False) or (is_pair and not are_shares):
        is_binary = is_single or "Binary" in type(loss).__name__
        values = as_floats((ops.sigmoid if is_binary else ops.softmax)(values))
    elif not (are_shares and (is_sigmoid or is_pair or sum_to_one)):
        return None
    return np.hstack([1 - values, values]) if is_single and labels != 1 else values


def _class(chances: np.ndarray, cell: int, names: list[str]) -> Answer:
    best, note = chances.argmax(), f"probability {chances.max():.2f}"
    note += f" · {names[cell]} has {chances[cell]:.2f}" * int(cell != best)
    return Answer(names[best], names[best], note, class_key(names[cell]), float(chances[best]))


def _number(output: np.ndarray, cell: int, labels: list[str] | None) -> Answer:
    *steps, column = map(int, np.unravel_index(cell, output.shape))
    name = labels[column] if labels else f"output {column}" if output.shape[-1] > 1 else "output"
    name += f" at step {', '.join(map(str, steps))}" * (math.prod(output.shape[:-1]) > 1)
    value = float(output.flat[cell])
    shown = f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
    prediction = name if labels and output.ndim == 1 and len(output) > 1 else value
    return Answer(prediction, f"{name} = {shown}", key=(f"raises {name}", "lowers it"))
