"""Time each kind of core with and without XLA on this machine, forward and backward.

Lengths are unknown when tracing, as they are for text, so XLA pays for its padding. This is why
`jit_compile="auto"` leaves it off there on a CPU. Run: python benchmarks/xla.py
"""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
from workloads.steps import Way, training_step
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


def compare(make: Callable, batch: int, queries: int, keys: int) -> str:
    """The median time without XLA over that with it, from interleaved rounds."""
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((batch, n, WIDTH), "float32") for n in (queries, keys)]
    masks = [rng.random((batch, keys)) < 0.93]
    plain, compiled = make(jit_compile=False), make(jit_compile=True)
    for layer in (plain, compiled):
        layer.build((None, None, WIDTH), (None, None, WIDTH))
    compiled.set_weights(plain.get_weights())

    def step(layer: keras.Layer) -> Callable:
        way = Way(lambda query, value, mask: layer(query, value, value_mask=mask), layer.weights)
        return training_step(way, "any length", inputs, masks)

    times = race({"plain": step(plain), "XLA": step(compiled)}, all_close, seconds=2)
    return f"{times['plain'].median / times['XLA'].median:.2f}×"


def main() -> None:
    print("| score |", " | ".join("B{} Q{} K{}".format(*size) for size in SIZES), "|")
    print("|---" * (len(SIZES) + 1) + "|")
    for name, make in LAYERS.items():
        print(f"| {name} |", " | ".join(compare(make, *size) for size in SIZES), "|", flush=True)


if __name__ == "__main__":
    main()
