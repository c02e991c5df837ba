"""What Python costs: an eager call on a small batch, and the wait for the first step of `fit`."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from keras_attn import TransformerBlock
from workloads import layers
from workloads.peers import HEADS, KerasBlock
from workloads.steps import training_step
from workloads.timing import Timing, all_close, race, seconds_of


def eager_calls(batch: int, length: int, width: int) -> dict[str, Timing]:
    """Self-attention, forward and backward."""
    work = layers.multi_head(batch, length, width, HEADS)
    assert work.keras
    assert work.torch
    inputs = work.random_inputs()
    ways = {
        "Keras": training_step(work.keras(), "eager", inputs),
        "ours": training_step(work.ours, "eager", inputs),
        "PyTorch": training_step(work.torch(), "torch", inputs),
    }
    return race(ways, all_close, seconds=3)


def first_step(ours: bool, blocks: int = 6) -> float:
    """Seconds from making a classifier of padded texts to the end of its first step."""
    block: Callable = (
        partial(TransformerBlock, HEADS, 512) if ours else partial(KerasBlock, 128, 512, 0.1)
    )
    rows = [(np.tril(np.ones((n, n), "int32")), np.zeros(n, "float32")) for n in (24, 32)]
    signature = (tf.TensorSpec((None, None), tf.int32), tf.TensorSpec((None,)))
    batches = tf.data.Dataset.from_generator(lambda: rows, output_signature=signature)

    def start() -> None:
        model = keras.Sequential(
            [
                keras.Input((None,), dtype="int32"),
                keras.layers.Embedding(100, 128, mask_zero=True),
                *(block() for _ in range(blocks)),
                keras.layers.GlobalAveragePooling1D(),
                keras.layers.Dense(1),
            ]
        )
        model.compile("adam", "mse")
        model.fit(batches, steps_per_epoch=1, verbose=0, shuffle=False)

    return seconds_of(start)[0]


def first_steps(rounds: int = 3) -> dict[str, float]:
    """The median for each, always in a new process, where no graph has been traced."""
    times: dict[str, list[float]] = {"Keras": [], "ours": []}
    for way in [*times] * rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            times[way].append(process.submit(first_step, way == "ours").result())
    return {way: float(np.median(seconds)) for way, seconds in times.items()}
