"""Loops, branches and gradients written by hand, in each backend's own terms."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.ops import target
from keras_attn.ops.backend import is_shape_only, on, shape_of
from keras_attn.ops.tensors import Tensor, Tensors, dtype_of


def scan(step: Callable, carry: Any, inputs: Any, *, turns_at_once: int = 10) -> tuple[Any, Any]:
    """Run `carry, outputs = step(carry, inputs[t])` along the first axis; stack the outputs.

    `keras.ops.scan` on TensorFlow cannot return outputs that differ from the carry.
    """
    if is_shape_only(first := keras.tree.flatten(inputs)[0]):
        carry, outputs = step(carry, keras.tree.map_structure(lambda x: x[0], inputs))
        return carry, keras.tree.map_structure(lambda x: x.expand(len(first), *x.shape), outputs)
    if not on("tensorflow"):
        return ops.scan(step, carry, inputs)
    import tensorflow as tf

    nest = tf.nest
    length = shape_of(first)[0]
    rows = nest.map_structure(lambda x: tf.TensorArray(x.dtype, length).unstack(x), inputs)
    # Only the structure and the shapes are used, so a graph prunes this call.
    _, sample = step(carry, nest.map_structure(lambda x: x[0], inputs))
    stacks = nest.map_structure(
        lambda x: tf.TensorArray(x.dtype, length, element_shape=x.shape), sample
    )

    def body(t: Tensor, before: Any, stacks: Any) -> tuple[Tensor, Any, Any]:
        after, outputs = step(before, nest.map_structure(lambda array: array.read(t), rows))
        after = nest.map_structure(lambda new, old: tf.ensure_shape(new, old.shape), after, before)
        return t + 1, after, nest.map_structure(lambda a, x: a.write(t, x), stacks, outputs)

    _, carry, stacks = tf.while_loop(
        lambda t, *_: t < length,
        body,
        (0, carry, stacks),
        parallel_iterations=turns_at_once,
        maximum_iterations=length,
    )
    return carry, nest.map_structure(
        lambda array, x: tf.ensure_shape(array.stack(), (first.shape[0], *x.shape)), stacks, sample
    )


def append(filled: Tensor, new: Tensor, index: Tensor, axis: int) -> Tensor:
    """Put `new` after the first `index` entries: in place with fixed shapes, else at the end."""
    if not target.current().compiled:  # `slice_update` needs XLA, which TF Serving lacks.
        return ops.concatenate([filled, new], axis=axis)
    return ops.slice_update(filled, [index if i == axis else 0 for i in range(len(new.shape))], new)


def branch(condition: Tensor, yes: Callable, no: Callable) -> Any:
    """`ops.cond` in a TensorFlow graph, for results that may hold None."""
    import tensorflow as tf

    return tf.cond(condition, yes, no)


def switch(index: Tensor, ways: list[Callable]) -> Any:
    """`ways[index]()`, on TensorFlow or JAX. `ops.switch` does not take dicts on both."""
    if on("jax"):
        import jax

        return jax.lax.switch(index, ways)
    # Not `tf.switch_case`: XLA tries to work out each of its inputs as a constant, for minutes.
    if len(ways) == 1:
        return ways[0]()
    return branch(index < 1, ways[0], lambda: switch(index - 1, ways[1:]))


def gather(x: Tensor, places: Tensor) -> Tensor:
    """`x[places]`, without the passes that `ops.take` spends on negative indices."""
    if not on("tensorflow"):
        return x[places.long() if on("torch") else places]
    import tensorflow as tf

    return tf.gather(x, places)


def move(x: Tensor, there: Tensor, back: Tensor, *, zeros: bool = True) -> Tensor:
    """`x[there]`, where no entry is taken twice. With `zeros`, an index past the end gives those.

    The gradient is the same move by the inverse indices `back`, far quicker than a scatter.
    """

    def take(x: Tensor, indices: Tensor) -> Tensor:
        if zeros:
            x = ops.concatenate([x, ops.zeros((1, *x.shape[1:]), dtype_of(x))])
        return x.index_select(0, indices) if on("torch") else tf.gather(x, indices)

    if on("torch"):
        return take(x, there)
    import tensorflow as tf

    def gradient(above: Tensor) -> Tensor:
        above = tf.ensure_shape(tf.convert_to_tensor(above), (None, *x.shape[1:]))
        # Copies, as a second derivative cannot reach into the graph of the forward pass.
        return move(above, *tf.identity_n([back, there]), zeros=zeros)

    return tf.custom_gradient(lambda x: (take(x, there), gradient))(x)


def add_at(total: Tensor, places: Tensor, parts: Tensor) -> Tensor:
    """`total`, with `parts` added at these places of its first axis, which may repeat."""
    import tensorflow as tf

    return tf.tensor_scatter_nd_add(total, places[..., None], parts)


def with_gradient(function: Callable, gradient: Callable, tensors: Tensors) -> Tensors:
    """`function(tensors)`, into which TensorFlow does not look for a derivative.

    `gradient(tensors, above)` gives those of the floating-point tensors, from those of the results.
    """
    import tensorflow as tf

    results, inputs = function(tf.nest.map_structure(tf.stop_gradient, tensors)), floats(tensors)

    def backward(*given: Tensor | None) -> list[Tensor]:
        above = {
            name: tf.zeros_like(x) if slope is None else tf.convert_to_tensor(slope)
            for (name, x), slope in zip(results.items(), given, strict=True)
        }
        found = gradient(tensors, above)
        return [found[name] for name in inputs]

    attach = tf.custom_gradient(lambda *_: (tf.identity_n([*results.values()]), backward))
    return dict(zip(results, attach(*inputs.values()), strict=True))


def quick_gradient(quick: Callable, plain: Callable, tensors: Tensors, above: Tensors) -> Tensors:
    """The gradients of `plain(tensors)`, as `quick({**tensors, **above})` computes them.

    TensorFlow cannot differentiate a compiled loop, so second derivatives are those of `plain`.
    """
    import tensorflow as tf

    # Copies, as a second derivative cannot reach into the graph of the forward pass.
    tensors = tf.nest.map_structure(tf.identity, tensors)

    def slowly(both: Tensors) -> Tensors:
        return taped(plain, *({name: both[name] for name in part} for part in (tensors, above)))

    return with_gradient(quick, functools.partial(taped, slowly), {**tensors, **above})


def taped(function: Callable, tensors: Tensors, above: Tensors) -> Tensors:
    """TensorFlow's own gradients of `function(tensors)`, from those of its results."""
    import tensorflow as tf

    tensors = tf.nest.map_structure(tf.identity, tensors)  # They may be of an enclosing graph.
    with tf.GradientTape() as tape:
        tape.watch(floats(tensors))
        results = function(tensors)
    results = {name: results[name] for name in above}
    found = tape.gradient(results, floats(tensors), above, unconnected_gradients="zero")
    return tf.nest.map_structure(tf.convert_to_tensor, found)  # A gather's gradient is sparse.


def floats(tensors: Tensors) -> Tensors:
    """Those of TensorFlow's tensors that have gradients."""
    return {name: x for name, x in tensors.items() if x.dtype.is_floating}
