"""Our layers and Keras's with the same weights, forward and backward."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_attn import LocalAttention, MultiHeadSelfAttention, RelativePositionBias
from workloads import peers
from workloads.timing import Timing, all_close, race

WINDOW = 64


class Way(NamedTuple):
    """A function of the inputs, and the weights whose gradients training would need."""

    call: Callable
    weights: list


class Work(NamedTuple):
    """The shapes of the inputs, and the ways. Peers are made on demand: their masks are large."""

    shapes: list[tuple[int, ...]]
    ours: Way
    keras: Callable[[], Way]
    torch: Callable[[list[np.ndarray]], Callable] | None = None


def band(length: int) -> tf.Tensor:
    steps = np.arange(length)
    return tf.constant(np.abs(steps[:, None] - steps) <= WINDOW)[None]


def multi_head(
    batch: int, length: int, width: int, heads: int, causal: bool = False, window: int | None = None
) -> Work:
    shape = (batch, length, width)
    peer = keras.layers.MultiHeadAttention(heads, width // heads)
    peer.build(shape, shape)
    ours: keras.Layer = MultiHeadSelfAttention(heads, window=window)
    ours.build(shape)
    *inward, output_kernel, output_bias = peer.get_weights()
    kernel = np.concatenate([x.reshape(width, -1) for x in inward[::2]], axis=1)
    bias = np.concatenate([x.ravel() for x in inward[1::2]])
    ours.set_weights([kernel, bias, output_kernel.reshape(width, width), output_bias])

    def with_keras() -> Way:
        mask = band(length) if window else None
        return Way(lambda x: peer(x, x, attention_mask=mask, use_causal_mask=causal), peer.weights)

    def with_torch(inputs: list[np.ndarray]) -> Callable:
        import torch
        from torch.nn.functional import scaled_dot_product_attention as attention

        x, *weights = (torch.tensor(a, requires_grad=True) for a in (*inputs, *ours.get_weights()))
        mask = torch.tensor(band(length).numpy()[0]) if window else None

        def step() -> list[np.ndarray]:
            fused = torch.addmm(weights[1], x.view(-1, width), weights[0])
            q, k, v = fused.view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
            context = attention(q, k, v, mask, is_causal=causal).transpose(1, 2)
            y = torch.addmm(weights[3], context.reshape(-1, width), weights[2]).view(shape)
            gradient, *_ = torch.autograd.grad(y, [x, *weights], x.detach())
            return [y.detach().numpy(), gradient.numpy()]

        return step

    return Work(
        [shape], Way(partial(ours, use_causal_mask=causal), ours.weights), with_keras, with_torch
    )


def causal_with(option: str, length: int, width: int, heads: int) -> Work:
    """One causal row, with one of the options that act on every pair. Keras has no peer."""
    biases: dict[str, Any] = {"ALiBi": "alibi", "a learnt table": RelativePositionBias(buckets=32)}
    ours = MultiHeadSelfAttention(heads, position_bias=biases.get(option))
    ours.build(shape := (1, length, width))
    segments = np.arange(length)[None] // 1000 if option == "segments" else None
    call = partial(ours, use_causal_mask=True, segment_ids=segments)
    return Work([shape], Way(call, ours.weights), lambda: Way(call, ours.weights))


def local(batch: int, length: int, width: int) -> Work:
    shape = (batch, length, width)
    ours = LocalAttention(WINDOW)
    ours.build(shape, shape)

    def with_keras() -> Way:
        project, mask = keras.layers.Dense(width, use_bias=False), band(length)
        project.build(shape)
        project.set_weights([ours.get_weights()[0][0]])

        class BandedAttention(keras.layers.Attention):
            """`Attention` takes no mask over pairs, but its scoring step does."""

            def _calculate_score_mask(self, *_: Any) -> tf.Tensor:
                return mask

        attention = BandedAttention()
        return Way(lambda query, value: attention([project(query), value]), project.weights)

    return Work([shape, shape], Way(ours, ours.weights), with_keras)


def bahdanau(batch: int, length: int, units: int) -> Work:
    shape = (batch, length, units)
    ours, peer = peers.bahdanau(units)
    return Work([shape, shape], Way(ours, ours.weights), lambda: Way(peer.call, peer.weights))


def random_inputs(work: Work) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "float32") for shape in work.shapes]


def training_step(way: Way, inputs: list[np.ndarray], *, xla: bool, any_length: bool) -> Callable:
    """A graph of the output and all gradients. Returns the output and the inputs' gradients."""
    tensors = [tf.constant(x) for x in inputs]
    specs = [tf.TensorSpec((None, None, x.shape[2]) if any_length else x.shape) for x in inputs]

    @tf.function(input_signature=specs, jit_compile=xla, autograph=False)
    def step(*tensors: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            output = way.call(*tensors)
        # The first input stands for the gradient from above: a constant could be folded away.
        return [output, *tape.gradient(output, [*tensors, *way.weights], tensors[0])]

    return lambda: step(*tensors)[: 1 + len(inputs)]


def compare(work: Work) -> dict[str, Timing]:
    inputs, peer = random_inputs(work), work.keras()
    ways = {
        "Keras graph": training_step(peer, inputs, xla=False, any_length=False),
        "Keras XLA": training_step(peer, inputs, xla=True, any_length=False),
        "ours": training_step(work.ours, inputs, xla=False, any_length=False),
        "ours, any length": training_step(work.ours, inputs, xla=False, any_length=True),
    }
    if work.torch:
        ways["PyTorch"] = work.torch(inputs)
    return race(ways, all_close)
