"""The rules on what a layer computes, and how any rule passes or says what is wrong and where."""

import contextlib
import re
from typing import Any
from unittest import SkipTest

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.ops.backend import on
from keras_attn.ops.tensors import Tensor, dtype_of
from keras_attn.testing.backends import arrays, own_message
from keras_attn.testing.case import SIZES, Case, Masks, normal, randomise


def shapes(case: Case) -> None:
    """The outputs have the shapes stated, and a functional model knows all their fixed sizes."""
    tensors, masks = case.batch()
    results = case.run(case.built, tensors, masks)
    _require_shapes(case, results, SIZES)
    symbolic = case.wired[1].outputs
    require(len(symbolic) == len(results), f"On `keras.Input`s it gave {len(symbolic)} arrays.")
    for i, (x, axes) in enumerate(zip(results, case.output_axes, strict=True)):
        fixed = tuple(n if a == "." else None for a, n in zip("b" + axes, x.shape, strict=True))
        found, name = symbolic[i].shape, result_name(i)
        require(found == fixed, f"On `keras.Input`s the shape of {name} is {found}, not {fixed}.")
    with contextlib.suppress(NotImplementedError):
        computed = tuple(case.built.compute_output_shape(*(x.shape for x in tensors)))
        shape = tuple(results[0].shape)
        require(computed == shape, f"`compute_output_shape` gives {computed}, not {shape}.")


def values(case: Case) -> None:
    """With no mask the layer equals its equations, whether or not its weights are asked for."""
    layer, (tensors, masks) = case.built, case.batch()
    expected = case.expect(layer, tensors, _all_real(masks))
    require_close(case.run(layer, tensors, {}), expected, "With no mask")
    require_close(layer(*tensors, **case.options), expected[0], "With no weights asked for")


def padding(case: Case) -> None:
    """Padding changes nothing, wherever it lies and whatever it holds, and gives zeros itself."""
    (results, gradients), expected, masks = case.differentiated, case.expected, case.batch()[1]
    if not _are_finite(results):  # A simpler fault comes first.
        require_close(case.run(case.built, *case.batch()), expected, "In a padded batch", masks)
    cure = "0 * NaN is NaN, so clear the padding with `ops.where`"
    require_finite(results, f"With NaN under the mask ({cure})")
    require_close(results, expected, "In a padded batch", masks)
    zeros = [np.where(wanted, x, 0) for x, wanted in zip(arrays(results), expected, strict=True)]
    require_close(results, zeros, "At the padding", masks, tolerance=0)

    when = "With NaN under the mask, and a row that is all padding"
    require_finite(gradients, when, case.gradient_names)
    for slot, gradient in zip(case.slots, arrays(gradients), strict=False):
        padded = ~masks.get(slot.mask_name, np.True_)
        require(not gradient[padded].any(), f"The padding of `{slot.name}` gets a gradient.")


def gradients(case: Case) -> None:
    """The gradients of the inputs and of the weights equal the slope of the equations."""
    needs(case.equations)
    layer, (tensors, masks), (_, found) = case.built, case.batch(), case.differentiated
    if not _are_finite(found):  # That is for the rule on padding to report.
        _, found = case.with_gradients(layer, tensors, masks)
    moves = [normal(*x.shape, seed=100 + i).astype("float64") for i, x in enumerate(found)]
    slopes = [(x * move).sum() for x, move in zip(arrays(found), moves, strict=True)]
    count = len(tensors)

    def loss(inputs: float, weights: float) -> float:
        moved = [x + inputs * move for x, move in zip(tensors, moves, strict=False)]
        pairs = zip(layer.trainable_weights, moves[count:], strict=True)
        offsets = {id(variable): weights * move for variable, move in pairs}
        return sum(np.sin(x + 1).sum() for x in case.expect(layer, moved, masks, offsets))

    for name, slope, wanted in [
        ("inputs", sum(slopes[:count]), (loss(1e-7, 0) - loss(-1e-7, 0)) / 2e-7),
        ("weights", sum(slopes[count:]), (loss(0, 1e-7) - loss(0, -1e-7)) / 2e-7),
    ]:
        require(
            np.isclose(slope, wanted, rtol=1e-3, atol=1e-3),
            f"Along a random change of the {name}, the gradient gives a slope of {slope:.6g} "
            f"where the equations have {wanted:.6g}.",
        )


def empty(case: Case) -> None:
    """An input of length zero works, with or without a mask, and gives finite gradients."""
    for axis in case.padded_axes:
        sizes = {**SIZES, "b": 2, "q": 2, axis: 0}
        tensors, masks = case.batch(**sizes)
        expected = case.expect(case.built, tensors, _all_real(masks))
        for given in (_all_real(masks), {}):
            when = f"With inputs of shapes {[x.shape for x in tensors]}"
            results, gradients = case.with_gradients(case.built, tensors, given)
            _require_shapes(case, results, sizes)
            # Equations need not know the width of an output that has no steps.
            pairs = zip(arrays(results), expected, strict=True)
            require_close(results, [x if x.size == 0 else y for x, y in pairs], when)
            require_finite(gradients, when, case.gradient_names)


def rows(case: Case) -> None:
    """Rows of a batch never mix, also when the batch is as large as the inputs are long."""
    layer, (tensors, masks) = case.built, case.batch(**dict.fromkeys(SIZES, 3))
    expected = case.expect(layer, tensors, masks)
    for x in tensors:
        x[1] = np.nan
    results = arrays(case.run(layer, tensors, masks))
    for x in (*results, *expected):
        x[1] = 0
    require_close(results, expected, "With NaN in row 1 alone", masks)


def mask_flow(case: Case) -> None:
    """Masks come from `Embedding(mask_zero=True)`, and go on unless the layer pools."""
    tensors, masks = case.batch()
    symbols, embedded, data = [], [], []
    for slot, x in zip(case.slots, tensors, strict=True):
        ids = 1 + np.arange(x[..., 0].size).reshape(x.shape[:-1])
        data.append(ids * masks.get(slot.mask_name, 1))
        symbols.append(keras.Input([None] * len(slot.axes), dtype="int32"))
        embedding = keras.layers.Embedding(ids.size + 1, slot.width, mask_zero=bool(slot.axes))
        embedded.append(embedding(symbols[-1]))
    layer = case.make()
    results = case.run(layer, embedded, {})
    model = randomise(keras.Model(symbols, [*embedded, *results]))

    outputs = model(data)
    expected = case.expect(layer, arrays(outputs[: len(data)]), masks)
    require_close(outputs[len(data) :], expected, "After an embedding", masks)
    _require_mask(case, outputs[len(data)], masks)


def mask_by_hand(case: Case) -> None:
    """A boolean or integer mask given by hand replaces the implicit one, and goes on instead."""
    tensors, masks = case.batch()
    for given in (masks, {name: ops.convert_to_tensor(3 * mask) for name, mask in masks.items()}):
        misleading = [
            with_mask(ops.copy(x), ops.logical_not(masks[slot.mask_name]) if slot.axes else None)
            for slot, x in zip(case.slots, tensors, strict=True)
        ]
        results = case.run(case.built, misleading, given)
        require_close(results, case.expected, "With the opposite mask implicit", masks)
        _require_mask(case, results[0], masks)
        require(all(mask_of(x) is None for x in results[1:]), "The weights carry a mask.")


def refusals(case: Case) -> None:
    """Wrong input gets a `ValueError` that names the argument and what is wrong with it."""
    layer, (tensors, masks) = case.built, case.batch()

    def refuses(name: str, wrong: Any, word: str, tensors: list[Any], masks: Masks) -> None:
        what = f"`{name}` of shape {wrong.shape} and dtype {dtype_of(wrong)}"
        try:
            case.run(layer, tensors, masks)
        except Exception as error:
            message = own_message(error)
            require(
                isinstance(error, ValueError) and re.search(rf"\b{name}\b.*{word}", message, re.S),
                f'For {what}, expected a ValueError that says "{name}" and then "{word}", but '
                f"got {type(error).__name__}: {message}",
            )
        else:
            raise AssertionError(f'The layer took {what}. It should object to the "{word}".')

    for name, mask in masks.items():
        wrongs = [(x, "shape") for x in (mask[..., 1:], mask[..., :1], mask[:1], mask[:, None])]
        for wrong, word in [*wrongs, (np.where(mask, 0, -1e9), "float")]:
            refuses(name, wrong, word, tensors, {**masks, name: wrong})
    for i, (slot, x) in enumerate(zip(case.slots, tensors, strict=True)):
        wrongs = [(x[:, None, None, None], "shape")]
        wrongs += [(x[..., 1:], "width")] * bool(layer.weights or len(tensors) > 1)
        wrongs += [(x[:1], "batch size")] * (len(tensors) > 1)
        if on("tensorflow"):
            import tensorflow as tf

            wrongs.append((tf.RaggedTensor.from_tensor(x), "ragged"))
        for wrong, word in wrongs:
            refuses(slot.name, wrong, word, [*tensors[:i], wrong, *tensors[i + 1 :]], {})


RULES = (shapes, values, padding, gradients, empty, rows, mask_flow, mask_by_hand, refusals)


def _are_finite(tensors: list[Tensor]) -> bool:
    return all(np.isfinite(x).all() for x in arrays(tensors))


def _all_real(masks: Masks) -> Masks:
    return {name: np.ones_like(mask) for name, mask in masks.items()}


def _require_shapes(case: Case, results: list[Tensor], sizes: dict[str, int]) -> None:
    counts = f"The layer gave {len(results)} arrays, but `outputs` has {len(case.outputs)} shapes."
    require(len(results) == len(case.outputs), counts)
    for i, (stated, axes) in enumerate(zip(case.outputs, case.output_axes, strict=True)):
        shape, name = tuple(results[i].shape), result_name(i)
        wanted = (sizes["b"], *(sizes.get(a, n) for a, n in zip(axes, stated, strict=True)))
        require(checks.fits(shape, wanted), f"The shape of {name} is {shape}, not {wanted}.")


def _require_mask(case: Case, output: Tensor, masks: Masks) -> None:
    found = mask_of(output)
    if not case.keeps_mask:
        require(found is None, "The output has no steps but a mask: let `compute_mask` end it.")
        return
    require(found is not None, "The output has no mask: set `supports_masking = True`.")
    passed_on = ops.cast(found, "bool")
    require_close(passed_on, next(iter(masks.values())), "For the next layer", names=["the mask"])


def needs(condition: Any) -> None:
    if not condition:
        raise SkipTest("The rule says nothing about this layer, or on this backend.")


def require(condition: Any, message: str) -> None:
    """`assert`, which `python -O` would drop."""
    if not condition:
        raise AssertionError(message)


def result_name(index: int) -> str:
    return ("the output", "the weights")[index] if index < 2 else f"array {index} of the weights"


def require_close(
    results: Any,
    expected: Any,
    when: str,
    masks: dict[str, Any] | None = None,
    *,
    tolerance: float = 2e-5,
    names: list[str] | None = None,
) -> None:
    """Equal shapes and close values. NaN equals nothing."""
    results, expected = arrays(results), arrays(expected)
    require(len(results) == len(expected), f"{when}, {len(results)} arrays came back.")
    for i, (found, wanted) in enumerate(zip(results, expected, strict=True)):
        name = names[i] if names else result_name(i)
        shapes = f"{found.shape} where {wanted.shape} is right"
        require(found.shape == wanted.shape, f"{when}, the shape of {name} is {shapes}.")
        wrong = ~(abs(found - wanted) <= tolerance * (1 + abs(wanted)))
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            row = " and ".join(f"{k}={(1 * x[at[0]]).tolist()}" for k, x in (masks or {}).items())
            raise AssertionError(
                f"{when}, entry {list(at)} of {name} is {found[at]:.7g} where {wanted[at]:.7g} is "
                f"right; {wrong.sum()} of {wrong.size} entries are wrong."
                + (row and f" That row has {row}.")
            )


def require_finite(results: Any, when: str, names: list[str] | None = None) -> None:
    for i, x in enumerate(arrays(results)):
        name = names[i] if names else result_name(i)
        require(np.isfinite(x).all(), f"{when}, there is NaN or infinity in {name}.")
