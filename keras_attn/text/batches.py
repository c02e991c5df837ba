"""Batches of rows of similar length, so that little work goes into padding."""

import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

_shuffled: weakref.WeakSet = weakref.WeakSet()


def length_batches(
    rows: Any,
    lengths: np.ndarray,
    *,
    max_rows: int,
    max_tokens: int,
    shuffle: bool,
    jitter: float = 0.0,
) -> Any:
    """A `tf.data.Dataset` of known size that gives every row once an epoch.

    Args:
        rows: A nest of tensors with one entry for each row. Ragged ones are padded with zeros
            on the right, to a size of at least 1.
        lengths: What each row costs, in tokens.
        max_rows: The most rows in a batch.
        max_tokens: The most rows times longest length in a batch of several rows.
        shuffle: Whether to make new batches, in a new order, for each epoch. This follows
            `keras.utils.set_random_seed`. Otherwise the rows keep their order.
        jitter: When shuffling, rows this share apart in length may change places, which mixes
            batches better and may take them over `max_tokens` by as much.
    """
    import tensorflow as tf

    in_turn = np.sort(lengths) if shuffle else lengths
    bounds = tf.constant(_batch_bounds(in_turn, max_rows, max_tokens), tf.int32)
    count = len(bounds) - 1
    costs = tf.constant(lengths, tf.float32)

    def epoch(order: Any, batch_numbers: Any) -> Any:
        numbers = tf.data.Dataset.from_tensor_slices(batch_numbers)
        return numbers.map(lambda number: order[bounds[number] : bounds[number + 1]])

    def shuffled_epoch(seed: Any) -> Any:
        noise = tf.random.stateless_uniform(tf.shape(costs), [seed, 0])
        batch_numbers = tf.argsort(tf.random.stateless_uniform([count], [seed, 1]))
        return epoch(tf.argsort(costs + noise * (1 + jitter * costs)), batch_numbers)

    if shuffle:
        seeds = tf.data.Dataset.random(rerandomize_each_iteration=True)
        indices = seeds.take(1).flat_map(shuffled_epoch)
    else:
        indices = epoch(tf.range(len(lengths)), tf.range(count))

    takers = [_row_taker(part) for part in tf.nest.flatten(rows)]
    batches = indices.map(lambda i: tf.nest.pack_sequence_as(rows, [take(i) for take in takers]))
    batches = batches.apply(tf.data.experimental.assert_cardinality(count)).prefetch(2)
    # There is nothing to tune, and closing an iterator can wait seconds for the tuner to wake.
    options = tf.data.Options()
    options.autotune.enabled = False
    batches = batches.with_options(options)
    if shuffle:
        _shuffled.add(batches)
    return batches


def is_shuffled(data: Any) -> bool:
    """Whether `length_batches` made `data` with `shuffle`."""
    return count_batches(data) is not None and data in _shuffled


def sorted_batches(
    rows: Any, lengths: np.ndarray, *, max_rows: int, max_tokens: int
) -> Iterator[tuple[Any, np.ndarray]]:
    """Batches from short to long, with their row numbers, without a pipeline's slow start."""
    import tensorflow as tf

    order = np.argsort(lengths, kind="stable")
    takers = [_row_taker(part) for part in tf.nest.flatten(rows)]
    for start, end in itertools.pairwise(_batch_bounds(lengths[order], max_rows, max_tokens)):
        numbers = order[start:end]
        yield tf.nest.pack_sequence_as(rows, [take(numbers) for take in takers]), numbers


def count_batches(data: Any) -> int | None:
    """The size of a `tf.data.Dataset`, negative if unknown or endless. None for other data."""
    tf = sys.modules.get("tensorflow")  # If it was never imported, `data` is no dataset.
    return int(data.cardinality()) if tf and isinstance(data, tf.data.Dataset) else None


def skip_epochs(batches: Any, epochs: int) -> None:
    """Bring a dataset that reshuffles itself to where `epochs` epochs of `fit` would leave it."""
    # Each opening of a dataset draws its next order, and Keras opens it before and after an epoch.
    for _ in range(2 * epochs):
        iter(batches)


def _batch_bounds(lengths: np.ndarray, max_rows: int, max_tokens: int) -> list[int]:
    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        longest = np.maximum.accumulate(lengths[start : start + max_rows])
        padded_sizes = longest * np.arange(1, len(longest) + 1)
        bounds.append(start + max(1, int(np.searchsorted(padded_sizes, max_tokens, "right"))))
    return bounds


def _row_taker(part: Any) -> Any:
    """A function from row numbers to a dense batch.

    `tf.gather` on a ragged tensor checks all its rows on every call, so an epoch would take
    time quadratic in the corpus.
    """
    import tensorflow as tf

    if not isinstance(part, tf.RaggedTensor):
        dense = tf.convert_to_tensor(part)
        return lambda indices: tf.gather(dense, indices)

    # One more entry at each level, an empty row or a zero, is where padding points.
    levels = [tf.concat([splits, splits[-1:]], 0) for splits in part.nested_row_splits]
    values = tf.pad(part.flat_values, [[0, 1]])

    def take(indices: Any) -> Any:
        for splits in levels:
            starts = tf.gather(splits, indices)[..., None]
            lengths = tf.gather(splits, indices + 1)[..., None] - starts
            offsets = tf.range(tf.maximum(tf.reduce_max(lengths), 1))
            indices = tf.where(offsets < lengths, starts + offsets, splits[-1])
        return tf.gather(values, indices)

    return take
