"""Listening to the attention weights of layers whose callers do not ask for them."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras

from keras_attn.ops import backend

Record: TypeAlias = list[tuple[keras.Layer, Any]]
"""Each use of a layer with its weights, in the order of the calls."""

_ASK = "return_attention_scores"
# A context variable, so that a thread hears only its own calls and no layer holds any state.
_listener: contextvars.ContextVar[tuple[Record | None, Any]] = contextvars.ContextVar(
    "listener", default=(None, None)
)


@contextlib.contextmanager
def recording(record: Record | None) -> Iterator[None]:
    """Inside the block, each outermost layer adds its weights to `record`.

    A layer in a graph begun inside the block, such as a loop's body, is not heard: its tensors
    cannot leave that graph.
    """
    token = _listener.set((record, backend.current_graph()))
    try:
        yield
    finally:
        _listener.reset(token)


def gives_weights(method: Callable) -> bool:
    """Whether `method` can be asked for attention weights."""
    return _ASK in inspect.signature(method).parameters


def recordable(method: Callable) -> Callable:
    """Wrap a method that `gives_weights`. Its caller gets the same result, recording or not."""

    @functools.wraps(method)
    def wrapper(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        record, graph = _listener.get()
        if record is None or backend.current_graph() is not graph:
            return method(layer, *args, **kwargs)
        with recording(None):  # The layers inside this one are not outermost.
            *outputs, weights = method(layer, *args, **{**kwargs, _ASK: True})
        record.append((layer, weights))
        if kwargs.get(_ASK):
            outputs.append(weights)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    return wrapper
