"""Finding and naming a layer's sublayers, and reaching what else Keras keeps private."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

from keras_attn.ops.tensors import Tensor


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers directly inside `layer`. Keras lists them publicly only for a model."""
    return layer.layers if isinstance(layer, keras.Model) else made_order(layer)


def made_order(layer: keras.Layer) -> list[keras.Layer]:
    """The same, always in the order in which `layer` was given them."""
    return layer._flatten_layers(include_self=False, recursive=False)


def all_layers(root: keras.Layer) -> list[keras.Layer]:
    """`root`, and every layer inside it at any depth."""
    return root._flatten_layers()


@contextmanager
def unlocked(layer: keras.Layer) -> Iterator[None]:
    """Inside the block, a layer that is built takes new weights and sublayers."""
    was_locked = layer._tracker.locked
    layer._tracker.unlock()
    try:
        yield
    finally:
        if was_locked:
            layer._tracker.lock()


def forget_variable(layer: keras.Layer, variable: keras.Variable) -> None:
    layer._untrack_variable(variable)


def mark_quantized(layer: keras.Layer) -> bool:
    """Tell Keras that the layer's weights are quantized. Returns whether it knew."""
    known, layer._is_quantized = getattr(layer, "_is_quantized", False), True
    return known


def set_symbolic_mask(x: Tensor, mask: Tensor) -> None:
    x._keras_mask = mask


def without_flash_attention(layer: keras.Layer) -> keras.Layer:
    """A stand-in for one of Keras's multi-head layers, on the same variables, that gives weights.

    Flash attention has none. `GroupQueryAttention` also notes on itself whether it was asked for
    them, which two threads would overwrite.
    """
    stand_in = object.__new__(type(layer))
    vars(stand_in).update(vars(layer), _flash_attention=False)
    return stand_in


def run_graph(model: keras.Model, inputs: Any, call: Callable) -> Any:
    """Run a functional or Sequential model, each step as `call(operation, *args, **kwargs)`."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    outputs = graph._run_through_graph(
        graph._standardize_inputs(inputs), operation_fn=lambda operation: partial(call, operation)
    )
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def numbered(names: Iterable[str]) -> Iterator[str]:
    """The names, with ":1", ":2" after later namesakes."""
    uses: Counter[str] = Counter()
    for name in names:
        yield f"{name}:{uses[name]}" if uses[name] else name
        uses[name] += 1
