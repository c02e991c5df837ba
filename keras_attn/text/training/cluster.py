"""This process's place in the job that the `TF_CONFIG` variable describes."""

import os
from typing import NamedTuple

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class Place(NamedTuple):
    """How many processes train together, and whether this is the one that writes."""

    workers: int
    is_chief: bool


def read_place() -> Place:
    """The chief is the task named `chief`, or else worker 0. A process alone is its own chief."""
    import tensorflow as tf

    if not (text := os.environ.get("TF_CONFIG", "").strip()):
        return Place(1, is_chief=True)
    try:
        task = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if not (jobs := task.cluster_spec().as_dict()) and text.startswith("{"):
            return Place(1, is_chief=True)
        if jobs.keys() <= {"chief", "worker"} and 0 <= task.task_id < len(jobs[task.task_type]):
            leader = ("chief" if "chief" in jobs else "worker", 0)
            return Place(sum(map(len, jobs.values())), (task.task_type, task.task_id) == leader)
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise ValueError(
        "TF_CONFIG must be JSON that lists the addresses of each `worker`, and of a `chief` if "
        f"there is one, and names this task among them, as in {_EXAMPLE}. Unset it to train "
        f"alone. Received: {text}"
    )
