"""Whether the padding of a batch changes what a user's model answers."""

import itertools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.lost_masks.graph import graph_of
from keras_attn.layers.core.sublayers import all_layers
from keras_attn.ops.tensors import Tensor
from keras_attn.testing.backends import arrays, without_tf32
from keras_attn.testing.compare import own_message
from keras_attn.testing.leaks import find_leak
from keras_attn.testing.padded_inputs import Input, mark_as_given, mark_padding, named_inputs
from keras_attn.testing.tracing import Trace, Value

_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3}


@without_tf32()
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
    if not isinstance(model, keras.Layer):
        raise ValueError(f"`model` must be a Keras model. Received: a {type(model).__name__}")
    batch, pack = named_inputs(model, inputs), keras.tree.pack_sequence_as
    with keras.StatelessScope():  # It builds a new model, and Keras refuses what does not fit.
        model(pack(inputs, [ops.convert_to_tensor(x.array) for x in batch]), training=False)
    if tolerance is None:
        tolerance = max(_TOLERANCES.get(x.compute_dtype, 2e-5) for x in all_layers(model))

    padded = Trace(model, pack(inputs, [x.array for x in batch]))
    mark_padding(batch, model, padded) if real_steps is None else mark_as_given(batch, real_steps)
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
        sizes = zip(ours.shape, theirs.shape, strict=False)
        ways = itertools.product(*(_real_entries(known, *pair, noisy) for pair in sizes))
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


def _real_entries(known: list[np.ndarray], size: int, other: int, noisy: bool) -> list[np.ndarray]:
    """Which entries of an axis may be the real steps. An end may have gained or lost some."""
    if noisy or size == other:
        return [steps for steps in known if noisy and len(steps) == size] or [np.ones(size, bool)]
    more = np.ones(size, bool)
    ways = [x for real in known for x in (np.r_[more, real][len(real) :], np.r_[real, more][:size])]
    return list(np.unique([x for x in ways if x.sum() == other], axis=0))


def _gap(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> float:
    """The largest difference, or 0 if it is rounding."""
    differs = ours != theirs  # Equal infinities are no difference.
    gap = np.abs(ours[differs] - theirs[differs]).max(initial=0)
    return 0.0 if gap <= tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=0) else gap
