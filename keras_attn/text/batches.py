"""Batches of rows of similar length, so that little work goes into padding."""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_attn.ops.backend import without_autograph
from keras_attn.text.graphs import check_backend, tf

_shuffled: weakref.WeakSet = weakref.WeakSet()


def length_batches(
    rows: Any, lengths: np.ndarray, max_rows: int, max_tokens: int, shuffle: bool, jitter: float = 0
) -> Any:
    """A dataset of known size from a nest of tensors, of which ragged ones are padded with zeros.

    `max_tokens` bounds the rows times the longest length in a batch of several rows. With `shuffle`
    each epoch has new batches, in which rows a share of `jitter` apart in length may trade places.
    """
    in_turn = np.sort(lengths) if shuffle else lengths
    bounds = tf.constant(_batch_bounds(in_turn, max_rows, max_tokens), tf.int32)
    count, costs = len(bounds) - 1, tf.constant(lengths, tf.float32)

    def epoch(order: Any, batch_numbers: Any) -> Any:
        numbers = tf.data.Dataset.from_tensor_slices(batch_numbers)
        return numbers.map(without_autograph(lambda n: order[bounds[n] : bounds[n + 1]]))

    @without_autograph
    def shuffled_epoch(seed: Any) -> Any:
        noise = tf.random.stateless_uniform(tf.shape(costs), [seed, 0])
        batch_numbers = tf.argsort(tf.random.stateless_uniform([count], [seed, 1]))
        return epoch(tf.argsort(costs + noise * (1 + jitter * costs)), batch_numbers)

    if shuffle:
        seeds = tf.data.Dataset.random(rerandomize_each_iteration=True)
        indices = seeds.take(1).flat_map(shuffled_epoch)
    else:
        indices = epoch(tf.range(len(lengths)), tf.range(count))
    batches = indices.map(_batch_taker(rows)).apply(tf.data.experimental.assert_cardinality(count))
    # There is nothing to tune, and closing an iterator can wait seconds for the tuner to wake.
    options = tf.data.Options()
    options.autotune.enabled = False
    batches = batches.prefetch(2).with_options(options)
    if shuffle:
        _shuffled.add(batches)
    return batches


def is_shuffled(data: Any) -> bool:
    return count_batches(data) is not None and data in _shuffled


def count_batches(data: Any) -> int | None:
    """The size of a `tf.data.Dataset`, negative if unknown or endless. None for other data."""
    is_dataset = sys.modules.get("tensorflow") and isinstance(data, tf.data.Dataset)
    return int(data.cardinality()) if is_dataset else None


def sorted_batches(rows: Any, lengths: np.ndarray, max_rows: int, max_tokens: int) -> Iterator[Any]:
    """Batches from short to long, with their row numbers, without a pipeline's slow start."""
    check_backend()
    order, take = np.argsort(lengths, kind="stable"), _batch_taker(rows)
    for start, end in itertools.pairwise(_batch_bounds(lengths[order], max_rows, max_tokens)):
        yield take(order[start:end]), order[start:end]


def predict_rows(function: Callable, rows: Any, lengths: np.ndarray, **limits: int) -> list[Any]:
    results: dict[int, Any] = {}
    for batch, numbers in sorted_batches(rows, lengths, **limits):
        results.update(zip(numbers, function(batch), strict=True))
    return [results[number] for number in range(len(lengths))]


def _batch_bounds(lengths: np.ndarray, max_rows: int, max_tokens: int) -> list[int]:
    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        longest = np.maximum.accumulate(lengths[start : start + max_rows])
        padded_sizes = longest * np.arange(1, len(longest) + 1)
        bounds.append(start + max(1, int(np.searchsorted(padded_sizes, max_tokens, "right"))))
    return bounds


def _batch_taker(rows: Any) -> Callable:
    """From row numbers to a dense batch. A ragged `tf.gather` would check all rows on each call."""
    parts = []
    for part in tf.nest.flatten(rows):
        # One more entry at each level, an empty row or a zero, is where padding points.
        levels = [tf.concat([x, x[-1:]], 0) for x in getattr(part, "nested_row_splits", ())]
        parts.append((levels, tf.pad(part.flat_values, [[0, 1]]) if levels else tf.identity(part)))

    def take(indices: Any, levels: list[Any], values: Any) -> Any:
        for splits in levels:
            starts = tf.gather(splits, indices)[..., None]
            lengths = tf.gather(splits, indices + 1)[..., None] - starts
            offsets = tf.range(tf.maximum(tf.reduce_max(lengths), 1))
            indices = tf.where(offsets < lengths, starts + offsets, splits[-1])
        return tf.gather(values, indices)

    @without_autograph
    def take_all(indices: Any) -> Any:
        return tf.nest.pack_sequence_as(rows, [take(indices, *part) for part in parts])

    return take_all
