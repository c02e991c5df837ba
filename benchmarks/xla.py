"""Time each kind of core with and without XLA on this machine, forward and backward.

Lengths are unknown when tracing, as they are for text, so XLA pays for its padding. This is why
`jit_compile="auto"` leaves it off there on a CPU. Run: python benchmarks/xla.py
"""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from workloads.timing import all_close, race

from keras_attn import BahdanauAttention, LocalAttention, LuongAttention, MultiHeadCrossAttention

WIDTH = 128
LAYERS: dict[str, Callable] = {
    "additive": partial(BahdanauAttention, WIDTH),
    "general": LuongAttention,
    "local": partial(LocalAttention, 8),
    "multi-head": partial(MultiHeadCrossAttention, 4),
}
SIZES = ((64, 1, 24), (64, 24, 24), (64, 36, 36), (16, 128, 128))  # Batch, queries, keys.


def training_step(layer: keras.Layer) -> Callable:
    layer.build((None, None, WIDTH), (None, None, WIDTH))
    sequence = tf.TensorSpec((None, None, WIDTH))

    @tf.function(input_signature=[sequence, sequence], autograph=False)
    def step(query: tf.Tensor, value: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([query, value])
            loss = tf.reduce_mean(layer(query, value, value_mask=value[..., 0] < 1.5) ** 2)
        return [loss, *tape.gradient(loss, [query, value, *layer.trainable_weights])]

    return step


def compare(steps: list[Callable], batch: int, queries: int, keys: int) -> str:
    """The median time without XLA over that with it, from interleaved rounds."""
    rng = np.random.default_rng(0)
    inputs = [tf.constant(rng.normal(size=(batch, n, WIDTH)), tf.float32) for n in (queries, keys)]
    # Of the results, only the loss and the inputs' gradients are compared.
    plain, compiled = (lambda step=step: step(*inputs)[:3] for step in steps)
    times = race({"plain": plain, "XLA": compiled}, all_close, seconds=2)
    return f"{times['plain'].median / times['XLA'].median:.2f}×"


def main() -> None:
    print("| score |", " | ".join("B{} Q{} K{}".format(*size) for size in SIZES), "|")
    print("|---" * (len(SIZES) + 1) + "|")
    for name, make in LAYERS.items():
        plain, compiled = make(jit_compile=False), make(jit_compile=True)
        steps = [training_step(plain), training_step(compiled)]
        compiled.set_weights(plain.get_weights())
        print(f"| {name} |", " | ".join(compare(steps, *size) for size in SIZES), "|", flush=True)


if __name__ == "__main__":
    main()
