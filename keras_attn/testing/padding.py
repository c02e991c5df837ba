"""Whether the padding of a batch changes what a user's model answers."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.lost_masks.graph import graph_of
from keras_attn.layers.core.sublayers import all_layers
from keras_attn.ops.tensors import Tensor
from keras_attn.testing.backends import without_tf32
from keras_attn.testing.compare import own_message
from keras_attn.testing.leaks import find_leak
from keras_attn.testing.padded_inputs import SAY_WHERE, Input, mark_as_given, mark_padding
from keras_attn.testing.tracing import Trace, Value

_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3}
_FLOAT32_TOLERANCE = 2e-5


def check_padding(
    model: keras.Layer, inputs: Any, *, real_steps: Any = None, tolerance: float | None = None
) -> None:
    """Run each padded row without its padding too, and fail if the model answers otherwise.

    The model runs in inference mode with TF32 off, and its variables do not change. Sequence
    outputs are compared at their real steps. A grid loses its rows and columns of padding.

    A model that runs at only one length, as with `Flatten` and `Dense`, gets noise at its padded
    steps instead. That fails a layer that reads those steps even where they would be zeros, and it
    cannot show that left padding shifts positions.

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
        AssertionError: The padding leaks. For a functional or Sequential model, the message
            names the layer or operation at which the mask was lost, and the fix.
        ValueError: The batch has no padding, or the model cannot be checked.

    Example:
        >>> embedding = keras.layers.Embedding(100, 8, mask_zero=True)
        >>> model = keras.Sequential([embedding, keras_attn.AttentionPooling()])
        >>> keras_attn.testing.check_padding(model, np.array([[7, 9, 4], [5, 0, 0]]))
    """
    with without_tf32():
        _check(model, inputs, real_steps, tolerance)


def _check(model: keras.Layer, inputs: Any, real_steps: Any, tolerance: float | None) -> None:
    structure, batch = _named_inputs(model, inputs)
    with keras.StatelessScope():  # It builds a new model, and Keras refuses what does not fit.
        model(_packed(structure, [ops.convert_to_tensor(x.array) for x in batch]), training=False)
    if tolerance is None:
        limits = (_TOLERANCES.get(x.compute_dtype, _FLOAT32_TOLERANCE) for x in all_layers(model))
        tolerance = max(limits)

    whole = _packed(structure, [x.array for x in batch])
    padded = Trace(model, whole)
    mark_padding(batch, model, padded) if real_steps is None else mark_as_given(batch, real_steps)
    rows = [row for row in range(len(batch[0].array)) if any(x.kept(row) for x in batch)]
    if not rows:
        raise ValueError(
            "No row of `inputs` has both padding and real steps, so there is nothing to check. "
            f"Pad some rows. If they are padded with something other than zeros, {SAY_WHERE}."
        )

    try:
        alone = [Trace(model, _packed(structure, [x.unpadded(row) for x in batch])) for row in rows]
    except Exception as error:  # Each backend has its own error for a wrong shape.
        noisy = _with_noise(model, structure, batch, error)
        for row in rows:
            _Comparison(padded, noisy, batch, row, tolerance, noisy=True).check(model)
    else:
        for row, trace in zip(rows, alone, strict=True):
            _Comparison(padded, trace, batch, row, tolerance, noisy=False).check(model)


def _packed(structure: Any, arrays: list[Any]) -> Any:
    return keras.tree.pack_sequence_as(structure, arrays)


def _named_inputs(model: keras.Layer, inputs: Any) -> tuple[Any, list[Input]]:
    if not isinstance(model, keras.Layer):
        raise ValueError(f"`model` must be a Keras model. Received: a {type(model).__name__}")
    flat = keras.tree.flatten_with_path(inputs)
    for _, x in flat:
        is_array = isinstance(x, np.ndarray) or ops.is_tensor(x)
        array = ops.convert_to_numpy(x) if is_array and None not in tuple(x.shape) else None
        if array is None or array.ndim == 0 or array.dtype.kind in "OSU":
            raise ValueError(
                "`inputs` must be one padded batch of numbers, in arrays or tensors. Put a list of "
                "rows in `np.array`, take one batch of a dataset, and for a model of strings check "
                f"the part after its tokenizer. Received: {repr(x)[:80]}"
            )

    declared = model.inputs if graph_of(model) and len(model.inputs) == len(flat) else []
    batch = []
    for index, (path, x) in enumerate(flat):
        name, array = "/".join(map(str, path)) or "inputs", ops.convert_to_numpy(x)
        if declared:
            symbol = next((s for s in declared if s.name == name), declared[index])
            name = name if isinstance(inputs, dict) else symbol.name
            array = ops.convert_to_numpy(ops.convert_to_tensor(array, symbol.dtype))
        batch.append(Input(name, array))
    return inputs, batch


def _with_noise(model: keras.Layer, structure: Any, batch: list[Input], error: Exception) -> Trace:
    """A pass with noise wherever the model ought not to look: at masked steps and in padding."""
    rng = np.random.default_rng(0)
    changed = []

    def noisy(x: Tensor, real: np.ndarray) -> Tensor:
        array = ops.convert_to_numpy(x)
        if not keras.backend.is_float_dtype(x.dtype) or array.shape[: real.ndim] != real.shape:
            return x
        changed.append(not real.all())
        real = real.astype(bool).reshape(real.shape + (1,) * (array.ndim - real.ndim))
        moved = np.nan_to_num(array.astype("float64")) + rng.normal(size=array.shape)
        return ops.convert_to_tensor(np.where(real, array.astype("float64"), moved), x.dtype)

    def change(value: Value) -> Tensor:
        assert value.step
        if value.mask is not None:
            return noisy(value.tensor, value.mask)
        if isinstance(value.step.operation, keras.layers.Embedding):
            ids = value.step.inputs[0].array
            for x in batch:
                if x.real is not None and np.array_equal(x.array, ids):
                    return noisy(value.tensor, x.real)
        return value.tensor

    # An embedding inside a user's own layer is not a step, so its row for the padding changes.
    tables = [
        (x.embeddings, noisy(x.embeddings.value, np.arange(x.input_dim) > 0))
        for x in all_layers(model)
        if isinstance(x, keras.layers.Embedding)
        if x.mask_zero and isinstance(x.embeddings, keras.Variable)
    ]
    arrays = [
        noisy(x.array, x.real) if x.holds_anything and x.real is not None else x.array
        for x in batch
    ]
    trace = Trace(model, _packed(structure, arrays), change, tables)
    if not any(changed):
        raise ValueError(
            f"'{model.name}' cannot be checked: it fails on a row without its padding, and makes "
            "no mask that can be seen. If it has none, it reads the padding: start it with "
            f"`Embedding(mask_zero=True)` or `Masking`. It failed with: {own_message(error)}"
        ) from error
    return trace


class _Comparison:
    """One row of the padded pass, beside the pass of that row alone or the one with noise."""

    def __init__(
        self, padded: Trace, other: Trace, batch: list[Input], row: int, limit: float, noisy: bool
    ) -> None:
        self.padded, self.other, self.row, self.limit, self.noisy = padded, other, row, limit, noisy
        self.twins = dict(zip(padded.results, other.results, strict=False))
        self.names = [f"'{x.name}'" for x in batch if x.kept(row)]
        self.steps = [steps for x in batch for steps in x.kept(row).values()]

    def check(self, model: keras.Layer) -> None:
        for path, output in self.padded.outputs.items():
            if not output.step or not (difference := self.difference(output)):
                continue
            name = f"the output {'/'.join(map(repr, path))}".strip()
            change = "there is noise in" if self.noisy else "it is run without"
            cause = (
                find_leak(output, lambda x: bool(self.difference(x)))
                if graph_of(model)
                else "It is not a functional or Sequential model, so the layer cannot be named. In "
                "its `call`, `x + positions` and functions of `keras.ops` keep no mask: pass it on."
            )
            raise AssertionError(
                f"'{model.name}' leaks padding. In row {self.row}, {name} {difference} when "
                f"{change} the padding of {' and '.join(self.names)}.\n{cause}"
            )

    def difference(self, value: Value) -> str:
        """How this result differs at the real steps, or "" if it does not."""
        ours, theirs = value.array, self.twins[value].array
        if ours.ndim == theirs.ndim > 0 and (self.noisy or len(theirs) == 1):
            ours = ours[self.row : self.row + 1] if len(ours) > self.row else ours[:1]
            theirs = theirs[self.row : self.row + 1] if len(theirs) > self.row else theirs[:1]
        gaps = [self._gap(a, b) for a, b in self._real_parts(value, ours, theirs)]
        if not gaps:
            return f"changes its shape from {ours.shape} to {theirs.shape}"
        return f"changes by {min(gaps):.2g}" if all(gaps) else ""

    def _gap(self, ours: np.ndarray, theirs: np.ndarray) -> float:
        """The largest difference, or 0 if it is rounding."""
        differs = ours != theirs  # Equal infinities are no difference.
        gap = np.abs(ours[differs] - theirs[differs]).max(initial=0)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        return 0.0 if gap <= self.limit * scale else float(gap)

    def _real_parts(
        self, value: Value, ours: np.ndarray, theirs: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The two arrays without their padded steps, in each way that fits their shapes."""
        if ours.ndim != theirs.ndim:
            return
        known = list(self.steps)
        if value.mask is not None and value.mask.ndim == 2 and len(value.mask) > self.row:
            known.append(value.mask[self.row].astype(bool))
        choices = [
            self._choices(known, *sizes) for sizes in zip(ours.shape, theirs.shape, strict=True)
        ]
        for kept in itertools.product(*choices):
            index = np.ix_(*kept)
            yield ours[index], theirs[index] if self.noisy else theirs

    def _choices(self, known: list[np.ndarray], size: int, other: int) -> list[np.ndarray]:
        """Which entries of an axis may be the real steps. Tokens may have been put at an end."""
        if self.noisy:
            return [steps for steps in known if len(steps) == size] or [np.ones(size, bool)]
        if size == other:
            return [np.ones(size, bool)]
        choices = {}
        for steps in known:
            if len(steps) <= size and (~steps).sum() == size - other:
                for ends in ((size - len(steps), 0), (0, size - len(steps))):
                    choice = np.pad(steps, ends, constant_values=True)
                    choices[choice.tobytes()] = choice
        return list(choices.values())
