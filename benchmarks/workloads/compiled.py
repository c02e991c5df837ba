"""A whole model's `train_on_batch`, compiled by XLA, beside the same model of Keras's layers."""

import itertools
from collections.abc import Callable

import keras
import numpy as np

from keras_attn import TransformerStack
from workloads import peers
from workloads.padded import Lengths, random_masks
from workloads.timing import Timing, all_close, race

WORDS, CLASSES, BLOCKS = 1000, 4, 2


def _classifier(length: int, width: int, *body: keras.Layer) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((length,), dtype="int32"),
            keras.layers.Embedding(WORDS, width, mask_zero=True),
            *body,
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(CLASSES, "softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", jit_compile=True)
    return model


def compare(
    batch: int, length: int, width: int, lengths: Lengths
) -> tuple[float, dict[str, Timing]]:
    """The share of real tokens, and the times of Keras's model and ours."""
    keras.utils.set_random_seed(0)
    rng, masks = np.random.default_rng(0), random_masks(batch, length, lengths)
    words, labels = rng.integers(1, WORDS, (batch, length)), rng.integers(CLASSES, size=batch)
    batches = [(words * mask).astype("int32") for mask in masks]
    stack = TransformerStack(BLOCKS, peers.HEADS, 4 * width, dropout=0.0)
    ours = _classifier(length, width, stack)
    peer = _classifier(length, width, *(peers.like(block, width) for block in stack.blocks))
    for index in (0, -1):
        peer.layers[index].set_weights(ours.layers[index].get_weights())

    def step(model: keras.Model) -> Callable:
        turns = itertools.cycle(batches)
        return lambda: [model.train_on_batch(next(turns), labels)]

    step(_classifier(length, width))()  # Neither should pay for starting the compiler.
    times = race({"Keras": step(peer), "ours": step(ours)}, all_close)
    return float(np.mean(masks)), times
