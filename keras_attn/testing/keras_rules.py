"""The rules on what Keras does with a layer: precision, saving, training and compiling."""

import contextlib
import dataclasses
import json
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras.tree import flatten

from keras_attn.layers.core.sublayers import all_layers, sublayers
from keras_attn.layers.hard import collect_samples
from keras_attn.ops.backend import on
from keras_attn.ops.fast.xla import CompilesForEachLength
from keras_attn.ops.tensors import Tensor, dtype_of
from keras_attn.testing import backends, rules
from keras_attn.testing.backends import arrays, own_message
from keras_attn.testing.case import POISON, SIZES, Case, in_a_model, randomise
from keras_attn.testing.rules import needs, require, require_close, require_finite, result_name


def mixed_precision(case: Case) -> None:
    """In float16 and bfloat16 the results are close, and finite for inputs 300 times as large."""
    tensors, masks = case.batch(POISON)
    for dtype in ("float16", "bfloat16"):
        when = f"Under mixed_{dtype}"
        with policy(f"mixed_{dtype}"):
            layer = case.layer()
        large = case.run(layer, [300 * x for x in tensors], masks)
        require_finite(large, f"{when}, with large inputs")
        _require_dtype(large, dtype, when)
        results, gradients = case.with_gradients(layer, tensors, masks)
        require_finite(gradients, when, case.gradient_names)
        _require_near(results, case.expected, when, 0.01)


def float64(case: Case) -> None:
    """A float64 layer computes in float64."""
    needs(on("tensorflow"))  # Elsewhere Keras's own operations round to float32.
    with policy("float64"):
        layer = case.layer()
    tensors, masks = case.batch(b=4)
    tensors = [x.astype("float64") / 0.9 for x in tensors]
    results = case.run(layer, tensors, masks)
    _require_dtype(results, "float64", "Under float64")
    expected = case.expect(layer, tensors, masks)
    require_close(results, expected, "Under float64", masks, tolerance=1e-11)


def config(case: Case) -> None:
    """`get_config` is JSON, from which `from_config` makes a layer that does the same."""
    wanted = {"dropout": 0.25, "seed": 3, "jit_compile": False}
    settings = {name: x for name, x in wanted.items() if case.takes(**{name: x})}
    with policy("mixed_bfloat16"):
        layer = case.make(**settings)
    text = json.dumps(layer.get_config())
    twin = type(layer).from_config(json.loads(text))
    again = json.dumps(twin.get_config())
    require(again == text, f"The config {text} came back as {again}.")

    with collect_samples():
        first, second = (
            case.run(randomise(case.build(x)), *case.batch(), training="seed" in settings)
            for x in (layer, twin)
        )
    require_close(second, first, "Made from its config", tolerance=0)


def saving(case: Case) -> None:
    """A `.keras` file loads in safe mode, with no `custom_objects`, and gives the same."""
    _require_equations(case, case.wired[0], reloaded(case.wired[1]), "After loading")


def dropout(case: Case) -> None:
    """Dropout acts only in training, differs from step to step, and follows the seeds."""
    needs(case.attends and case.takes(dropout=0.5))
    tensors, masks = case.batch(POISON)

    def train(layer: keras.Layer) -> np.ndarray:
        with collect_samples():
            output = arrays(case.run(layer, tensors, masks, training=True))[0]
        require_finite(output, "In training")
        return output

    def seeded_by(set_seed: Callable) -> keras.Layer:
        set_seed(1)
        return case.layer(dropout=0.5)

    # Keras's layers take their seeds from `random`, and seeding TensorFlow empties its caches.
    first = train(layer := seeded_by(random.seed))
    for other, fault in [
        (case.expected[0], "Training drops nothing."),
        (train(layer), "Two steps of training drop the same."),
        (train(case.layer(dropout=0.5)), "Two layers with no `seed` drop the same."),
    ]:
        require(not np.allclose(first, other, atol=1e-3), fault)
    require_close(case.run(layer, tensors, masks), case.expected, "Out of training", masks)
    if case.takes(seed=5):
        one, other = (train(case.layer(dropout=0.5, seed=5)) for _ in range(2))
        require_close(one, other, "With the same `seed`")
    if not np.allclose(train(seeded_by(random.seed)), first):
        one, other = (train(seeded_by(keras.utils.set_random_seed)) for _ in range(2))
        require_close(one, other, "After `set_random_seed` with the same seed")


def fit(case: Case) -> None:
    """`model.fit` runs on a padded batch, and moves the weights."""
    layer, model = in_a_model(case, outputs=1)
    needs(layer.trainable_weights)
    before = arrays(layer.trainable_weights)
    model.compile("sgd", "mse")
    model.fit(flatten(case.batch(POISON)), case.expected[0] + 1, verbose=0, shuffle=False)
    after = arrays(layer.trainable_weights)
    require_finite(after, "After `fit`", [f"`{x.path}`" for x in layer.trainable_weights])
    require(any((x != y).any() for x, y in zip(before, after, strict=True)), "No weight moved.")


def graph(case: Case) -> None:
    """A TensorFlow graph of unknown batch size and length gives the eager results."""
    _require_eager_results(case, jit_compile=False)


def xla(case: Case) -> None:
    """Under TensorFlow's XLA the layer gives the eager results."""
    with warnings.catch_warnings(action="ignore", category=CompilesForEachLength):
        _require_eager_results(case, jit_compile=True)


def export(case: Case) -> None:
    """`model.export` gives a SavedModel that takes any batch size and length."""
    needs(on("tensorflow"))
    import tensorflow as tf

    layer, model = case.wired
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, verbose=False)
        loaded = tf.saved_model.load(folder)
    for sizes in ({}, {"b": 2, "q": 3, "k": 19, "s": 2, "w": 7}, dict.fromkeys(SIZES, 1)):
        _require_equations(case, layer, loaded.serve, "In the export", **sizes)


RULES = (mixed_precision, float64, config, saving, dropout, fit, graph, xla, export)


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
        _require_same_after_loading(case, model, f"After loading a new policy of `{part.name}`")


def quantizing(case: Case) -> None:
    """After `model.quantize("int8")` the results are close, and the same after loading."""
    layer, model = in_a_model(case)
    needs(layer.weights)
    before = arrays(model(inputs := flatten(case.batch())))
    with warnings.catch_warnings(action="ignore"):  # Keras names each layer that stays as it is.
        model.quantize("int8")
    _require_near(model(inputs), before, "In int8", 0.02)
    _require_same_after_loading(case, model, "After loading in int8")


def legacy_h5(case: Case) -> None:
    """An `.h5` file gives the same."""
    _require_same_after_loading(case, case.wired[1], "After loading an `.h5` file", ".h5")


def scaled_inputs(case: Case) -> None:
    """A functional model may hand the layer `x * number`, which Keras marks as sparse."""
    layer, (symbols, _), (tensors, _) = case.make(), case.symbols(), case.batch()
    model = randomise(keras.Model(symbols, case.run(layer, [2.0 * x for x in symbols], {})))
    require_close(model(tensors), case.run(layer, [2 * x for x in tensors], {}), "After `x * 2`")


def list_of_inputs(case: Case) -> None:
    """`layer([query, value])` works, or is told to pass the tensors apart."""
    needs(len(case.inputs) > 1)
    try:
        case.built(case.batch()[0])
    except Exception as error:
        require("separate arguments" in str(error), f"A list was told: {own_message(error)}")


def empty_in_float64(case: Case) -> None:
    """The rule `empty` holds in float64 too."""
    needs(on("tensorflow"))
    with policy("float64"):
        rules.empty(dataclasses.replace(case))  # The copy builds a layer of its own.


def masks_in_a_graph(case: Case) -> None:
    """In a graph of unknown lengths, a mask of one step does not pass for any number of steps."""
    needs(on("tensorflow"))
    layer, (tensors, masks) = case.built, case.batch()
    traced = backends.trace(lambda *batch: case.run(layer, *batch), case.symbols())
    for name, mask in masks.items():
        try:
            traced(tensors, {**masks, name: mask[..., :1]})
        except Exception:
            continue
        raise AssertionError(f"`{name}` was broadcast.")


def attribution(case: Case) -> None:
    """The output has a gradient with respect to the attention weights that the layer returns."""
    needs(on("tensorflow") and case.attends)
    import tensorflow as tf

    layer, (tensors, masks) = case.built, case.batch()
    with tf.GradientTape() as tape:
        tape.watch(watched := list(map(tf.convert_to_tensor, tensors)))
        output, *weights = case.run(layer, watched, masks)
        loss = tf.sin(output)
    for i, slope in enumerate(tape.gradient(loss, weights), 1):
        require(slope is not None and np.any(slope), f"There is no gradient for {result_name(i)}.")


def gradient_penalty(case: Case) -> None:
    """The gradient can be differentiated again, in a graph as eagerly."""
    needs(on("tensorflow"))
    layer, (tensors, masks), names = case.built, case.batch(b=2), case.gradient_names

    def first(tensors: list[Any]) -> list[Any]:
        return case.with_gradients(layer, tensors, masks)[1][: len(tensors)]

    def second(tensors: list[Any]) -> list[Any]:
        return backends.differentiate(first, tensors, layer.trainable_weights)[1]

    traced = backends.trace(second, [[keras.KerasTensor(x.shape) for x in tensors]])
    require_close(traced(tensors), second(tensors), "In a graph", tolerance=1e-3, names=names)


OPTIONAL_RULES = (  # A layer can be sound without these.
    *(freezing, changed_policy, quantizing, legacy_h5, scaled_inputs, list_of_inputs),
    *(empty_in_float64, masks_in_a_graph, attribution, gradient_penalty),
)


@contextlib.contextmanager
def policy(name: str) -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def reloaded(model: keras.Model, suffix: str = ".keras") -> keras.Model:
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model{suffix}")
        return keras.saving.load_model(f"{folder}/model{suffix}", safe_mode=True)


def _require_equations(case: Case, layer: Any, model: Callable, when: str, **sizes: int) -> None:
    batch = case.batch(**sizes)
    require_close(model(flatten(batch)), case.expect(layer, *batch), when, batch[1])


def _require_dtype(results: list[Tensor], dtype: str, when: str) -> None:
    for i, x in enumerate(results):
        require(dtype_of(x) == dtype, f"{when}, the dtype of {result_name(i)} is {dtype_of(x)}.")


def _require_same_after_loading(case: Case, model: keras.Model, when: str, *suffix: str) -> None:
    inputs = flatten(case.batch())
    require_close(reloaded(model, *suffix)(inputs), model(inputs), when)


def _require_eager_results(case: Case, jit_compile: bool) -> None:
    needs(on("tensorflow"))
    layer = case.built
    if jit_compile and case.takes(jit_compile=True):  # It compiles its own core.
        layer, jit_compile = case.layer(jit_compile=True), False
    traced = backends.trace(lambda *x: case.with_gradients(layer, *x), case.symbols(), jit_compile)
    tensors, masks = case.batch(POISON)
    (results, gradients), (_, eager) = traced(tensors, masks), case.differentiated
    require_close(results, case.expected, "In the graph", masks)
    require_close(gradients, eager, "In the graph", tolerance=2e-4, names=case.gradient_names)

    # The library rounds these sizes to the same ones, so they cost no further compilation.
    tensors, masks = case.batch(POISON, q=3, k=13, w=7)
    expected = case.expect(case.built, tensors, masks)
    require_close(traced(tensors, masks)[0], expected, "At other lengths", masks)


def _require_near(results: Any, expected: list[np.ndarray], when: str, limit: float) -> None:
    """A small median error. Rounding may tip a hard choice or the edge of a window."""
    for i, (found, wanted) in enumerate(zip(arrays(results), expected, strict=True)):
        error = np.median(abs(found - wanted)[wanted != 0])
        require(error < limit, f"{when}, the median error of {result_name(i)} is {error:.3g}.")
