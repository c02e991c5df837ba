"""A compiled loop that may end early, for JAX and TensorFlow.

Room for all that the gradient needs would be filled with zeros also for the turns that never run,
which takes as long as running them. So it keeps only the matrix products, and does the rest again.
"""

import functools
from collections.abc import Callable
from typing import Any

from keras import ops

from keras_attn.ops import loops
from keras_attn.ops.backend import on, shape_of
from keras_attn.ops.kept import kept_by
from keras_attn.ops.tensors import Tensor, Tensors


def map_first(needed: Tensor, work: Callable, tensors: Tensors, width: int) -> Tensor:
    """`work(number, tensors)` with each of so many first parts of "x" in its place, then zeros.

    A result has the shape of its part, but is `width` wide. The results are stacked.
    """
    if not on("jax"):
        return _on_tensorflow(needed, work, tensors)
    import jax

    x, policy = tensors["x"], jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    blank = ops.zeros((*x.shape[1:-1], width), x.dtype)

    def turn(given: tuple[Tensor, Tensor]) -> Tensor:
        number, part = given
        return jax.lax.cond(number < needed, work, lambda *_: blank, number, tensors | {"x": part})

    work, turn = (jax.checkpoint(f, policy=policy, prevent_cse=False) for f in (work, turn))
    return jax.lax.map(turn, (ops.arange(len(x), dtype="int32"), x))


def _on_tensorflow(needed: Tensor, work: Callable, tensors: Tensors) -> Tensor:
    """XLA cannot differentiate such a loop, so each derivative is a loop of its own."""
    import tensorflow as tf

    count, stacks = shape_of(tensors["x"])[0], list[Tensor]()

    def repeat(step: Callable, state: Any) -> Any:
        def body(number: Tensor, state: Any) -> tuple:
            return number + 1, step(number, state)

        return tf.while_loop(lambda n, _: n < needed, body, (0, state), maximum_iterations=count)[1]

    def at(number: Tensor, whole: Tensors) -> Tensors:
        return whole | {"x": tf.gather(whole["x"], number)}

    def forward(whole: Tensors) -> Tensors:
        @tf.function(input_signature=[tf.TensorSpec((), "int32")], autograph=False)
        def turn(number: Tensor) -> list[Tensor]:
            kept = []

            def note(x: Tensor) -> Tensor:
                kept.append(x)
                return x

            with kept_by(note):
                return [work(number, at(number, whole)), *kept]

        # XLA drops this first call, which gives only shapes.
        empty = [ops.zeros((count, *shape_of(x)), x.dtype) for x in turn(0)]
        found = repeat(lambda n, filled: [*map(functools.partial(_put, n), filled, turn(n))], empty)
        stacks[:] = map(tf.stop_gradient, found)
        return {"y": stacks[0]}

    def slopes(number: Tensor, both: Tensors, own: Tensors) -> Tensors:
        above = {"y": tf.gather(both["y"], number)}
        return loops.taped(lambda x: {"y": work(number, x)}, own, above)

    def first(both: Tensors) -> Tensors:
        whole = {name: both[name] for name in tensors}

        def add(number: Tensor, totals: Tensors) -> Tensors:
            kept = iter(stacks[1:])
            # Nothing reads what is computed anew in their place, so XLA drops that too.
            with kept_by(tf.grad_pass_through(lambda _: tf.gather(next(kept), number))):
                found = slopes(number, both, at(number, whole))
            of_x = _put(number, totals["x"], found.pop("x"))
            return {name: totals[name] + x for name, x in found.items()} | {"x": of_x}

        return repeat(add, tf.nest.map_structure(tf.zeros_like, loops.floats(whole)))

    def second(both: Tensors, above: Tensors) -> Tensors:
        def add(number: Tensor, totals: Tensors) -> Tensors:
            def of_turn(both: Tensors) -> Tensors:
                return slopes(number, both, at(number, {name: both[name] for name in tensors}))

            found = loops.taped(of_turn, both, at(number, above))
            return {name: totals[name] + x for name, x in found.items()}

        return repeat(add, tf.nest.map_structure(tf.zeros_like, loops.floats(both)))

    def gradient(whole: Tensors, above: Tensors) -> Tensors:
        return loops.with_gradient(first, second, whole | above)

    return loops.with_gradient(forward, gradient, tensors)["y"]


def _put(number: Tensor, stack: Tensor, x: Tensor) -> Tensor:
    changed = ops.slice_update(stack, [number] + [0] * len(x.shape), x[None])
    changed.set_shape(stack.shape)
    return changed
