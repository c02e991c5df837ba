"""Finding the padding in a user's batch."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.lost_masks.graph import graph_of
from keras_attn.layers.core.sublayers import all_layers
from keras_attn.testing.tracing import Trace, Value

# Signs of padding, the least sure first. Zeros that every row shares may be the first position.
_SHARED_BLANKS, _BLANKS, _MASK, _NAMED_MASK = range(4)


@dataclass(eq=False)
class Input:
    """One of the model's inputs. `real` is False at its padding, and None if it has none."""

    name: str
    array: np.ndarray
    real: Any = None
    sign: int = _SHARED_BLANKS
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


def named_inputs(model: keras.Layer, inputs: Any) -> list[Input]:
    """The arrays of a batch, in the dtypes that the model declares."""
    flat, batch = keras.tree.flatten_with_path(inputs), []
    declared = model.inputs if graph_of(model) and len(model.inputs) == len(flat) else []
    for index, (path, x) in enumerate(flat):
        is_array = (isinstance(x, np.ndarray) or ops.is_tensor(x)) and None not in tuple(x.shape)
        if not is_array or (array := ops.convert_to_numpy(x)).dtype.kind in "OSU" or not array.ndim:
            raise ValueError(
                "`inputs` must be one padded batch of numbers, in arrays or tensors. Put a list of "
                "rows in `np.array`, take one batch of a dataset, and for a model of strings check "
                f"the part after its tokenizer. Received: {x!r:.80}"
            )
        name = "/".join(map(str, path)) or "inputs"
        if declared:
            symbol = next((s for s in declared if s.name == name), declared[index])
            name = name if isinstance(inputs, dict) else symbol.name
            array = ops.convert_to_numpy(ops.convert_to_tensor(array, symbol.dtype))
        batch.append(Input(name, array))
    return batch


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
        real = ops.convert_to_numpy(real) != 0
        if real.ndim > 1 and x.array.shape[: real.ndim] == real.shape:
            x.real = real
        elif is_nest or not any(y.array.shape[: max(real.ndim, 2)] == real.shape for y in inputs):
            raise ValueError(
                f"`real_steps` must be (batch, steps), but has the shape {real.shape} where the "
                f"input '{x.name}' has {x.array.shape}."
            )


def mark_padding(inputs: list[Input], model: keras.Layer, trace: Trace) -> None:
    """Each input takes the mask made of it, or else the surest sign among those of its length."""
    blanks = {x.mask_value for x in all_layers(model) if isinstance(x, keras.layers.Masking)}
    unsure = []
    for x, value in zip(inputs, trace.inputs, strict=True):
        readers = [result for result in trace.results if value in result.inputs]
        if (made := _mask_made_from(x, readers)) is not None:
            x.real, x.sign = made, _MASK
            continue
        unsure.append(x)
        if len(inputs) > 1 and (real := _as_mask(x, inputs, readers)) is not None:
            x.real, x.is_mask = real, True
            x.sign = _NAMED_MASK if "mask" in x.name.lower() else _MASK
        elif (real := _filled(x.array, blanks)) is not None and (len(inputs) == 1 or _at_end(real)):
            x.real = real
            x.sign = _BLANKS if len(real) == 1 or (x.array != x.array[:1]).any() else _SHARED_BLANKS

    for x in unsure:
        surer = [y for y in inputs if y.sign > x.sign]
        surer = [y for y in surer if y.real.shape == x.array.shape[: y.real.ndim]]
        leaders = [y for y in surer if y.sign == max(z.sign for z in surer)]
        for y in leaders:
            if not np.array_equal(y.real, leaders[0].real):
                raise ValueError(
                    f"The input '{x.name}' could be padded like '{leaders[0].name}' or like "
                    f"'{y.name}'. Pass `real_steps` in the structure of `inputs`: for each, a "
                    "boolean (batch, steps) array that is False at its padding, or None."
                )
            x.real, x.holds_anything = y.real, not x.is_mask and any(z.is_mask for z in surer)


def _mask_made_from(x: Input, readers: list[Value]) -> np.ndarray | None:
    """What an `Embedding(mask_zero=True)` or a `Masking` makes of this input."""
    made = (y.mask for y in readers if y.mask is not None and len(y.inputs) == 1 and not y.padded)
    masks = (ops.convert_to_numpy(mask) != 0 for mask in made)
    return next((m for m in masks if m.ndim > 1 and m.shape == x.array.shape[: m.ndim]), None)


def _as_mask(x: Input, inputs: list[Input], readers: list[Value]) -> np.ndarray | None:
    """The real steps, if `x` is a mask: of a grid, (batch, steps), or with axes to broadcast."""
    array, steps = x.array, max(x.array.shape[1:], default=1)
    grids = (y.array.shape[:3] for y in inputs if y.array.ndim == 4)
    if array.dtype == bool and array.shape in grids:
        return array
    if steps == 1 or set(array.shape[1:]) - {1, steps} or not np.isin(array, (0, 1)).all():
        return None
    real: Any = array.reshape(len(array), -1, steps).any(1)
    embedded = any(isinstance(y.place.operation, keras.layers.Embedding) for y in readers)
    is_mask = array.dtype == bool or "mask" in x.name.lower() or (_at_end(real) and not embedded)
    return real if is_mask else None


def _filled(array: np.ndarray, blanks: set[float]) -> np.ndarray | None:
    """False where a step is all NaN, all a `Masking` layer's value, or all zeros."""
    if array.ndim < 2:
        return None
    steps = array.reshape(*array.shape[:2], -1).astype("float64")
    # 0 comes last: if another value marks the padding, zeros are real data.
    values = [np.nan, *sorted(blanks, key=abs, reverse=True), 0]
    found: Any = (np.isclose(steps, value, atol=0, equal_nan=True).all(-1) for value in values)
    return next((~blank for blank in found if blank.any()), None)


def _at_end(real: np.ndarray) -> bool:
    """Whether all the padding is on the right, or all on the left."""
    changes = np.diff(real.astype(int), axis=1)
    return bool((changes <= 0).all() or (changes >= 0).all())
