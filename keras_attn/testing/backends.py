"""Arrays, gradients, graphs, exact products and errors, alike on every backend."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.ops import backend, graphs
from keras_attn.ops.tensors import Tensor


def arrays(nest: Any) -> list[np.ndarray]:
    """The tensors of a nest, as float64 arrays."""
    return [np.asarray(ops.convert_to_numpy(x), "float64") for x in keras.tree.flatten(nest)]


def differentiate(
    function: Callable, tensors: list[Any], variables: list[keras.Variable]
) -> tuple[list[Tensor], list[Tensor]]:
    """`function(tensors)`, and the gradients of `Σ sin(result + 1)` for tensors and variables."""
    values = [variable.value for variable in variables]

    def loss(results: list[Tensor]) -> Tensor:
        return sum(ops.sum(ops.sin(ops.cast(x, "float32") + 1)) for x in results)

    if backend.on("jax"):
        import jax

        def stateless(tensors: list[Tensor], values: list[Tensor]) -> Any:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                results = function(tensors)
            return loss(results), results

        # Compiled whole, as in `fit`. Uncompiled, JAX would compile every operation by itself.
        gradients, results = jax.jit(jax.grad(stateless, (0, 1), has_aux=True))(tensors, values)
        return results, keras.tree.flatten(gradients)

    if backend.on("torch"):
        import torch

        tensors = [ops.convert_to_tensor(x).clone().requires_grad_() for x in tensors]
        total = loss(results := function(tensors)).requires_grad_()
        return results, [*torch.autograd.grad(total, [*tensors, *values], materialize_grads=True)]

    import tensorflow as tf

    tensors = [tf.convert_to_tensor(x) for x in tensors]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        total = loss(results := function(tensors))
    gradients = tape.gradient(total, [*tensors, *values], unconnected_gradients="zero")
    return results, [tf.convert_to_tensor(x) for x in gradients]


def trace(function: Callable, symbols: Any, jit_compile: bool = False) -> Any:
    """A TensorFlow graph of `function`, for arguments shaped like the `keras.Input`s given."""
    import tensorflow as tf

    specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), symbols)
    graph = tf.function(function, jit_compile=jit_compile or None, autograph=False)
    return graph.get_concrete_function(*specs)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Inside the block, a GPU multiplies float32 in full. By default it errs by a thousandth."""
    with contextlib.ExitStack() as undo:
        if backend.on("jax"):
            import jax

            undo.enter_context(jax.default_matmul_precision("highest"))
        elif backend.on("torch"):
            from torch.backends import cuda, cudnn

            try:
                parts: list[Any] = [x for x in (cuda.matmul, cudnn) if x.allow_tf32]
                name, exact = "allow_tf32", False
            except RuntimeError:  # The program has used the newer switches, and the two do not mix.
                parts = [cuda.matmul, *(getattr(cudnn, part) for part in ("conv", "rnn"))]
                name, exact = "fp32_precision", "ieee"  # type: ignore[assignment]
            for part in parts:
                undo.callback(setattr, part, name, getattr(part, name))
                setattr(part, name, exact)
        else:
            from tensorflow import config

            before = config.experimental.tensor_float_32_execution_enabled()
            undo.callback(config.experimental.enable_tensor_float_32_execution, before)
            config.experimental.enable_tensor_float_32_execution(False)
            if before and backend.gpu_visible():  # What XLA has compiled keeps the old setting.
                graphs.shared_graph.cache_clear()
                undo.callback(graphs.shared_graph.cache_clear)
        yield


def own_message(error: Exception) -> str:
    """An error's message, less the list of all the call's arguments that Keras adds to it."""
    message = str(error).split("Arguments received by")[0]
    return re.sub(r"Exception encountered when calling .*|\x1b\[\d+m", "", message).strip()
