"""TensorFlow for text: its libraries, imported at first use, and graphs that are traced once."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_attn.layers.core.sublayers import all_layers

_KEPT_GRAPHS = 6  # A search takes about 13 MB.


class _Library:
    """Stands in for a module that the layers must do without."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # Tools that inspect every object ask for such names.
            raise AttributeError(attribute)
        try:
            return getattr(importlib.import_module(self._name), attribute)
        except ImportError as error:
            raise ImportError(
                "The tokenizer and the text models need TensorFlow, SentencePiece and "
                "tensorflow-text: `pip install sentencepiece tensorflow-text`. The last has wheels "
                "only for Linux and for Macs with Apple silicon. The layers work without them."
            ) from error


tf, tf_text = _Library("tensorflow"), _Library("tensorflow_text")
sentencepiece = _Library("sentencepiece")
sentencepiece_messages = _Library("sentencepiece.sentencepiece_model_pb2")


def check_backend(*, only_warn: bool = False) -> None:
    if (name := keras.backend.backend()) == "tensorflow":
        return
    message = (
        "A text model predicts from strings in a TensorFlow graph, so set KERAS_BACKEND=tensorflow "
        f"before importing Keras. The backend is {name!r}, on which only the layers are supported."
    )
    if not only_warn:
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=4)


def as_graph(method: Any, inputs: Any, *options: Any, xla: bool = False) -> Any:
    """A model's `method(inputs, *options)`, traced once for inputs of any size."""
    model = method.__self__
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None] * x.shape.rank, x.dtype), inputs)
    # Quantizing, LoRA and a new precision change what a graph would compute.
    form = (len(model.weights), *(layer.dtype_policy.name for layer in all_layers(model)))
    # Not a plain attribute, which TensorFlow would track and try to export.
    graphs = vars(model).setdefault("_graphs", functools.lru_cache(_KEPT_GRAPHS)(_trace))
    return graphs(method, specs, options, xla, model.max_length, form)(inputs)


def _trace(method: Callable, specs: Any, options: tuple, xla: bool, *rest_of_key: Any) -> Callable:
    graph = tf.function(lambda x: method(x, *options), autograph=False, jit_compile=xla or None)
    return graph.get_concrete_function(specs)
