"""Gradients, graphs and exact products, which each backend gives in its own way."""

import contextlib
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

    def with_loss(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        results = function(tensors)
        return sum(ops.sum(ops.sin(ops.cast(x, "float32") + 1)) for x in results), results

    by_backend = {"tensorflow": _by_tensorflow, "jax": _by_jax, "torch": _by_torch}
    return by_backend[keras.backend.backend()](with_loss, tensors, variables)


def _by_tensorflow(with_loss: Callable, tensors: list[Any], variables: list[Any]) -> Any:
    import tensorflow as tf

    tensors = [tf.convert_to_tensor(x) for x in tensors]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        loss, results = with_loss(tensors)
    sources = [*tensors, *(variable.value for variable in variables)]
    gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
    return results, [tf.convert_to_tensor(x) for x in gradients]


def _by_jax(with_loss: Callable, tensors: list[Any], variables: list[Any]) -> Any:
    import jax

    def stateless(tensors: list[Tensor], values: list[Tensor]) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return with_loss(tensors)

    # Compiled whole, as in `fit`. Uncompiled, JAX would compile every operation by itself.
    gradient = jax.jit(jax.grad(stateless, argnums=(0, 1), has_aux=True))
    gradients, results = gradient(tensors, [variable.value for variable in variables])
    return results, keras.tree.flatten(gradients)


def _by_torch(with_loss: Callable, tensors: list[Any], variables: list[Any]) -> Any:
    import torch

    tensors = [ops.convert_to_tensor(x).clone().requires_grad_() for x in tensors]
    loss, results = with_loss(tensors)
    sources = [*tensors, *(variable.value for variable in variables)]
    if not loss.requires_grad:
        return results, [torch.zeros_like(x) for x in sources]
    return results, list(torch.autograd.grad(loss, sources, materialize_grads=True))


def slopes_of_first(function: Callable, tensors: list[Any]) -> list[Tensor | None]:
    """TensorFlow's gradient of the first result of `function`, for each of the others."""
    import tensorflow as tf

    tensors = [tf.convert_to_tensor(x) for x in tensors]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        first, *others = function(tensors)
        loss = ops.sin(first)
    return tape.gradient(loss, others)


def trace(function: Callable, symbols: Any, jit_compile: bool = False) -> Any:
    """A TensorFlow graph of `function`, for arguments shaped like the `keras.Input`s given."""
    import tensorflow as tf

    specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), symbols)
    graph = tf.function(function, jit_compile=jit_compile or None, autograph=False)
    return graph.get_concrete_function(*specs)


def load_export(folder: str) -> Any:
    """The SavedModel that `model.export` wrote."""
    import tensorflow as tf

    return tf.saved_model.load(folder)


def ragged(x: np.ndarray) -> Tensor:
    """`x` as a ragged tensor of TensorFlow's."""
    import tensorflow as tf

    return tf.RaggedTensor.from_tensor(x)


def without_tf32() -> contextlib.AbstractContextManager:
    """Inside the block, a GPU multiplies float32 in full. By default it errs by a thousandth."""
    if backend.on("jax"):
        import jax

        return jax.default_matmul_precision("highest")
    return _without_tf32_on_torch() if backend.on("torch") else _without_tf32_on_tensorflow()


@contextlib.contextmanager
def _without_tf32_on_tensorflow() -> Iterator[None]:
    from tensorflow import config

    def switch(enabled: bool) -> None:
        if before and backend.gpu_visible():  # What XLA has compiled keeps the old setting.
            graphs.shared_graph.cache_clear()
        config.experimental.enable_tensor_float_32_execution(enabled)

    before = config.experimental.tensor_float_32_execution_enabled()
    switch(False)
    try:
        yield
    finally:
        switch(before)


@contextlib.contextmanager
def _without_tf32_on_torch() -> Iterator[None]:
    from torch.backends import cuda, cudnn

    exact: Any
    try:
        name, exact = "allow_tf32", False
        before = [(owner, getattr(owner, name)) for owner in (cuda.matmul, cudnn)]
    except RuntimeError:  # The program has used the newer switches, and the two do not mix.
        name, exact = "fp32_precision", "ieee"
        owners = (cuda.matmul, *(getattr(cudnn, part) for part in ("conv", "rnn")))
        before = [(owner, getattr(owner, name)) for owner in owners]
    for owner, _ in before:
        setattr(owner, name, exact)
    try:
        yield
    finally:
        for owner, value in before:
            setattr(owner, name, value)
