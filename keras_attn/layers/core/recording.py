"""Recording the attention weights of layers whose callers do not ask for them."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import keras

from keras_attn.ops import backend

ASK = "return_attention_scores"


class Axes(NamedTuple):
    """What one array of weights means. A layer's `weight_axes` has one for each that it returns.

    Attributes:
        kind: The axes after the batch, with those in brackets optional:
            "self", "cross": `([rows], queries, keys)`. A single query has no axis.
            "pooling": `([rows], keys)`.
            "words", "sentences": a document's `(sentences, words)` and `(sentences,)`.
            "channels", "places": a gate's `(channels,)` and its one to three spatial axes.
        keys, queries: The arguments of `call` whose steps those are. The mask of each is the
            argument with `_mask` after its name, or `mask` for the first.
        rows: What to call one of the rows.
    """

    kind: Literal["self", "cross", "pooling", "words", "sentences", "channels", "places"]
    keys: str = "inputs"
    queries: str = "inputs"
    rows: str = "head"


class Use(NamedTuple):
    """One call of a layer: its weights, the arguments that it got by name, and its output."""

    layer: keras.Layer
    weights: Any
    arguments: dict[str, Any]
    output: Any = None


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
    return ASK in inspect.signature(method).parameters


def recordable(method: Callable) -> Any:
    """Wrap a method that `gives_weights`. Its caller gets the same result, recording or not."""

    @functools.wraps(method)
    def wrapper(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        record = current_record()
        if record is None:
            return method(layer, *args, **kwargs)
        with recording(None):  # The layers inside this one are not outermost.
            *outputs, weights = method(layer, *args, **{**kwargs, ASK: True})
        names = list(inspect.signature(method).parameters)[1:]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        record.append(Use(layer, weights, arguments, outputs[0]))
        if kwargs.get(ASK):
            outputs.append(weights)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    # Users hold on to `attend` in their loops, so that is always wrapped.
    return _WhileRecording(method, wrapper) if method.__name__ == "call" else wrapper


class _WhileRecording(NamedTuple):
    """A method that is wrapped only while someone listens."""

    plain: Callable
    wrapped: Callable

    def __get__(self, layer: Any, owner: Any = None) -> Callable:
        method = self.plain if layer is None or current_record() is None else self.wrapped
        return method.__get__(layer, owner)
