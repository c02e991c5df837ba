"""Traces and compilations that equal layers share, since TensorFlow takes seconds for each."""

import functools
from collections.abc import Callable
from typing import Any

from keras_attn.ops import backend
from keras_attn.ops.tensors import Shape, Tensors, dtype_of

Signature = tuple[tuple[str, Shape, str], ...]
"""The name, shape and dtype of each argument of a traced function."""

_KEPT = 32  # Each takes up to 9 MiB. A model's own graph keeps those that it calls.


def shared(function: Callable, settings: Any, tensors: Tensors, *, xla: bool = False) -> Tensors:
    """`function(settings, tensors)`, by a graph that takes just what is known of these tensors.

    Outside a graph, only `xla` makes one.
    """
    if not (xla or backend.is_tracing()):
        return function(settings, tensors)
    signature = tuple((name, tuple(x.shape), dtype_of(x)) for name, x in tensors.items())
    return shared_graph(function, settings, signature, xla=xla)(tensors)


@functools.lru_cache(maxsize=_KEPT)
def shared_graph(function: Callable, settings: Any, signature: Signature, *, xla: bool) -> Callable:
    """Trace `function(settings, tensors)`, to be called with the dict of tensors alone."""
    import tensorflow as tf

    # Closures would share one code object, which TensorFlow takes for needless retracing.
    bound: Any = functools.partial(function, settings)
    bound.__name__ = "attention_core"
    specs = {name: tf.TensorSpec(shape, dtype) for name, shape, dtype in signature}
    options = {"jit_compile": True} if xla else {"experimental_attributes": {"_noinline": True}}
    return tf.function(bound, input_signature=[specs], autograph=False, **options)
