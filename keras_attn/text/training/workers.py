"""Choosing a `tf.distribute` strategy, and passing messages between its workers.

Every worker must make the same calls in the same order, since each waits for the others.
"""

import contextlib
import functools
import io
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_attn.text.graphs import tf

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


def count_workers() -> int:
    """The processes that `TF_CONFIG` lists. Without it, this one is alone."""
    if not (text := os.environ.get("TF_CONFIG", "").strip()):
        return 1
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        task = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if not (jobs := task.cluster_spec().as_dict()) and text.startswith("{"):
            return 1
        if jobs.keys() <= {"chief", "worker"} and 0 <= task.task_id < len(jobs[task.task_type]):
            return sum(map(len, jobs.values()))
    raise ValueError(
        "TF_CONFIG must be JSON that lists the addresses of each `worker`, and of a `chief` if "
        f"there is one, and names this task among them, as in {_EXAMPLE}. Unset it to train "
        f"alone. Received: {text}"
    )


@functools.cache  # A second strategy's messages would be mistaken for the first one's.
def choose_strategy() -> Any:
    """For all workers in `TF_CONFIG`, or all devices here. Call it before any other TensorFlow."""
    if count_workers() > 1:
        return tf.distribute.MultiWorkerMirroredStrategy()
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if len(devices) > 1:
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    return tf.distribute.get_strategy()


def has_peers(strategy: Any) -> bool:
    """Whether some of the strategy's replicas are in other processes."""
    replicas = strategy.num_replicas_in_sync
    return replicas > 1 and replicas > len(strategy.extended.worker_devices)


def is_chief(strategy: Any) -> bool:
    return not has_peers(strategy) or strategy.extended.should_checkpoint


def from_chief(strategy: Any, content: bytes) -> bytes:
    return b"".join(_from_each(strategy, content if is_chief(strategy) else b""))


def disagreements(strategy: Any, facts: dict[str, Any]) -> list[str]:
    """The names of the facts, which are JSON values, on which any worker differs from the chief."""
    chief, *others = map(json.loads, _from_each(strategy, json.dumps(facts).encode()))
    return sorted({key for x in others for key in chief | x if chief.get(key) != x.get(key)})


def _from_each(strategy: Any, content: bytes) -> list[bytes]:
    """What each worker passed, the chief's first."""
    if not has_peers(strategy):
        return [content]
    # Collectives carry neither strings nor single bytes, so send a size and then whole words.
    message = len(content).to_bytes(8) + content + bytes(-len(content) % 8)
    joined = _gatherer(strategy)(np.frombuffer(message, np.int64)).numpy()
    stream, parts = io.BytesIO(joined.tobytes()), []
    while header := stream.read(8):
        size = int.from_bytes(header)
        parts.append(stream.read(size))
        stream.read(-size % 8)
    return parts


@functools.cache
def _gatherer(strategy: Any) -> Callable:
    """A function that joins all workers' words, each sent by the first of its devices."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False)
    def gather(words: Any) -> Any:
        shares = iter([words, *[words[:0]] * (len(strategy.extended.worker_devices) - 1)])
        spread = strategy.experimental_distribute_values_from_function(lambda _: next(shares))
        return strategy.gather(spread, axis=0)

    return gather
