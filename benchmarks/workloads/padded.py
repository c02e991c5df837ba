"""Layers on padded batches, beside Keras's and PyTorch's with the same weights."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from workloads import layers, peers
from workloads.layers import Way
from workloads.peers import HEADS
from workloads.timing import Timing, all_close, race

Lengths = Callable[[np.random.Generator, int], np.ndarray]


class Work(NamedTuple):
    """Each way is a function of the inputs and then of one mask, which all inputs share."""

    shapes: list[tuple[int, ...]]
    ours: Way
    keras: Way
    torch: Callable[[], Way] | None = None


def log_normal(mean: float, deviation: float) -> Lengths:
    return lambda rng, count: rng.lognormal(mean, deviation, count).round()


def uniform(longest: int, shortest: int = 1) -> Lengths:
    return lambda rng, count: rng.integers(shortest, longest + 1, count)


def block(batch: int, length: int, width: int, ff_dim: int) -> Work:
    shape = (batch, length, width)
    ours, peer = peers.block(width, ff_dim)

    def with_torch() -> Way:
        import torch

        layer = torch.nn.TransformerEncoderLayer(width, HEADS, ff_dim, 0.0, batch_first=True)
        values = ours.get_weights()
        in_its_order = [*values[:4], *values[6:10], *values[4:6], *values[10:]]
        for weight, value in zip(layer.parameters(), in_its_order, strict=True):
            weight.data = torch.tensor(value.T.copy())
        return Way(
            lambda x, mask: layer(x, src_key_padding_mask=None if mask is None else ~mask),
            list(layer.parameters()),
        )

    return Work([shape], _training(ours), _training(peer), with_torch)


def encoder(cell: str, batch: int, length: int, width: int, units: int) -> Work:
    shape = (batch, length, width)
    ours, peer = peers.encoder(cell, width, units)

    def with_torch() -> Way:
        import torch
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

        layer = getattr(torch.nn, cell.upper())(width, units, batch_first=True, bidirectional=True)
        values, gates = ours.get_weights(), [1, 0, 2] if cell == "gru" else [0, 1, 2, 3]
        for way in (0, 1):
            kernel, recurrent, bias = values[3 * way : 3 * way + 3]
            biases = bias if cell == "gru" else (bias, 0 * bias)
            for weight, x in zip(layer.all_weights[way], (kernel, recurrent, *biases), strict=True):
                by_gate = np.split(x.T, len(gates))
                weight.data = torch.tensor(np.concatenate([by_gate[gate] for gate in gates]))

        def call(x: Any, mask: Any) -> Any:
            if mask is None:
                return layer(x)[0]
            packed = pack_padded_sequence(x, mask.sum(1), True, enforce_sorted=False)
            return pad_packed_sequence(layer(packed)[0], True, total_length=length)[0]

        return Way(call, list(layer.parameters()))

    return Work([shape], _training(ours), _training(peer), with_torch)


def bahdanau(batch: int, length: int, units: int) -> Work:
    work = layers.bahdanau(batch, length, units)
    ours, peer = work.ours, work.keras()
    return Work(
        work.shapes,
        Way(lambda q, v, mask: ours.call(q, v, query_mask=mask, value_mask=mask), ours.weights),
        peer,
    )


def _training(layer: keras.Layer) -> Way:
    return Way(lambda x, mask: layer(x, mask=mask, training=True), layer.trainable_weights)


def _masks(work: Work, lengths: Lengths | None) -> list[Any]:
    """More batches than a race takes, so that no way gains from having seen their lengths."""
    if lengths is None:
        return [None]
    (batch, longest, _), rng = work.shapes[0], np.random.default_rng(0)
    return [np.arange(longest) < np.maximum(lengths(rng, batch), 1)[:, None] for _ in range(500)]


def _tensorflow_step(way: Way, inputs: list, masks: list, xla: bool, any_length: bool) -> Callable:
    """Returns the output and the inputs' gradients. `inputs` ends with the gradient from above."""
    tensors = [tf.constant(x) for x in inputs]
    leading = (None, None) if any_length else inputs[0].shape[:2]
    specs = [[tf.TensorSpec((*leading, x.shape[2])) for x in inputs]]
    specs += [] if masks[0] is None else [tf.TensorSpec(leading, tf.bool)]

    @tf.function(input_signature=specs, jit_compile=xla, autograph=False)
    def step(tensors: list[tf.Tensor], *mask: tf.Tensor) -> list[tf.Tensor]:
        *sources, above = tensors
        with tf.GradientTape() as tape:
            tape.watch(sources)
            output = way.call(*sources, *(mask or [None]))
        return [output, *tape.gradient(output, [*sources, *way.weights], above)]

    turns = itertools.cycle([[] if mask is None else [tf.constant(mask)] for mask in masks])
    return lambda: step(tensors, *next(turns))[: len(inputs)]


def _torch_step(way: Way, inputs: list, masks: list) -> Callable:
    import torch

    *sources, above = (torch.tensor(x, requires_grad=True) for x in inputs)
    turns = itertools.cycle([None if mask is None else torch.tensor(mask) for mask in masks])

    def step() -> list[np.ndarray]:
        output = way.call(*sources, next(turns))
        gradients = torch.autograd.grad(output, [*sources, *way.weights], above.detach())
        return [x.detach().numpy() for x in (output, *gradients[: len(sources)])]

    return step


def compare(work: Work, lengths: Lengths | None) -> tuple[float, dict[str, Timing]]:
    """The share of real tokens, and each way's times."""
    rng, masks = np.random.default_rng(0), _masks(work, lengths)
    real = np.float32(1) if lengths is None else masks[0][..., None]
    inputs = [rng.standard_normal(shape, "float32") for shape in work.shapes]
    width = work.ours.call(*(x[:1, :2] for x in inputs), None).shape[-1]
    # The results are checked on the first batch, where the peers' padding must have no gradient.
    inputs.append(rng.standard_normal((*inputs[0].shape[:2], width), "float32") * real)
    # oneDNN keeps a kernel for each shape, which our second way must not find made by the first.
    backwards = [masks[0], *masks[:0:-1]]
    ways = {
        "Keras graph": _tensorflow_step(work.keras, inputs, masks, False, False),
        "Keras XLA": _tensorflow_step(work.keras, inputs, masks, True, False),
        "ours": _tensorflow_step(work.ours, inputs, masks, False, False),
        "ours, any length": _tensorflow_step(work.ours, inputs, backwards, False, True),
    }
    if work.torch:
        ways["PyTorch"] = _torch_step(work.torch(), inputs, masks)

    def check(results: dict[str, Any]) -> None:
        all_close({way: [np.asarray(x) * real for x in found] for way, found in results.items()})

    return 1.0 if lengths is None else float(np.mean(masks)), race(ways, check)
