"""Recording the weights of layers that are not ours: Keras's, keras-hub's and users' own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.recording import ASK, Use, current_record, gives_weights, recording
from keras_attn.layers.core.sublayers import without_flash_attention

_MULTI_HEAD = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
KERAS_ATTENTION = (*_MULTI_HEAD, keras.layers.Attention)


def can_be_asked(layer: keras.Layer) -> bool:
    """Whether the call takes `return_attention_scores`, or can hand it on to one of Keras's."""
    parameters = inspect.signature(layer.call).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return gives_weights(layer.call) or (takes_any and isinstance(layer, KERAS_ATTENTION))


def record_call(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Any:
    """A handler for `tapped`, which calls twice: first to ask for the weights.

    The caller gets the result of its own call, since asking can change it: Keras's multi-head
    layers then take another path, which treats a padded query differently.
    """
    run = functools.partial(_run, layer, call, *args)
    if (record := current_record()) is None:
        return run(**kwargs)
    arguments = dict(zip(_names(call), args, strict=False)) | kwargs
    masks = {name: mask_of(x) for name, x in arguments.items() if ops.is_tensor(x)}
    with recording(None):
        asked = run(**kwargs | {ASK: True})
    for name, mask in masks.items():
        with_mask(arguments[name], mask)  # `MultiHeadAttention` has stripped it off.
        if arguments.get(f"{name}_mask") is None:
            arguments[f"{name}_mask"] = mask
    weights = _weights(layer, asked)
    parts = keras.tree.flatten(weights) or [None]
    if not all(ops.is_tensor(x) and not ops.any(x < 0) for x in parts):
        return run(**kwargs)  # Those are no weights, but the layers inside may still give some.
    with recording(None):
        result = run(**kwargs)
    record.append(Use(layer, weights, arguments, keras.tree.flatten(result)[0]))
    return result


def record_once(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Any:
    """For a layer known to give weights: its output then has a gradient to them."""
    if (record := current_record()) is None:
        return _run(layer, call, *args, **kwargs)
    with recording(None):
        result = _run(layer, call, *args, **kwargs | {ASK: True})
        # Some layers return as many parts unasked, with None for the weights.
        usual = None if isinstance(layer, KERAS_ATTENTION) else _run(layer, call, *args, **kwargs)
    is_whole = kwargs.get(ASK) or (isinstance(usual, tuple | list) and len(usual) == len(result))
    weights, arguments = _weights(layer, result), dict(zip(_names(call), args, strict=False))
    record.append(Use(layer, weights, arguments | kwargs, keras.tree.flatten(result)[0]))
    rest = [x for x in result if is_whole or x is not weights]
    return tuple(rest) if rest[1:] else rest[0]


def _weights(layer: keras.Layer, result: Any) -> Any:
    """keras-hub's subclasses return a cache last. Other layers return their states first."""
    if not isinstance(result, tuple | list) or len(result) < 2:
        return None
    return result[1 if isinstance(layer, KERAS_ATTENTION) else -1]


def _run(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Any:
    is_own_method = getattr(call, "__func__", None) is type(layer).call
    if kwargs.get(ASK) and isinstance(layer, _MULTI_HEAD) and is_own_method:
        return type(layer).call(without_flash_attention(layer), *args, **kwargs)
    return call(*args, **kwargs)


def _names(call: Callable) -> list[str]:
    """A name for each positional argument. Those that `*args` takes are named as Keras's are."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    own = [x.name for x in inspect.signature(call).parameters.values() if x.kind in kinds]
    return own + [name for name in ("query", "value", "key")[len(own) :] if name not in own]
