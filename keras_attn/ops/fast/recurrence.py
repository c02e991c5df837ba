"""LSTMs and GRUs for TensorFlow on a CPU: over real tokens only, and with a gradient by hand.

Rows are sorted by length and tokens by step, so that each step works on the first few rows. The
inputs' product and the weights' gradients are then single large products, outside the loop. The
loops use TensorFlow's own ops, as every op that `keras.ops` adds would be paid at every step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_attn.ops import loops
from keras_attn.ops.masks import mask_or_ones, real_lengths, real_positions
from keras_attn.ops.sizes import rounded_count
from keras_attn.ops.tensors import Tensor, Tensors, linear

_Slopes = tuple[Tensor, ...]


class Weights(NamedTuple):
    """One direction's, as Keras's cell holds them. A GRU has two rows of biases."""

    kernel: Tensor
    recurrent_kernel: Tensor
    bias: Tensor | None


class _Cell(NamedTuple):
    """A step and its gradient. The state is an LSTM's memory, or a GRU's last output.

    Attributes:
        forward: From the inputs' product, the last output's product and the state; to the
            output, the new state, and what `backward` needs.
        backward: From that and the gradients of the output and the new state; to those of the
            two products, or one for both, and that of the state.
        kept, slopes: How many tensors `forward` keeps, and how many slopes `backward` gives.
    """

    forward: Callable[..., tuple[Tensor, Tensor, tuple[Tensor, ...]]]
    backward: Callable[..., _Slopes]
    kept: int
    slopes: int


def _lstm(given: Tensor, recurrent: Tensor, state: Tensor) -> tuple[Tensor, Tensor, tuple]:
    enter, forget, new, leave = tf.split(given + recurrent, 4, axis=1)
    enter, forget, leave = map(tf.sigmoid, (enter, forget, leave))
    new = tf.tanh(new)
    after = forget * state + enter * new
    shown = tf.tanh(after)
    return leave * shown, after, (enter, forget, new, leave, state, shown)


def _lstm_gradient(kept: list[Tensor], of_output: Tensor, of_state: Tensor) -> _Slopes:
    enter, forget, new, leave, state, shown = kept
    of_state = of_state + _through_tanh(shown, of_output * leave)
    gates = [
        _through_sigmoid(enter, of_state * new),
        _through_sigmoid(forget, of_state * state),
        _through_tanh(new, of_state * enter),
        _through_sigmoid(leave, of_output * shown),
    ]
    return tf.concat(gates, axis=1), of_state * forget


def _gru(given: Tensor, recurrent: Tensor, state: Tensor) -> tuple[Tensor, Tensor, tuple]:
    given, recurrent = (tf.split(x, 3, axis=1) for x in (given, recurrent))
    update, reset = (tf.sigmoid(given[gate] + recurrent[gate]) for gate in (0, 1))
    new = tf.tanh(given[2] + reset * recurrent[2])
    apart = state - new
    output = new + update * apart
    return output, output, (update, reset, new, recurrent[2], apart)


def _gru_gradient(kept: list[Tensor], of_output: Tensor, of_state: Tensor) -> _Slopes:
    update, reset, new, remembered, apart = kept
    above = of_output + of_state
    of_state = above * update
    of_new = _through_tanh(new, above - of_state)
    gates = [_through_sigmoid(update, above * apart), _through_sigmoid(reset, of_new * remembered)]
    return tf.concat([*gates, of_new], 1), tf.concat([*gates, of_new * reset], 1), of_state


def _through_tanh(result: Tensor, above: Tensor) -> Tensor:
    return tf.raw_ops.TanhGrad(y=result, dy=above)


def _through_sigmoid(result: Tensor, above: Tensor) -> Tensor:
    return tf.raw_ops.SigmoidGrad(y=result, dy=above)


_CELLS = {"lstm": _Cell(_lstm, _lstm_gradient, 6, 1), "gru": _Cell(_gru, _gru_gradient, 5, 2)}


def both_ways(
    cell: str, x: Tensor, mask: Tensor | None, forwards: Weights, backwards: Weights
) -> Tensor:
    """`(batch, steps, width)` to `(batch, steps, 2 * units)`, with zeros at the padding."""
    padded, mask = mask is not None, mask_or_ones(mask, x)
    lengths, positions = real_lengths(mask), real_positions(mask)
    ranks = tf.math.invert_permutation(tf.argsort(lengths, direction="DESCENDING"))
    counts = real_lengths(tf.range(tf.maximum(tf.reduce_max(lengths), 1))[:, None] < lengths)
    starts, real = tf.cumsum(counts, exclusive=True), tf.reshape(mask, [-1])
    places = tf.cast(tf.where(real)[:, 0], tf.int32)
    size = rounded_count(tf.size(places), tf.size(real))
    lines, halves, there, back = tf.reshape(x, [-1, x.shape[-1]]), [], [], []

    for way, step in enumerate((positions, lengths[:, None] - 1 - positions)):
        numbers = tf.gather(starts, tf.where(mask, step, 0)) + ranks[:, None]
        numbers = tf.where(real, tf.reshape(numbers, [-1]), size)
        order = tf.gather(places, tf.math.invert_permutation(tf.gather(numbers, places)))
        order = tf.concat([order, tf.fill([size - tf.size(order)], tf.size(real))], 0)
        tokens = loops.move(lines, order, numbers, zeros=padded)
        halves.append(_one_way(_CELLS[cell], tokens, counts, (forwards, backwards)[way]))
        there.append(tf.where(real, numbers + way * size, 2 * size))
        back.append(tf.minimum(2 * order + way, 2 * tf.size(real)))

    there, back = tf.reshape(tf.stack(there, axis=1), [-1]), tf.concat(back, 0)
    joined = loops.move(tf.concat(halves, 0), there, back, zeros=padded)
    return tf.reshape(joined, [tf.shape(x)[0], tf.shape(x)[1], 2 * joined.shape[1]])


def _one_way(cell: _Cell, tokens: Tensor, counts: Tensor, weights: Weights) -> Tensor:
    """An output for each of `tokens`. Those past the sum of `counts` are filling, and get zeros."""
    kernel, recurrent, bias = (None if x is None else tf.cast(x, tokens.dtype) for x in weights)
    tensors = {"kernel": recurrent, "counts": counts}
    if bias is not None and len(bias.shape) == 2:
        bias, tensors["bias"] = tf.unstack(bias)
    tensors["given"] = linear(tokens, kernel, bias)
    history: list[Any] = []

    def keeping(tensors: Tensors) -> Tensors:
        history[:] = _forward(cell, tensors)
        return {"outputs": history[0]}

    def quickly(both: Tensors) -> Tensors:
        return _backward(cell, both, *history)

    def plainly(tensors: Tensors) -> Tensors:
        return {"outputs": _forward(cell, tensors)[0]}

    gradient = functools.partial(loops.quick_gradient, quickly, plainly)
    return loops.with_gradient(keeping, gradient, tensors)["outputs"]


def _forward(cell: _Cell, tensors: Tensors) -> tuple[Tensor, Any]:
    """All outputs, and for each step what the cell kept."""
    kernel, counts = tensors["kernel"], tensors["counts"]
    units, steps = kernel.shape[0], tf.size(counts)
    given, shapes = _by_step(tensors["given"], counts), _shapes(counts, units)
    corner = tf.constant([0, 0])

    def body(step: Tensor, output: Tensor, state: Tensor, outputs: Any, history: Any) -> tuple:
        shape = shapes.read(step)
        before, state = (_first(x, corner, shape) for x in (output, state))
        recurrent = tf.matmul(before, kernel)
        if "bias" in tensors:
            recurrent = tf.nn.bias_add(recurrent, tensors["bias"])
        output, state, kept = cell.forward(given.read(step), recurrent, state)
        written = outputs.write(step, output), history.write(step, tf.stack(kept))
        return step + 1, output, state, *written

    zeros = tf.zeros([counts[0], units], kernel.dtype)
    lists = _list(kernel, steps + 1, [None, units]), _list(kernel, steps, [cell.kept, None, units])
    *_, outputs, history = _loop(lambda step: step < steps, body, 0, zeros, lists)
    return _joined(outputs, counts, tensors["given"]), history


def _backward(cell: _Cell, both: Tensors, outputs: Tensor, history: Any) -> Tensors:
    counts, turned = both["counts"], tf.transpose(both["kernel"])
    (gates, units), steps = turned.shape, tf.size(counts)
    above = _by_step(both["outputs"], counts)
    ending = _shapes(counts - tf.concat([counts[1:], [0]], 0), units)

    def body(step: Tensor, of_output: Tensor, of_state: Tensor, *lists: Any) -> tuple:
        zeros = tf.zeros(ending.read(step), turned.dtype)
        of_output, of_state = (tf.concat([x, zeros], 0) for x in (of_output, of_state))
        kept = tf.unstack(history.read(step), cell.kept)
        *slopes, of_state = cell.backward(kept, of_output + above.read(step), of_state)
        written = (steps.write(step, x) for steps, x in zip(lists, slopes, strict=True))
        return step - 1, tf.matmul(slopes[-1], turned), of_state, *written

    lists = [_list(turned, steps + 1, [None, gates]) for _ in range(cell.slopes)]
    nothing = tf.zeros([0, units], turned.dtype)
    lists = _loop(lambda step: step >= 0, body, steps - 1, nothing, lists)[3:]
    slopes = [_joined(x, counts, outputs) for x in lists]

    # A token read the output of its row's step before, which lies that step's count earlier.
    size = tf.shape(outputs)[0]
    apart = tf.repeat(tf.concat([[size], counts], 0), _with_filling(counts, outputs))
    earlier = tf.range(size) - apart
    read = tf.gather(outputs, tf.maximum(earlier, 0)) * tf.cast(earlier >= 0, turned.dtype)[:, None]
    found = {"given": slopes[0], "kernel": tf.matmul(read, slopes[-1], transpose_a=True)}
    return found | (
        {"bias": tf.raw_ops.BiasAddGrad(out_backprop=slopes[-1])} if "bias" in both else {}
    )


def _loop(goes_on: Callable, body: Callable, step: Any, first: Tensor, lists: Any) -> Any:
    """Carry a step, two matrices whose number of rows changes, and lists."""
    rows = tf.TensorShape([None, first.shape[1]])
    shapes = (tf.TensorShape([]), rows, rows, *[tf.TensorShape(None)] * len(lists))
    start = (tf.convert_to_tensor(step), first, first, *lists)
    return tf.while_loop(lambda step, *_: goes_on(step), body, start, shapes)


def _list(like: Tensor, size: Tensor, shape: list[int | None]) -> Any:
    options = {"clear_after_read": False, "infer_shape": False}
    return tf.TensorArray(like.dtype, size, element_shape=tf.TensorShape(shape), **options)


def _shapes(counts: Tensor, width: int) -> Any:
    pairs = tf.stack([counts, tf.fill(tf.shape(counts), width)], axis=1)
    return _list(pairs, tf.size(counts), [2]).unstack(pairs)


def _with_filling(counts: Tensor, tokens: Tensor) -> Tensor:
    return tf.concat([counts, [tf.shape(tokens)[0] - tf.reduce_sum(counts)]], 0)


def _by_step(x: Tensor, counts: Tensor) -> Any:
    return _list(x, tf.size(counts) + 1, [None, x.shape[1]]).split(x, _with_filling(counts, x))


def _joined(steps: Any, counts: Tensor, tokens: Tensor) -> Tensor:
    width = steps.element_shape[1]
    zeros = tf.zeros([_with_filling(counts, tokens)[-1], width], steps.dtype)
    return tf.ensure_shape(steps.write(tf.size(counts), zeros).concat(), [None, width])


def _first(x: Tensor, corner: Tensor, shape: Tensor) -> Tensor:
    part = tf.slice(x, corner, shape)
    part.set_shape([None, x.shape[1]])
    return part
