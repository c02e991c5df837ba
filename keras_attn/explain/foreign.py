"""Recording the weights of layers that are not ours: Keras's, keras-hub's and users' own."""

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.recording import ASK, Use, current_record, gives_weights, recording
from keras_attn.layers.core.sublayers import without_flash_attention

_MULTI_HEAD = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
KERAS_ATTENTION = (*_MULTI_HEAD, keras.layers.Attention)

_lock = threading.Lock()
_listeners: collections.Counter[keras.Layer] = collections.Counter()


def can_be_asked(layer: keras.Layer) -> bool:
    """Whether the call takes `return_attention_scores`, or can hand it on to one of Keras's."""
    parameters = inspect.signature(layer.call).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return gives_weights(layer.call) or (takes_any and isinstance(layer, KERAS_ATTENTION))


@contextlib.contextmanager
def tapped(layers: list[keras.Layer]) -> Iterator[None]:
    """Inside the block, `recording` hears these layers too.

    Each has its `call` shadowed until the last thread that listens has left. This goes through
    `vars`, since Keras and its backends track what is set as an attribute.
    """
    with _lock:
        for layer in layers:
            if not _listeners[layer]:
                vars(layer)["call"] = _Tap(layer)
            _listeners[layer] += 1
    try:
        yield
    finally:
        with _lock:
            for layer in layers:
                _listeners[layer] -= 1
                if not _listeners[layer]:
                    del _listeners[layer]
                    vars(layer)["call"].remove()


class _Tap:
    """Stands for a layer's `call`. For a listener it calls twice, first to ask for the weights.

    The caller gets the result of its own call, since asking can change it: Keras's multi-head
    layers then take another path, which treats a padded query differently.
    """

    def __init__(self, layer: keras.Layer) -> None:
        self._layer, self._call = layer, layer.call
        self._had_its_own = "call" in vars(layer)
        functools.update_wrapper(self, layer.call, updated=())

    def remove(self) -> None:
        if self._had_its_own:
            vars(self._layer)["call"] = self._call
        else:
            del vars(self._layer)["call"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        record = current_record()
        if record is None:
            return self._run(*args, **kwargs)
        arguments = dict(zip(_names(self._call), args, strict=False)) | kwargs
        masks = {name: mask_of(x) for name, x in arguments.items() if ops.is_tensor(x)}
        weights = self._weights(*args, **kwargs)
        for name, mask in masks.items():
            with_mask(arguments[name], mask)  # `MultiHeadAttention` has stripped it off.
            if arguments.get(f"{name}_mask") is None:
                arguments[f"{name}_mask"] = mask
        if weights is None:  # The layers inside it may still be recorded.
            return self._run(*args, **kwargs)
        record.append(Use(self._layer, weights, arguments))
        with recording(None):
            return self._run(*args, **kwargs)

    def _weights(self, *args: Any, **kwargs: Any) -> Any:
        """The weights that follow the output when the layer is asked, in NumPy; or None."""
        try:
            with recording(None):
                result = self._run(*args, **kwargs | {ASK: True})
            rest = result[1:] if isinstance(result, tuple | list) else ()
            # keras-hub's subclasses return a cache last. Other layers return their states first.
            rest = rest[:1] if isinstance(self._layer, KERAS_ATTENTION) else rest[-1:]
            if not rest or not all(map(ops.is_tensor, keras.tree.flatten(rest[0]) or [None])):
                return None
            weights = keras.tree.map_structure(ops.convert_to_numpy, rest[0])
        except Exception:  # A fault of the model itself is raised by the call that follows.
            return None
        are_scores = any((x < 0).any() for x in keras.tree.flatten(weights))
        return None if are_scores else weights

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get(ASK) and isinstance(self._layer, _MULTI_HEAD) and not self._had_its_own:
            return type(self._layer).call(without_flash_attention(self._layer), *args, **kwargs)
        return self._call(*args, **kwargs)


def _names(call: Callable) -> list[str]:
    """A name for each positional argument. Those that `*args` takes are named as Keras's are."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    own = [x.name for x in inspect.signature(call).parameters.values() if x.kind in kinds]
    return own + [name for name in ("query", "value", "key")[len(own) :] if name not in own]
