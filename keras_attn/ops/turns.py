"""A loop over parts of some tensors that keeps nothing: its gradient does each turn again."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_attn.ops import loops
from keras_attn.ops.backend import on, shape_of
from keras_attn.ops.tensors import Tensor, Tensors

_AT_ONCE = 2  # One turn's single-threaded steps overlap the next; more only cost memory.


class Turns(NamedTuple):
    """The work of such a loop.

    Attributes:
        places: From a turn's number and its way; to the indices that it reads along the first
            axis of each tensor. A tensor that is not named is read whole.
        function: From the number and those parts; to the results, of one shape in every turn.
        gradient: A quicker way for TensorFlow. From the same, the results and their gradients; to
            the gradients of the parts.
        ways, chosen: Where shapes must be fixed, a turn takes one of so many ways, each with its
            own shapes of parts. `chosen` is `(count,)`, and says which.
    """

    count: Any
    places: Callable[[Any, int], Tensors]
    function: Callable[[Any, Tensors], Tensors]
    gradient: Callable[[Any, Tensors, Tensors, Tensors], Tensors] | None = None
    ways: int = 1
    chosen: Tensor | None = None

    def by_its_way(self, work: Callable[[Any, int], Any], number: Any) -> Any:
        if self.ways == 1:
            return work(number, 0)
        ways: list[Callable] = [functools.partial(work, number, way) for way in range(self.ways)]
        return loops.switch(ops.take(self.chosen, number), ways)


def map_recomputing(turns: Turns, tensors: Tensors) -> Tensors:
    """The results of all turns, stacked."""
    if on("tensorflow"):
        return _on_tensorflow(turns, tensors)

    def run(number: Any, way: int = 0) -> Tensors:
        return turns.function(number, take(tensors, turns.places(number, way)))

    if on("jax"):
        import jax

        # Inside each way too, or the gradient of one would make room for the tensors of all.
        work = jax.checkpoint(run, static_argnums=1) if turns.ways > 1 else run
        turn = jax.checkpoint(functools.partial(turns.by_its_way, work))
        return jax.lax.map(turn, ops.arange(turns.count, dtype="int32"))
    from torch.utils.checkpoint import checkpoint

    results = [checkpoint(run, number, use_reentrant=False) for number in range(turns.count)]
    return {name: ops.stack([result[name] for result in results]) for name in results[0]}


def take(tensors: Tensors, places: Tensors) -> Tensors:
    """Each tensor at its places, if it has any."""
    return {
        name: loops.gather(x, places[name]) if name in places else x for name, x in tensors.items()
    }


def _on_tensorflow(turns: Turns, tensors: Tensors) -> Tensors:
    """TensorFlow's own gradient of a loop keeps every turn's tensors, and fails under XLA."""
    import tensorflow as tf

    constants, inputs = tf.nest.map_structure(tf.stop_gradient, tensors), loops.floats(tensors)

    def forward(number: Tensor, way: int) -> Tensors:
        return turns.function(number, take(constants, turns.places(number, way)))

    _, results = loops.scan(
        lambda _, number: ((), turns.by_its_way(forward, number)),
        (),
        tf.range(turns.count),
        turns_at_once=_AT_ONCE,
    )

    def add_gradients(totals: Tensors, upstream: Tensors, number: Tensor, way: int) -> Tensors:
        places = turns.places(number, way)
        # Not the constants, so that this can be differentiated in turn.
        parts, totals = take(tensors, places), dict(totals)
        result, above = ({name: x[number] for name, x in xs.items()} for xs in (results, upstream))
        if turns.gradient:
            found = turns.gradient(number, parts, result, above)
        else:
            found = loops.taped(functools.partial(turns.function, number), parts, above)
        for name, x in found.items():
            x, total = tf.reshape(x, shape_of(parts[name])), totals[name]
            x = loops.add_at(total, places[name], x) if name in places else total + x
            totals[name] = tf.ensure_shape(x, total.shape)
        return totals

    def backward(*given: Tensor | None) -> list[Tensor]:
        pairs = zip(loops.floats(results), given, strict=True)
        upstream = {name: tf.convert_to_tensor(x) for name, x in pairs if x is not None}

        def turn(number: Tensor, totals: Tensors) -> tuple[Tensor, Tensors]:
            work = functools.partial(add_gradients, totals, upstream)
            return number + 1, turns.by_its_way(work, number)

        _, totals = tf.while_loop(
            lambda number, _: number < turns.count,
            turn,
            (0, {name: tf.zeros_like(constants[name]) for name in inputs}),
            parallel_iterations=_AT_ONCE,
            maximum_iterations=turns.count,
        )
        return [totals[name] for name in inputs]

    outputs = loops.floats(results)
    attach = tf.custom_gradient(lambda *_: (tf.identity_n([*outputs.values()]), backward))
    results.update(zip(outputs, attach(*inputs.values()), strict=True))
    return dict(results)
