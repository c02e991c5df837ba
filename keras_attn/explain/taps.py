"""Stepping into the calls of a model's layers, for one thread and for a while."""

import collections
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core.lost_masks.graph import implicit_mask
from keras_attn.layers.core.masking import first_given, with_mask
from keras_attn.layers.core.recording import ASK, Use, current_record, gives_weights, recording
from keras_attn.layers.core.sublayers import all_layers, without_flash_attention

_MULTI_HEAD = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
KERAS_ATTENTION = (*_MULTI_HEAD, keras.layers.Attention)
_METHODS = ("call", "quantized_call")

_lock = threading.Lock()
_listeners: collections.Counter[keras.Layer] = collections.Counter()
_shadowed: dict[keras.Layer, dict[str, Callable]] = {}
_handlers: contextvars.ContextVar[dict | None] = contextvars.ContextVar("taps", default=None)


@contextlib.contextmanager
def tapped(layers: Collection[keras.Layer], handler: Callable) -> Iterator[None]:
    """In this thread, a call of one of the layers runs `handler(layer, call, *args, **kwargs)`.

    Their methods are shadowed until the last thread has left. This goes through `vars`, since
    Keras and its backends track what is set as an attribute.
    """
    with _lock:
        for layer in (x for x in layers if not _listeners[x]):
            _shadowed[layer] = {x: vars(layer)[x] for x in _METHODS if x in vars(layer)}
            vars(layer).update({x: _tap(layer, getattr(layer, x)) for x in _METHODS})
        _listeners.update(layers)
    token = _handlers.set((_handlers.get() or {}) | dict.fromkeys(layers, handler))
    try:
        yield
    finally:
        _handlers.reset(token)
        with _lock:
            _listeners.subtract(layers)
            for layer in (x for x in layers if not _listeners[x]):
                del _listeners[layer], vars(layer)["call"], vars(layer)["quantized_call"]
                vars(layer).update(_shadowed.pop(layer))


def _tap(layer: keras.Layer, call: Callable) -> Callable:
    @functools.wraps(call, updated=())
    def tap(*args: Any, **kwargs: Any) -> Any:
        handler = (_handlers.get() or {}).get(layer)
        return handler(layer, call, *args, **kwargs) if handler else call(*args, **kwargs)

    return tap


def embeddings(model: keras.Layer) -> list[keras.Layer]:
    """Keras's, and the innermost others whose class is named as one."""

    def is_one(x: keras.Layer) -> bool:
        return type(x).__name__.endswith("Embedding") or isinstance(x, keras.layers.Embedding)

    return [x for x in all_layers(model) if is_one(x) and not any(map(is_one, all_layers(x)[1:]))]


def can_be_asked(layer: keras.Layer) -> bool:
    """Whether the call takes `return_attention_scores`, or can hand it on to one of Keras's."""
    takes_any = any(x.kind is x.VAR_KEYWORD for x in _parameters(layer.call))
    return gives_weights(layer.call) or (takes_any and isinstance(layer, KERAS_ATTENTION))


def record_call(joined: bool, layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Any:
    """A handler that records the weights of a layer that is not ours, by calling it twice.

    The caller gets the result of its own call, since Keras's multi-head layers treat a padded query
    differently when asked. Only if `joined` is the output the asked one, which has a gradient to
    the weights.
    """

    def run(**options: Any) -> Any:
        is_own_method = getattr(call, "__func__", None) is type(layer).call
        if options.get(ASK) and isinstance(layer, _MULTI_HEAD) and is_own_method:
            return type(layer).call(without_flash_attention(layer), *args, **options)
        return call(*args, **options)

    if (record := current_record()) is None:
        return run(**kwargs)
    names = [x.name for x in _parameters(call) if x.kind <= x.POSITIONAL_OR_KEYWORD]
    names += [x for x in ("query", "value", "key")[len(names) :] if x not in names]  # Of `*args`.
    arguments = dict(zip(names, args, strict=False)) | kwargs
    masks = {name: implicit_mask(x) for name, x in arguments.items()}
    with recording(None):
        asked = run(**kwargs | {ASK: True})
    for name, mask in masks.items():
        with_mask(arguments[name], mask)  # `MultiHeadAttention` has stripped it off.
        arguments[f"{name}_mask"] = first_given(arguments.get(f"{name}_mask"), mask)
    # keras-hub's subclasses return a cache last. Other layers return their states first.
    rest = asked[1:] if isinstance(asked, tuple | list) and asked[1:] else [None]
    weights = rest[0 if isinstance(layer, KERAS_ATTENTION) else -1]
    parts = keras.tree.flatten(weights) or [None]
    if not (joined or all(ops.is_tensor(x) and not ops.any(x < 0) for x in parts)):
        return run(**kwargs)  # Those are no weights, but the layers inside may still give some.
    with recording(None):
        result = run(**kwargs)
    output, *others = keras.tree.flatten(result)
    output = keras.tree.flatten(asked)[0] if joined else output
    record.append(Use(layer, weights, arguments, output))
    return keras.tree.pack_sequence_as(result, [output, *others]) if joined else result


def _parameters(call: Callable) -> Collection[inspect.Parameter]:
    return inspect.signature(call).parameters.values()
