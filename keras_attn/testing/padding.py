import itertools
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.lost_masks.graph import graph_of
from keras_attn.layers.core.sublayers import all_layers
from keras_attn.ops.tensors import Tensor
from keras_attn.testing.backends import arrays, own_message, without_tf32
from keras_attn.testing.leaks import Trace, Value, find_leak

_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3}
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
        array = self.array[row : row + 1]
        for axis, steps in self.kept(row).items():
            array = array.compress(steps, axis)
        return array


@without_tf32()
def check_padding(
    model: keras.Layer, inputs: Any, *, real_steps: Any = None, tolerance: float | None = None
) -> None:
    """Run each padded row without its padding too, and fail if the model answers otherwise.

    The model runs in inference with TF32 off, and is left as it was. Sequences are compared at
    their real steps, and a grid loses its rows and columns of padding. A model of one length, as
    with `Flatten` and `Dense`, gets noise at its padded steps instead. That fails a layer that
    reads them even where they would be zeros, and cannot show that left padding shifts positions.

    Args:
        model: Any Keras model or layer.
        inputs: One padded batch, as the model's call takes it. The padding is what the model's
            `Embedding(mask_zero=True)`, `Masking` or mask input hides, or else steps of zeros.
            An input with the same batch size and length as a padded one is cut with it.
        real_steps: For any other padding, a boolean `(batch, steps)` array that is False there,
            or one array or None for each input. The model does not get it.
        tolerance: The largest harmless difference, as a share of a result's largest value.
            By default 2e-5, or 5e-3 in float16 and 4e-2 in bfloat16.

    Raises:
        AssertionError: The padding leaks. In a graph of layers, it names the step and the fix.
        ValueError: The batch has no padding, or the model cannot be checked.

    Example:
        >>> embedding = keras.layers.Embedding(100, 8, mask_zero=True)
        >>> model = keras.Sequential([embedding, keras_attn.AttentionPooling()])
        >>> keras_attn.testing.check_padding(model, np.array([[7, 9, 4], [5, 0, 0]]))
    """
    if not isinstance(model, keras.Layer):
        raise ValueError(f"`model` must be a Keras model. Received: a {type(model).__name__}")
    batch, pack = _named_inputs(model, inputs), keras.tree.pack_sequence_as
    with keras.StatelessScope():  # It builds a new model, and Keras refuses what does not fit.
        model(pack(inputs, [ops.convert_to_tensor(x.array) for x in batch]), training=False)
    if tolerance is None:
        tolerance = max(_TOLERANCES.get(x.compute_dtype, 2e-5) for x in all_layers(model))

    padded = Trace(model, pack(inputs, [x.array for x in batch]))
    _mark_padding(batch, model, padded) if real_steps is None else _mark_as_given(batch, real_steps)
    rows = [row for row in range(len(batch[0].array)) if any(x.kept(row) for x in batch)]
    if not rows:
        raise ValueError(
            "No row of `inputs` has both padding and real steps, so there is nothing to check. "
            "Pad some rows. If they are padded with something other than zeros, pass `real_steps`, "
            "a boolean (batch, steps) array that is False at the padding."
        )
    try:
        others = [Trace(model, pack(inputs, [x.unpadded(row) for x in batch])) for row in rows]
    except Exception as error:  # Each backend has its own error for a wrong shape.
        others = [_with_noise(model, inputs, batch, error)] * len(rows)
    for row, other in zip(rows, others, strict=True):
        _compare(model, batch, row, padded, other, tolerance)


def _with_noise(model: keras.Layer, structure: Any, batch: list[Input], error: Exception) -> Trace:
    """A pass with noise wherever the model ought not to look: at masked steps and in padding."""
    rng, changed = np.random.default_rng(0), []

    def noisy(x: Tensor, real: Any) -> Tensor:
        is_float = keras.backend.is_float_dtype(x.dtype)
        if real is None or not is_float or tuple(x.shape[: real.ndim]) != tuple(real.shape):
            return x
        array, real = arrays([x, real])
        changed.append(not real.all())
        real = real.reshape(real.shape + (1,) * (array.ndim - real.ndim))
        moved = np.nan_to_num(array) + rng.normal(size=array.shape)
        return ops.convert_to_tensor(np.where(real, array, moved), x.dtype)

    def change(value: Value) -> Tensor:
        real = value.mask
        if real is None and isinstance(value.place.operation, keras.layers.Embedding):
            (ids,) = arrays(value.inputs[0].tensor)
            real = next((x.real for x in batch if np.array_equal(x.array, ids)), None)
        return noisy(value.tensor, real)

    # An embedding inside a user's own layer is not a step, so its row for the padding changes.
    tables = [
        (x.embeddings, noisy(x.embeddings.value, np.arange(x.input_dim) > 0))
        for x in all_layers(model)
        if isinstance(x, keras.layers.Embedding)
        if x.mask_zero and isinstance(x.embeddings, keras.Variable)
    ]
    inputs = [noisy(x.array, x.real) if x.holds_anything else x.array for x in batch]
    trace = Trace(model, keras.tree.pack_sequence_as(structure, inputs), change, tables)
    if not any(changed):
        raise ValueError(
            f"'{model.name}' cannot be checked: it fails on a row without its padding, and makes "
            "no mask that can be seen. If it has none, it reads the padding: start it with "
            f"`Embedding(mask_zero=True)` or `Masking`. It failed with: {own_message(error)}"
        ) from error
    return trace


def _compare(
    model: keras.Layer, batch: list[Input], row: int, padded: Trace, other: Trace, tolerance: float
) -> None:
    """One row of the padded pass, beside the pass of that row alone or the one with noise."""
    twins, noisy = dict(zip(padded.results, other.results, strict=False)), bool(other.change)

    def difference(value: Value) -> str:
        ours, theirs = arrays([value.tensor, twins[value].tensor])
        if ours.ndim == theirs.ndim > 0 and (noisy or len(theirs) == 1):
            ours, theirs = (x[row : row + 1] if len(x) > row else x[:1] for x in (ours, theirs))
        known = [steps for x in batch for steps in x.kept(row).values()]
        if value.mask is not None and value.mask.ndim == 2 and len(value.mask) > row:
            known.append(ops.convert_to_numpy(value.mask)[row] != 0)
        axes = zip(ours.shape, theirs.shape, range(ours.ndim)[::-1], strict=False)
        ways = itertools.product(*(_real_entries(known, noisy, *axis) for axis in axes))
        cuts = [np.ix_(*kept) for kept in ways if ours.ndim == theirs.ndim]
        gaps = [_gap(ours[cut], theirs[cut] if noisy else theirs, tolerance) for cut in cuts]
        if not gaps:
            return f"changes its shape from {ours.shape} to {theirs.shape}"
        return f"changes by {min(gaps):.2g}" if all(gaps) else ""

    for path, output in padded.outputs.items():
        if output in twins and (found := difference(output)):
            name = f"the output {'/'.join(map(repr, path))}".strip()
            change = "there is noise in" if noisy else "it is run without"
            inputs = " and ".join(f"'{x.name}'" for x in batch if x.kept(row))
            cause = (
                find_leak(output, lambda x: bool(difference(x)))
                if graph_of(model)
                else "It is not a functional or Sequential model, so the layer cannot be named. In "
                "its `call`, `x + positions` and functions of `keras.ops` keep no mask: pass it on."
            )
            raise AssertionError(
                f"'{model.name}' leaks padding. In row {row}, {name} {found} when {change} the "
                f"padding of {inputs}.\n{cause}"
            )


def _real_entries(known: list[Any], noisy: bool, size: int, other: int, later_axes: int) -> list:
    """Which entries of an axis may be the real steps. An end may have gained or lost some."""
    if noisy or size == other:
        return [steps for steps in known if noisy and len(steps) == size] or [np.ones(size, bool)]
    more = np.ones(size, bool)
    ways = [x for real in known for x in (np.r_[more, real][len(real) :], np.r_[real, more][:size])]
    if later_axes:  # A stride changes the number of steps, but they keep to their end.
        first = np.arange(size) < other
        ways += [first if real[0] else first[::-1] for real in known if _at_end(real[None])]
    return list(np.unique([x for x in ways if x.sum() == other], axis=0))


def _gap(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> float:
    """The largest difference, or 0 if it is rounding."""
    differs = ours != theirs  # Equal infinities are no difference.
    gap = np.abs(ours[differs] - theirs[differs]).max(initial=0)
    return 0.0 if gap <= tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=0) else gap


def _named_inputs(model: keras.Layer, inputs: Any) -> list[Input]:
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


def _mark_as_given(inputs: list[Input], real_steps: Any) -> None:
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


def _mark_padding(inputs: list[Input], model: keras.Layer, trace: Trace) -> None:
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
