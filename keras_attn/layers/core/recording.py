"""Recording the attention weights of layers whose callers do not ask for them."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import keras

from keras_attn.ops import backend

ASK = "return_attention_scores"


class Use(NamedTuple):
    """One call of a layer: the weights that it gave, and the arguments that it got, by name."""

    layer: keras.Layer
    weights: Any
    arguments: dict[str, Any]


Record: TypeAlias = list[Use]
"""In the order of the calls."""

# A context variable, so that a thread records only its own calls and no layer holds any state.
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


def current_record() -> Record | None:
    """The record that a layer called here adds to, if anyone listens."""
    record, graph = _listener.get()
    return record if record is not None and backend.current_graph() is graph else None


def gives_weights(method: Callable) -> bool:
    """Whether `method` can be asked for attention weights."""
    return ASK in inspect.signature(method).parameters


def recordable(method: Callable) -> Callable:
    """Wrap a method that `gives_weights`. Its caller gets the same result, recording or not."""

    @functools.wraps(method)
    def wrapper(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        record = current_record()
        if record is None:
            return method(layer, *args, **kwargs)
        with recording(None):  # The layers inside this one are not outermost.
            *outputs, weights = method(layer, *args, **{**kwargs, ASK: True})
        names = list(inspect.signature(method).parameters)[1:]
        record.append(Use(layer, weights, dict(zip(names, args, strict=False)) | kwargs))
        if kwargs.get(ASK):
            outputs.append(weights)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    return wrapper
