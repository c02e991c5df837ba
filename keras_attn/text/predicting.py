"""Running a model on tokenized texts: in a graph, and in batches of like length."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_attn.layers.core.sublayers import all_layers
from keras_attn.text.batches import sorted_batches

_KEPT_GRAPHS = 6  # A search takes about 13 MB.


def check_backend(*, only_warn: bool = False) -> None:
    """Refuse to predict from strings on a backend other than TensorFlow."""
    if (name := keras.backend.backend()) == "tensorflow":
        return
    message = (
        "A text model predicts from strings in a TensorFlow graph, so set KERAS_BACKEND=tensorflow "
        f"before importing Keras. The backend is {name!r}, on which only the layers are supported."
    )
    if not only_warn:
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=4)


def warn_of_cuts(lengths: Any, limit: int, what: str = "texts", unit: str = "tokens") -> None:
    """Count the rows whose `lengths` are over `limit`."""
    if count := int(np.sum(np.asarray(lengths) > limit)):
        warnings.warn(
            f"{count:,} of {len(lengths):,} {what} are cut to {limit:,} {unit}; the longest has "
            f"{np.max(lengths):,}. Split them, or take a model with a larger `max_length`.",
            stacklevel=3,
        )


def predict_rows(function: Callable, inputs: Any, lengths: np.ndarray, **limits: int) -> list[Any]:
    """Run `function(batch)` over `sorted_batches`. Returns a result for each row, in order."""
    check_backend()
    results: list[Any] = [None] * len(lengths)
    for batch, rows in sorted_batches(inputs, lengths, **limits):
        for row, result in zip(rows, function(batch), strict=True):
            results[row] = result
    return results


def as_graph(method: Any, inputs: Any, *options: Any, xla: bool = False) -> Any:
    """A model's `method(inputs, *options)`, traced once for inputs of any size."""
    import tensorflow as tf

    model = method.__self__
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None] * x.shape.rank, x.dtype), inputs)
    # Quantizing, LoRA and a new precision change what a graph would compute.
    form = (len(model.weights), *(layer.dtype_policy.name for layer in all_layers(model)))
    # Not a plain attribute, which TensorFlow would track and try to export.
    graphs = vars(model).setdefault("_graphs", functools.lru_cache(_KEPT_GRAPHS)(_trace))
    return graphs(method, specs, options, xla, model.max_length, form)(inputs)


def _trace(method: Callable, specs: Any, options: tuple, xla: bool, *rest_of_key: Any) -> Callable:
    import tensorflow as tf

    graph = tf.function(lambda x: method(x, *options), autograph=False, jit_compile=xla or None)
    return graph.get_concrete_function(specs)
