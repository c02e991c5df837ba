"""Rules that `check_layer` runs only when they are named: a layer can be sound without them."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_attn.layers.core.sublayers import all_layers, sublayers
from keras_attn.ops.backend import on
from keras_attn.testing import backends, rules
from keras_attn.testing.backends import arrays
from keras_attn.testing.case import Case, randomise
from keras_attn.testing.compare import needs, own_message, require, require_close, result_name
from keras_attn.testing.keras_rules import in_a_model, policy, reloaded


def freezing(case: Case) -> None:
    """What is frozen, when made or afterwards, whole or in part, stays so in a copy or a file."""
    layer, model = in_a_model(case)
    needs(layer.weights)
    if case.takes(trainable=False):
        left = [x.path for x in case.build(case.make(trainable=False)).weights if x.trainable]
        require(not left, f"With `trainable=False`, these still train: {left}.")
    parts = [part for part in all_layers(layer) if part.weights]
    for frozen in dict.fromkeys([parts[-1], layer]):
        frozen.trainable = False
        wanted = [weight.trainable for weight in model.weights]
        copies = {"`load_model`": reloaded(model), "`clone_model`": keras.models.clone_model(model)}
        for name, copy in copies.items():
            found = [weight.trainable for weight in copy.weights]
            require(found == wanted, f"After {name}, `trainable` is {found}, not {wanted}.")


def changed_policy(case: Case) -> None:
    """A `dtype_policy` set afterwards, on the layer or inside it, is what a file brings back."""
    layer, model = in_a_model(case)
    for part in [layer, *sublayers(layer)[:1]]:
        part.dtype_policy = "mixed_bfloat16" if part is layer else "float32"
        _require_same_after_loading(case, model, f"With a new policy on `{part.name}`")


def quantizing(case: Case) -> None:
    """After `model.quantize("int8")` the results are close, and the same after loading."""
    layer, model = in_a_model(case)
    needs(layer.weights)
    before = _predict(case, model)
    with warnings.catch_warnings(action="ignore"):  # Keras names each layer that stays as it is.
        model.quantize("int8")
    for i, (found, wanted) in enumerate(zip(_predict(case, model), before, strict=True)):
        # A median, because rounding may tip a hard choice or the edge of a window.
        error = np.median(abs(found - wanted)[wanted != 0])
        require(error < 0.02, f"In int8, the median error of {result_name(i)} is {error:.3g}.")
    _require_same_after_loading(case, model, "In int8")


def legacy_h5(case: Case) -> None:
    """An `.h5` file gives the same."""
    _require_same_after_loading(case, in_a_model(case)[1], "As `.h5`", ".h5")


def scaled_inputs(case: Case) -> None:
    """A functional model may hand the layer `x * number`, which Keras marks as sparse."""
    layer, (symbols, _), (tensors, _) = case.make(), case.symbols(), case.batch()
    model = randomise(keras.Model(symbols, case.run(layer, [2.0 * x for x in symbols], {})))
    expected = case.run(layer, [2 * x for x in tensors], {})
    require_close(model(tensors), expected, "After `x * 2`")


def list_of_inputs(case: Case) -> None:
    """`layer([query, value])` works, or is told to pass the tensors apart."""
    layer, (tensors, _) = case.layer(), case.batch()
    needs(len(tensors) > 1)
    try:
        layer(tensors)
    except Exception as error:
        require("separate arguments" in str(error), f"A list was told: {own_message(error)}")


def empty_in_float64(case: Case) -> None:
    """The rule `empty` holds in float64 too."""
    needs(on("tensorflow"))
    with policy("float64"):
        rules.empty(case)


def masks_in_a_graph(case: Case) -> None:
    """In a graph of unknown lengths, a mask of one step does not pass for any number of steps."""
    needs(on("tensorflow"))
    layer, (tensors, masks) = case.layer(), case.batch()
    traced = backends.trace(lambda *batch: case.run(layer, *batch), case.symbols())
    for name, mask in masks.items():
        require(_fails(traced, tensors, {**masks, name: mask[..., :1]}), f"`{name}` was broadcast.")


def attribution(case: Case) -> None:
    """The output has a gradient with respect to the attention weights that the layer returns."""
    needs(on("tensorflow") and case.attends)
    layer, (tensors, masks) = case.layer(), case.batch()
    found = backends.slopes_of_first(lambda x: case.run(layer, x, masks), tensors)
    for i, slope in enumerate(found, 1):
        require(slope is not None and np.any(slope), f"There is no gradient for {result_name(i)}.")


def gradient_penalty(case: Case) -> None:
    """The gradient can be differentiated again, in a graph as eagerly."""
    needs(on("tensorflow"))
    layer, (tensors, masks) = case.layer(), case.batch(b=2)

    def second(tensors: list[Any]) -> list[Any]:
        def first(tensors: list[Any]) -> list[Any]:
            return case.with_gradients(layer, tensors, masks)[1][: len(tensors)]

        return backends.differentiate(first, tensors, layer.trainable_weights)[1]

    traced = backends.trace(second, [[keras.KerasTensor(x.shape) for x in tensors]])
    names = case.gradient_names(layer)
    require_close(traced(tensors), second(tensors), "In a graph", tolerance=1e-3, names=names)


RULES = (
    *(freezing, changed_policy, quantizing, legacy_h5, scaled_inputs, list_of_inputs),
    *(empty_in_float64, masks_in_a_graph, attribution, gradient_penalty),
)


def _predict(case: Case, model: keras.Model) -> list[np.ndarray]:
    tensors, masks = case.batch()
    return arrays(model([*tensors, *masks.values()]))


def _require_same_after_loading(
    case: Case, model: keras.Model, when: str, suffix: str = ".keras"
) -> None:
    found = _predict(case, reloaded(model, suffix))
    require_close(found, _predict(case, model), f"{when}, after loading")


def _fails(function: Callable, *arguments: Any) -> bool:
    try:
        function(*arguments)
    except Exception:
        return True
    return False
