"""A compiled loop that may end early, for JAX and TensorFlow.

Room for all that the gradient needs would be filled with zeros also for the turns that never run,
which takes as long as running them. So it keeps only the matrix products, and does the rest again.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from keras import ops

from keras_attn.ops.backend import Tensor, current_graph, on, shape_of

Work = Callable[[Tensor, Tensor, dict[str, Tensor]], Tensor]

_keeper: contextvars.ContextVar[Callable | None] = contextvars.ContextVar("keeper", default=None)


def keep(product: Tensor) -> Tensor:
    """Mark a tensor that costs more to compute again than to hold. JAX finds them itself."""
    keeper = _keeper.get()
    return product if keeper is None else keeper(product)


def is_keeping() -> bool:
    """Whether this is a turn of TensorFlow's loop."""
    return _keeper.get() is not None


def map_first(needed: Tensor, work: Work, parts: Tensor, shared: Any, width: int) -> Tensor:
    """`work(number, parts[number], shared)` for so many first parts, stacked, and then zeros.

    A result has the shape of its part, but is `width` wide.
    """
    if not on("jax"):
        return _on_tensorflow(needed, work, parts, shared)
    import jax

    blank = ops.zeros((*parts.shape[1:-1], width), parts.dtype)
    policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable

    def turn(given: tuple[Tensor, Tensor]) -> Tensor:
        return jax.lax.cond(given[0] < needed, work, lambda *_: blank, *given, shared)

    work, turn = (jax.checkpoint(x, policy=policy, prevent_cse=False) for x in (work, turn))
    return jax.lax.map(turn, (ops.arange(len(parts), dtype="int32"), parts))


@contextlib.contextmanager
def _kept_by(keeper: Callable) -> Iterator[None]:
    graph = current_graph()  # What an inner loop computes cannot leave it.
    token = _keeper.set(lambda x: keeper(x) if current_graph() is graph else x)
    try:
        yield
    finally:
        _keeper.reset(token)


def _on_tensorflow(needed: Tensor, work: Work, parts: Tensor, shared: Any) -> Tensor:
    import tensorflow as tf

    count, floats = shape_of(parts)[0], [name for name, x in shared.items() if x.dtype.is_floating]
    fixed_parts, fixed = tf.nest.map_structure(tf.stop_gradient, (parts, shared))

    def repeat(step: Callable, state: list[Tensor]) -> list[Tensor]:
        def body(number: Tensor, state: list[Tensor]) -> tuple:
            return number + 1, step(number, state)

        return tf.while_loop(lambda n, _: n < needed, body, (0, state), maximum_iterations=count)[1]

    @tf.function(input_signature=[tf.TensorSpec((), "int32")], autograph=False)
    def forward(number: Tensor) -> list[Tensor]:
        products: list[Tensor] = []

        def note(product: Tensor) -> Tensor:
            products.append(product)
            return product

        with _kept_by(note):
            return [work(number, tf.gather(fixed_parts, number), fixed), *products]

    def run(number: Tensor, stacks: list[Tensor]) -> list[Tensor]:
        return [_put(stack, number, x) for stack, x in zip(stacks, forward(number), strict=True)]

    # XLA drops this first call, which gives only shapes.
    empty = [ops.zeros((count, *shape_of(x)), x.dtype) for x in forward(0)]
    results, *kept = map(tf.stop_gradient, repeat(run, empty))

    def backward(above: Tensor) -> list[Tensor]:
        above = tf.convert_to_tensor(above)

        def add(number: Tensor, totals: list[Tensor]) -> list[Tensor]:
            stacks, own = iter(kept), tf.nest.map_structure(tf.identity, shared)
            sources = [tf.gather(parts, number), *(own[name] for name in floats)]

            def recall(product: Tensor) -> Tensor:
                """Nothing then reads the new product, so XLA drops it too."""
                return tf.grad_pass_through(lambda _: tf.gather(next(stacks), number))(product)

            with tf.GradientTape() as tape, _kept_by(recall):
                tape.watch(sources)
                result = work(number, sources[0], own)
            found = tape.gradient(result, sources, tf.gather(above, number), "zero")
            of_part, *others = map(tf.convert_to_tensor, found)
            # Unlike `_put`, this has a gradient, for second derivatives.
            of_parts = tf.tensor_scatter_nd_update(totals[0], [[number]], of_part[None])
            return [of_parts, *map(tf.add, totals[1:], others)]

        return repeat(add, [tf.zeros_like(x) for x in inputs])

    inputs = [parts, *(shared[name] for name in floats)]
    return tf.custom_gradient(lambda *_: (tf.identity(results), backward))(*inputs)


def _put(stack: Tensor, number: Tensor, x: Tensor) -> Tensor:
    changed = ops.slice_update(stack, [number] + [0] * len(x.shape), x[None])
    changed.set_shape(stack.shape)
    return changed
