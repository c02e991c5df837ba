"""A training step, forward and backward, on each backend. Every benchmark of layers uses it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np


class Way(NamedTuple):
    """A function of the inputs and then of the mask that they share, and its trainable weights."""

    call: Callable
    weights: list


class Work(NamedTuple):
    """The shapes of the inputs, and the ways. Peers are made on demand, since some are large."""

    shapes: list[tuple[int, ...]]
    ours: Way
    keras: Callable[[], Way] | None = None
    torch: Callable[[], Way] | None = None

    def random_inputs(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, "float32") for shape in self.shapes]


def training_step(
    way: Way,
    how: str,
    inputs: Sequence[Any],
    masks: Sequence[Any] = (None,),
    above: Any = None,
) -> Callable[[], list]:
    """A step that takes the masks in turn, and returns the output and the inputs' gradients.

    Args:
        way: What to run.
        how: `"jax"`, `"torch"`, or one of TensorFlow's: `"eager"`, `"graph"`, `"XLA"`, or
            `"any length"`, which is a graph traced with the batch and the length unknown.
        inputs, masks: Arrays, or tensors of the backend.
        above: The gradient of the output. By default it is the first input, since a constant
            could be folded away.
    """
    convert, run = {"jax": _on_jax, "torch": _on_torch}.get(how, _on_tensorflow)(way, how)
    tensors = [convert(x) for x in inputs]
    above = tensors[0] if above is None else convert(above)
    turns = itertools.cycle([None if mask is None else convert(mask) for mask in masks])
    return lambda: run(tensors, next(turns), above)[: 1 + len(inputs)]


def tensorflow_passes(way: Way) -> Callable:
    """Gives the output and every gradient. With no `above`, the loss is half the output squared."""
    import tensorflow as tf

    def passes(inputs: list, mask: Any, above: Any) -> list:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = way.call(*inputs, mask)
        return [y, *tape.gradient(y, [*inputs, *way.weights], y if above is None else above)]

    return passes


def jax_passes(way: Way) -> Callable:
    """The same, with the values of the weights as its first argument."""
    import jax

    def passes(values: list, inputs: list, mask: Any, above: Any) -> list:
        def forward(inputs: list, values: list) -> Any:
            with keras.StatelessScope(list(zip(way.weights, values, strict=True))):
                return way.call(*inputs, mask)

        y, backward = jax.vjp(forward, inputs, values)
        return [y, *jax.tree.leaves(backward(y if above is None else above.astype(y.dtype)))]

    return passes


def _on_tensorflow(way: Way, how: str) -> tuple[Callable, Callable]:
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")  # It takes each new graph for needless retracing.
    passes = tensorflow_passes(way)
    graph = tf.function(passes, jit_compile=how == "XLA", autograph=False)
    traced = passes if how == "eager" else None

    def spec(x: Any) -> Any:
        leading = (None, None) if how == "any length" else tuple(x.shape[:2])
        return tf.TensorSpec((*leading, *x.shape[2:]), x.dtype)

    def run(inputs: list, mask: Any, above: Any) -> list:
        nonlocal traced
        if traced is None:
            of_mask = None if mask is None else spec(mask)
            traced = graph.get_concrete_function(list(map(spec, inputs)), of_mask, spec(above))
        results = traced(inputs, mask, above)
        tf.test.experimental.sync_devices()
        return results

    return tf.convert_to_tensor, run


def _on_jax(way: Way, _: str) -> tuple[Callable, Callable]:
    import jax

    compiled, values = jax.jit(jax_passes(way)), [weight.value for weight in way.weights]
    return jax.numpy.asarray, lambda *tensors: jax.block_until_ready(compiled(values, *tensors))


def _on_torch(way: Way, _: str) -> tuple[Callable, Callable]:
    import torch

    # A peer's weights are PyTorch's own, and Keras's hold one.
    weights = [getattr(weight, "value", weight) for weight in way.weights]

    def run(inputs: list, mask: Any, above: Any) -> list:
        sources = [x.detach().requires_grad_() for x in inputs]
        y = way.call(*sources, mask)
        gradients = torch.autograd.grad(y, [*sources, *weights], above.to(y.dtype))
        if y.is_cuda:
            torch.cuda.synchronize()
        return [y.detach(), *gradients]

    return torch.as_tensor, run
