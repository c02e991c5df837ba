"""The attention weights of any Keras model that holds this library's layers."""

import collections
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core.base import MaskedLayer
from keras_attn.layers.core.recording import Record, gives_weights, recording
from keras_attn.layers.core.sublayers import numbered, sublayers
from keras_attn.ops import backend


def attention_weights(model: keras.Layer, inputs: Any) -> dict[str, Any]:
    """Run `model(inputs)` once, in inference, and return the weights of its attention layers.

    Args:
        model: Any Keras model or layer. Its variables do not change.
        inputs: One batch, as the model's call takes it.

    Returns:
        An entry for each use of an outermost layer of this library, in the order of the calls.
        A key is the names that lead from `model` to the layer, joined by "/"; later uses add
        ":1", ":2". A value is what `return_attention_scores` gives, in NumPy arrays.
    """
    if not isinstance(model, keras.Layer):
        raise ValueError(
            "`model` must be a Keras model or layer. For a file, call `keras.saving.load_model` "
            f"first. Received: a {type(model).__name__}"
        )
    if any(isinstance(x, str) for x in keras.tree.flatten(inputs)):
        raise ValueError(
            "`inputs` must be arrays or tensors, as the model's call takes them, but it holds a "
            "Python string. To give a text model strings, call `model.explain(texts)`."
        )
    return outputs_and_weights(model, inputs)[1]


def outputs_and_weights(model: keras.Layer, inputs: Any) -> tuple[Any, dict[str, Any]]:
    """The model's outputs, and the `attention_weights` of the same pass."""
    paths = _paths(model)
    if not all(layer.built for layer in paths):
        _listen(model, inputs)  # New variables get their values only after such a pass.
    outputs, record = _listen(model, inputs)
    if set(filter(_attends, paths)) - {layer for layer, _ in record}:
        with backend.functions_run_eagerly():  # A `tf.function` may have hidden the silent ones.
            outputs, record = _listen(model, inputs)
    if not record:
        raise ValueError(
            f"No attention layer of keras_attn ran in '{model.name}'. Keras's own, such as "
            "`MultiHeadAttention`, are not read: use `MultiHeadSelfAttention` or another of ours."
        )
    found = _by_key(record, _paths(model))
    return outputs, {
        key: keras.tree.map_structure(ops.convert_to_numpy, found[key]) for key in found
    }


def traced_weights(model: keras.Layer, *inputs: Any) -> tuple[Any, dict[str, Any]]:
    """`outputs_and_weights` of a built model inside a graph, so as tensors."""
    record: Record = []
    with recording(record):
        outputs = model(*inputs, training=False)
    return outputs, _by_key(record, _paths(model))


def _listen(model: keras.Layer, inputs: Any) -> tuple[Any, Record]:
    record: Record = []
    # The scope discards what a call would change, such as a stateful RNN's state.
    with keras.StatelessScope(), recording(record):
        return model(inputs, training=False), record


def _by_key(record: Record, paths: dict[keras.Layer, str]) -> dict[str, Any]:
    keys = numbered(paths.get(layer) or layer.name for layer, _ in record)
    return {key: weights for key, (_, weights) in zip(keys, record, strict=True)}


def _paths(model: keras.Layer) -> dict[keras.Layer, str]:
    """The shortest path to each layer that is not inside one of our attention layers."""
    paths = {model: ""}
    waiting = collections.deque([model])
    while waiting:
        parent = waiting.popleft()
        for child in [] if _attends(parent) else sublayers(parent):
            if child not in paths:
                paths[child] = f"{paths[parent]}/{child.name}".removeprefix("/")
                waiting.append(child)
    return paths


def _attends(layer: keras.Layer) -> bool:
    return isinstance(layer, MaskedLayer) and gives_weights(layer.call)
