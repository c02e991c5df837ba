"""Finding the padding in a user's batch."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_attn.layers.core.sublayers import all_layers
from keras_attn.testing.tracing import Trace, Value

SAY_WHERE = "pass `real_steps`, a boolean (batch, steps) array that is False at the padding"


@dataclass(eq=False)
class Input:
    """One of the model's inputs. `real` is False at its padding, and None if it has none."""

    name: str
    array: np.ndarray
    real: np.ndarray | None = None
    is_mask: bool = False
    holds_anything: bool = False  # Its padding is marked by another input, not by its own values.

    def kept(self, row: int) -> dict[int, np.ndarray]:
        """For each axis on which this row is padded, True at the real steps."""
        if self.real is None or not self.real[row].any():
            return {}
        real = self.real[row]
        axes = range(real.ndim)
        kept = {a + 1: real.any(tuple(other for other in axes if other != a)) for a in axes}
        if self.is_mask and real.ndim == 1:  # It may be (batch, queries, keys).
            kept = {a: real for a in range(1, self.array.ndim) if self.array.shape[a] == len(real)}
        return {axis: steps for axis, steps in kept.items() if not steps.all()}

    def unpadded(self, row: int) -> np.ndarray:
        """One row, as a batch of its own."""
        array = self.array[row : row + 1]
        for axis, steps in self.kept(row).items():
            array = array.compress(steps, axis)
        return array


def mark_as_given(inputs: list[Input], real_steps: Any) -> None:
    """Mark the padding where the user says that it is."""
    is_nest = isinstance(real_steps, dict) or (
        isinstance(real_steps, list | tuple) and any(np.ndim(x) != 1 for x in real_steps)
    )
    given = keras.tree.flatten(real_steps) if is_nest else [real_steps] * len(inputs)
    if len(given) != len(inputs):
        raise ValueError(
            f"`real_steps` has {len(given)} entries for {len(inputs)} inputs. Give one array, or "
            "the structure of `inputs` with None for an input that has no padding."
        )
    for x, real in zip(inputs, given, strict=True):
        if real is None:
            continue
        real = keras.ops.convert_to_numpy(real) != 0
        if real.ndim > 1 and x.array.shape[: real.ndim] == real.shape:
            x.real = real
        elif is_nest or not any(y.array.shape[: max(real.ndim, 2)] == real.shape for y in inputs):
            raise ValueError(
                f"`real_steps` must be (batch, steps), but has the shape {real.shape} where the "
                f"input '{x.name}' has {x.array.shape}."
            )


def mark_padding(inputs: list[Input], model: keras.Layer, trace: Trace) -> None:
    """Mark the padding by the masks that the model makes or takes, or else by blank steps."""
    blanks = {0.0} | {
        x.mask_value for x in all_layers(model) if isinstance(x, keras.layers.Masking)
    }
    for x, value in zip(inputs, trace.inputs, strict=True):
        readers = [
            result for result in trace.results if result.step and value in result.step.inputs
        ]
        x.real = _mask_made_from(x, readers)
        if x.real is None and len(inputs) > 1:
            x.real = x.array if _masks_a_grid(x, inputs) else _as_mask(x, readers)
            x.is_mask = x.real is not None

    marked = [x for x in inputs if x.real is not None]
    guesses = {x: _filled_steps(x.array, blanks) for x in inputs if x.real is None}
    for x, guess in guesses.items():
        if leaders := _along(x, marked):
            x.real, x.holds_anything = _agreed(x, leaders), any(y.is_mask for y in leaders)
        elif guess is not None and (len(inputs) == 1 or _pads_an_end(guess)):
            x.real = guess
    # What is left may run beside a guessed input, as positions or segment ids do.
    for x in guesses:
        others = [y for y in _along(x, list(guesses)) if y is not x and _can_lead(y)]
        if others and not _along(x, marked) and not _can_lead(x):
            x.real = _agreed(x, others)


def _mask_made_from(x: Input, readers: list[Value]) -> np.ndarray | None:
    """What an `Embedding(mask_zero=True)` or a `Masking` makes of this input."""
    for result in readers:
        assert result.step
        if result.mask is None or len(result.step.inputs) > 1 or result.step.masks:
            continue
        if result.mask.ndim > 1 and result.mask.shape == x.array.shape[: result.mask.ndim]:
            return result.mask.astype(bool)
    return None


def _masks_a_grid(x: Input, inputs: list[Input]) -> bool:
    """Whether this is a boolean (batch, rows, columns) beside a grid of that shape."""
    grids = (y.array.shape[:3] for y in inputs if y.array.ndim == 4)
    return x.array.dtype == bool and x.array.shape in grids


def _as_mask(x: Input, readers: list[Value]) -> np.ndarray | None:
    """The real steps, if this input is a mask: (batch, steps), or with axes to broadcast."""
    array = x.array
    steps = max(array.shape[1:], default=1)
    if steps == 1 or set(array.shape[1:]) - {1, steps} or not np.isin(array, (0, 1)).all():
        return None
    real = array.reshape(len(array), -1, steps).max(1).astype(bool)
    if array.dtype == bool or "mask" in x.name.lower():
        return real
    embedded = any(r.step and isinstance(r.step.operation, keras.layers.Embedding) for r in readers)
    return real if _pads_an_end(real) and not embedded else None


def _filled_steps(array: np.ndarray, blanks: set[float]) -> np.ndarray | None:
    """False where a step is all zeros, all NaN, or all a `Masking` layer's value."""
    if array.ndim < 2:
        return None
    steps = array.reshape(*array.shape[:2], -1).astype("float64")
    blank = np.isnan(steps).all(-1)
    # 0 comes last: if another value marks the padding, zeros are real data.
    for value in sorted(blanks, key=abs, reverse=True):
        if not blank.any():
            blank = np.isclose(steps, value, atol=0).all(-1)
    return ~blank if blank.any() else None


def _pads_an_end(real: np.ndarray) -> bool:
    changes = np.diff(real.astype(int), axis=1)
    return bool((changes <= 0).all() or (changes >= 0).all())


def _can_lead(x: Input) -> bool:
    """Positions start at 0 in every row, and that is no padding."""
    return x.real is not None and bool((x.array != x.array[:1]).any() or len(x.array) == 1)


def _along(x: Input, others: list[Input]) -> list[Input]:
    """Those whose padding could be that of `x` too."""
    return [
        y for y in others if y.real is not None and y.real.shape == x.array.shape[: y.real.ndim]
    ]


def _agreed(x: Input, leaders: list[Input]) -> np.ndarray | None:
    named = [y for y in leaders if "mask" in y.name.lower()]
    first, *rest = named or leaders
    for other in rest:
        if not np.array_equal(np.asarray(first.real), np.asarray(other.real)):
            raise ValueError(
                f"The input '{x.name}' could be padded like '{first.name}' or like '{other.name}'. "
                "Pass `real_steps` in the structure of `inputs`: for each, a boolean "
                "(batch, steps) array that is False at its padding, or None."
            )
    for y in leaders:
        if y.is_mask and y not in (named or leaders):  # Segment ids, which only look like a mask.
            y.real = first.real
    return first.real
