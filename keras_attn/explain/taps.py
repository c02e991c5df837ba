"""Stepping into the calls of a model's layers, for one thread and for a while."""

import collections
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

_METHODS = ("call", "quantized_call")

_lock = threading.Lock()
_listeners: collections.Counter[keras.Layer] = collections.Counter()
_shadowed: dict[keras.Layer, dict[str, Callable]] = {}
_handlers: contextvars.ContextVar[dict | None] = contextvars.ContextVar("taps", default=None)


@contextlib.contextmanager
def tapped(layers: Sequence[keras.Layer], handler: Callable) -> Iterator[None]:
    """In this thread, a call of one of the layers runs `handler(layer, call, *args, **kwargs)`.

    Their methods are shadowed until the last thread has left. This goes through `vars`, since
    Keras and its backends track what is set as an attribute.
    """
    with _lock:
        for layer in layers:
            if not _listeners[layer]:
                _shadowed[layer] = {x: vars(layer)[x] for x in _METHODS if x in vars(layer)}
                vars(layer).update({x: _tap(layer, getattr(layer, x)) for x in _METHODS})
            _listeners[layer] += 1
    token = _handlers.set((_handlers.get() or {}) | dict.fromkeys(layers, handler))
    try:
        yield
    finally:
        _handlers.reset(token)
        with _lock:
            for layer in layers:
                _listeners[layer] -= 1
                if not _listeners[layer]:
                    del _listeners[layer], vars(layer)["call"], vars(layer)["quantized_call"]
                    vars(layer).update(_shadowed.pop(layer))


def _tap(layer: keras.Layer, call: Callable) -> Callable:
    @functools.wraps(call, updated=())
    def tap(*args: Any, **kwargs: Any) -> Any:
        handler = (_handlers.get() or {}).get(layer)
        return handler(layer, call, *args, **kwargs) if handler else call(*args, **kwargs)

    return tap
