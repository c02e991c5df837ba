"""The rules on what Keras does with a layer: precision, saving, training and compiling."""

import contextlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_attn.layers.hard import collect_samples
from keras_attn.ops.backend import on
from keras_attn.ops.fast.xla import CompilesForEachLength
from keras_attn.ops.tensors import Tensor, dtype_of
from keras_attn.testing import backends
from keras_attn.testing.backends import arrays
from keras_attn.testing.batches import POISON, SIZES
from keras_attn.testing.case import Case, randomise
from keras_attn.testing.compare import (
    needs,
    require,
    require_close,
    require_finite,
    result_name,
)


def mixed_precision(case: Case) -> None:
    """In float16 and bfloat16 the results are close, and finite for inputs 300 times as large."""
    for dtype in ("float16", "bfloat16"):
        when = f"Under mixed_{dtype}"
        with policy(f"mixed_{dtype}"):
            layer = case.layer()
        tensors, masks = case.batch(POISON, q=3)
        large = case.run(layer, [300 * x for x in tensors], masks)
        require_finite(large, f"{when}, with large inputs")
        _require_dtype(large, dtype, when)

        results, gradients = case.with_gradients(layer, tensors, masks)
        require_finite(gradients, when, case.gradient_names(layer))
        expected = case.expect(layer if case.equations else case.layer(), tensors, masks)
        for i, (found, wanted) in enumerate(zip(arrays(results), expected, strict=True)):
            # A median, because rounding may tip a hard choice or the edge of a window.
            error = np.median(abs(found - wanted)[wanted != 0])
            require(error < 0.01, f"{when}, the median error of {result_name(i)} is {error:.3g}.")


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
            case.run(randomise(case.build(x)), *case.batch(q=3), training="seed" in settings)
            for x in (layer, twin)
        )
    require_close(second, first, "Made from its config", tolerance=0)


def saving(case: Case) -> None:
    """A `.keras` file loads in safe mode, with no `custom_objects`, and gives the same."""
    layer, model = in_a_model(case)
    loaded = reloaded(model)
    tensors, masks = case.batch()
    expected = case.expect(layer, tensors, masks)
    require_close(loaded([*tensors, *masks.values()]), expected, "After loading", masks)


def dropout(case: Case) -> None:
    """Dropout acts only in training, differs from step to step, and follows the seeds."""
    needs(case.attends and case.takes(dropout=0.5))
    tensors, masks = case.batch(POISON, q=3)

    def make(global_seed: int, **settings: Any) -> keras.Layer:
        keras.utils.set_random_seed(global_seed)
        return case.layer(dropout=0.5, **settings)

    def train(layer: keras.Layer) -> np.ndarray:
        with collect_samples():
            return arrays(case.run(layer, tensors, masks, training=True))[0]

    layer = make(1)
    expected = case.expect(case.layer(), tensors, masks)
    first = train(layer)
    require_finite(first, "In training")
    for other, fault in [
        (expected[0], "Training drops nothing."),
        (train(layer), "Two steps of training drop the same."),
        (train(make(2)), "Two global seeds drop the same."),
    ]:
        require_finite(other, "In training")
        require(not np.allclose(first, other, atol=1e-3), fault)
    require_close(case.run(layer, tensors, masks), expected, "Out of training", masks)
    require_close(train(make(1)), first, "After `set_random_seed` with the same seed")
    if case.takes(seed=5):
        require_close(train(make(1, seed=5)), train(make(2, seed=5)), "With the same `seed`")


def fit(case: Case) -> None:
    """`model.fit` runs on a padded batch, and moves the weights."""
    layer, model = in_a_model(case, outputs=1)
    needs(layer.trainable_weights)
    tensors, masks = case.batch(POISON)
    before = arrays(layer.trainable_weights)
    target = case.expect(layer, tensors, masks)[0] + 1
    model.compile("sgd", "mse")
    model.fit([*tensors, *masks.values()], target, verbose=0, shuffle=False)
    after = arrays(layer.trainable_weights)
    require_finite(after, "After `fit`", [f"`{x.path}`" for x in layer.trainable_weights])
    require(any((x != y).any() for x, y in zip(before, after, strict=True)), "No weight moved.")


def graph(case: Case) -> None:
    """A TensorFlow graph of unknown batch size and length gives the eager results."""
    needs(on("tensorflow"))
    _require_eager_results(case, case.layer(), jit_compile=False)


def xla(case: Case) -> None:
    """Under TensorFlow's XLA the layer gives the eager results."""
    needs(on("tensorflow"))
    if case.takes(jit_compile=True):
        _require_eager_results(case, case.layer(jit_compile=True), jit_compile=False)
        return
    with warnings.catch_warnings(action="ignore", category=CompilesForEachLength):
        _require_eager_results(case, case.layer(), jit_compile=True)


def export(case: Case) -> None:
    """`model.export` gives a SavedModel that takes any batch size and length."""
    needs(on("tensorflow"))
    layer, model = in_a_model(case)
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, verbose=False)
        loaded = backends.load_export(folder)
    for sizes in ({}, {"b": 2, "q": 3, "k": 19, "s": 2, "w": 7}, dict.fromkeys(SIZES, 1)):
        tensors, masks = case.batch(**sizes)
        results = loaded.serve([*tensors, *masks.values()])
        require_close(results, case.expect(layer, tensors, masks), "In the export", masks)


RULES = (mixed_precision, float64, config, saving, dropout, fit, graph, xla, export)


@contextlib.contextmanager
def policy(name: str) -> Iterator[None]:
    """Make layers under another dtype policy."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _require_dtype(results: list[Tensor], dtype: str, when: str) -> None:
    for i, x in enumerate(results):
        require(dtype_of(x) == dtype, f"{when}, the dtype of {result_name(i)} is {dtype_of(x)}.")


def in_a_model(case: Case, outputs: int | None = None) -> tuple[keras.Layer, keras.Model]:
    """A new layer, and a functional model that takes its inputs and then their masks."""
    layer, (tensors, masks) = case.make(), case.symbols()
    results = case.run(layer, tensors, masks)[:outputs]
    model = keras.Model([*tensors, *masks.values()], results if len(results) > 1 else results[0])
    return layer, randomise(model)


def reloaded(model: keras.Model, suffix: str = ".keras") -> keras.Model:
    """`model`, saved to a file and loaded from it in safe mode."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, f"model{suffix}")
        model.save(path)
        return keras.saving.load_model(path, safe_mode=True)


def _require_eager_results(case: Case, layer: keras.Layer, jit_compile: bool) -> None:
    eager = case.layer(**{"jit_compile": False} if case.takes(jit_compile=False) else {})
    traced = backends.trace(lambda *x: case.with_gradients(layer, *x), case.symbols(), jit_compile)
    tensors, masks = case.batch(POISON)
    results, gradients = traced(tensors, masks)
    require_close(results, case.expect(eager, tensors, masks), "In the graph", masks)
    _, expected = case.with_gradients(eager, tensors, masks)
    names = case.gradient_names(eager)
    require_close(gradients, expected, "In the graph", tolerance=2e-4, names=names)

    # The library rounds these sizes to the same ones, so they cost no further compilation.
    tensors, masks = case.batch(POISON, q=3, k=13, w=7)
    expected = case.expect(eager, tensors, masks)
    require_close(traced(tensors, masks)[0], expected, "At other lengths", masks)
