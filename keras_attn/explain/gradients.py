"""Gradients on each backend, which `keras.ops` does not offer. They come back in NumPy."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_attn.ops.tensors import Tensor

Pullback: TypeAlias = Callable[[int, np.ndarray], list[np.ndarray]]
"""From a result's number and a factor of its shape, to the gradients of their product's sum."""


def differentiated(
    function: Callable[[list[Tensor]], list[Tensor]], point: list[np.ndarray], inner: bool = False
) -> tuple[list[np.ndarray], Pullback]:
    """The results of `function(point)`, and their gradients to the point.

    With `inner`, the gradients are to the results themselves, which may be tensors from any stage
    of the function. Where none arrives, it is zero.
    """
    run = {"tensorflow": _tensorflow, "jax": _jax, "torch": _torch}[keras.backend.backend()]
    results, sources, pull = run(function, list(map(ops.convert_to_tensor, point)), inner)

    def pullback(number: int, factor: np.ndarray) -> list[np.ndarray]:
        found = pull(number, ops.cast(ops.convert_to_tensor(factor), results[number].dtype))
        return [
            np.zeros(tuple(source.shape), "float32") if x is None else as_floats(x)
            for x, source in zip(found, sources, strict=True)
        ]

    return list(map(as_floats, results)), pullback


def as_floats(x: Tensor) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(x), "float32")


def _tensorflow(function: Callable, point: list[Tensor], inner: bool) -> tuple:
    import tensorflow as tf

    with tf.GradientTape(persistent=inner, watch_accessed_variables=False) as tape:
        tape.watch(point)
        results = function(point)
    sources = results if inner else point
    return results, sources, lambda number, factor: tape.gradient(results[number], sources, factor)


def _torch(function: Callable, point: list[Tensor], inner: bool) -> tuple:
    import torch

    with torch.enable_grad():
        results = function([x.requires_grad_() for x in point])
    sources = results if inner else point

    def pull(number: int, factor: Tensor) -> list[Any]:
        if not results[number].requires_grad:
            return [None] * len(sources)
        live = [x for x in sources if x.requires_grad]
        found = iter(torch.autograd.grad(results[number], live, factor, inner, allow_unused=True))
        return [next(found) if x.requires_grad else None for x in sources]

    return results, sources, pull


def _jax(function: Callable, point: list[Tensor], inner: bool) -> tuple:
    import jax

    if inner:
        function, point = _with_offsets(jax.make_jaxpr(function)(point), point)
        function = jax.jit(function)
    results, vjp = jax.vjp(function, point)

    def pull(number: int, factor: Tensor) -> list[Any]:
        return vjp([factor if n == number else ops.zeros_like(x) for n, x in enumerate(results)])[0]

    return results, point, pull


def _with_offsets(program: Any, point: list[Tensor]) -> tuple[Callable, list[Tensor]]:
    """A traced function that adds an offset to each result where it arises, and zeros for those.

    JAX differentiates only to a function's arguments.
    """
    import jax

    graph = program.jaxpr

    def run(offsets: list[Tensor]) -> list[Tensor]:
        values: dict[int, Tensor] = {}

        def write(names: list[Any], results: list[Tensor]) -> None:
            for name, x in zip(names, results, strict=True):
                own = (y for out, y in zip(graph.outvars, offsets, strict=True) if out is name)
                values[id(name)] = sum(own, x)

        def read(names: list[Any]) -> list[Tensor]:
            return [x.val if hasattr(x, "val") else values[id(x)] for x in names]

        write([*graph.constvars, *graph.invars], [*program.consts, *point])
        for step in graph.eqns:
            given = list({id(x): x for x in step.invars if id(x) in values}.values())
            alone = graph.replace(constvars=[], invars=given, outvars=step.outvars, eqns=[step])
            write(step.outvars, jax.core.eval_jaxpr(alone, [], *read(given)))
        return read(graph.outvars)

    return run, [jax.numpy.zeros(x.shape, x.dtype) for x in program.out_avals]
