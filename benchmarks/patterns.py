"""Time patterns, packed texts and position biases beside our own full attention.

Run it on an idle machine: python benchmarks/patterns.py
It follows KERAS_BACKEND and TF_ENABLE_ONEDNN_OPTS.
"""

from typing import Any

import keras
import numpy as np
from workloads.steps import Way, training_step
from workloads.timing import race

from keras_attn import MultiHeadSelfAttention, RelativePositionBias
from keras_attn.patterns import Global, Pattern, Tiles, Window

LENGTH, WIDTH, HEADS = 4096, 256, 4


class Paragraphs(Pattern):
    """A query sees its own 100 tokens and the 100 before: a twentieth of the pairs."""

    def visible(self, query: Any, key: Any) -> Any:
        return (key // 100 == query // 100) | (key // 100 + 1 == query // 100)


def step(shape: tuple[int, ...] = (LENGTH,), texts: int = 0, **options: Any) -> Any:
    layer = MultiHeadSelfAttention(HEADS, **options)
    x = np.random.default_rng(0).standard_normal((1, *shape, WIDTH), "float32")
    layer.build(x.shape)
    # The ids come in as the mask would, so that no compiler can work on them beforehand.
    ids = np.arange(LENGTH, dtype="int32")[None] // (LENGTH // texts) if texts else None
    way = Way(lambda x, ids: layer(x, segment_ids=ids), layer.trainable_weights)
    how = keras.backend.backend()
    return training_step(way, "graph" if how == "tensorflow" else how, [x], [ids])


def main() -> None:
    ways = {
        "full attention": step(),
        "`Window(64) \\| Global(4)`": step(pattern=Window(64) | Global(4)),
        "a user's rule that sees a twentieth": step(pattern=Paragraphs()),
        "16 packed texts": step(texts=16),
        "`Tiles(8)` on a 64 by 64 grid": step((64, 64), pattern=Tiles(8)),
        "a T5 bias": step(position_bias=RelativePositionBias(128, buckets=32)),
        "ALiBi": step(position_bias="alibi"),
    }
    times = race(ways)
    print("| B1 T4096 D256 H4, with | time | beside full attention |\n|---|---|---|")
    for name, timing in times.items():
        ratio = times["full attention"].median / timing.median
        print(f"| {name} | {timing.in_milliseconds()} | {ratio:.2f}× |")


if __name__ == "__main__":
    main()
