"""This process's place in the job that the `TF_CONFIG` variable describes."""

import json
import os
from typing import NamedTuple

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class Place(NamedTuple):
    """How many processes train together, and whether this is the one that writes."""

    workers: int
    is_chief: bool


def read_place() -> Place:
    """The chief is the task named `chief`, or else worker 0. A process alone is its own chief."""
    text = os.environ.get("TF_CONFIG", "").strip() or "{}"
    try:
        config = json.loads(text)
        if not (cluster := config.get("cluster")):
            return Place(1, is_chief=True)
        kind, index = config["task"]["type"], int(config["task"]["index"])
        known = cluster.keys() <= {"chief", "worker"} and 0 <= index < len(cluster[kind])
        if known and all(isinstance(addresses, list) for addresses in cluster.values()):
            leader = "chief" if "chief" in cluster else "worker"
            return Place(sum(map(len, cluster.values())), (kind, index) == (leader, 0))
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise ValueError(
        "TF_CONFIG must be JSON that lists the addresses of each `worker`, and of a `chief` if "
        f"there is one, and names this task among them, as in {_EXAMPLE}. Unset it to train "
        f"alone. Received: {text}"
    )
