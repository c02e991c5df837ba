"""Timing several ways to do one piece of work, in turns, so that drift hits all alike."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Timing(NamedTuple):
    """In seconds: the first call, which traces and compiles, and the median of later ones."""

    first: float
    median: float

    def in_milliseconds(self) -> str:
        return f"{1e3 * self.median:,.0f} ms ({self.first:.1f} s)"

    def in_seconds(self) -> str:
        return f"{self.median:.1f} s ({self.first:.0f} s)"


def seconds_of(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def race(
    ways: dict[str, Callable[[], Any]],
    check: Callable[[dict[str, Any]], None] | None = None,
    *,
    seconds: float = 12.0,
    fewest_rounds: int = 5,
) -> dict[str, Timing]:
    """Run each way once and `check` the results; then time rounds for about `seconds`."""
    first = {name: seconds_of(work) for name, work in ways.items()}
    if check:
        check({name: result for name, (_, result) in first.items()})
    times: dict[str, list[float]] = {name: [] for name in ways}
    order = random.Random(0)
    end = time.perf_counter() + seconds
    while len(next(iter(times.values()))) < fewest_rounds or time.perf_counter() < end:
        # A way finds the caches and threads as the one before left them, so the order varies.
        for name in order.sample(list(ways), len(ways)):
            times[name].append(seconds_of(ways[name])[0])
    return {name: Timing(first[name][0], statistics.median(times[name])) for name in ways}


def all_close(results: dict[str, Any], tolerance: float = 1e-3) -> None:
    """Every way must give the first way's tensors, to this share of their size."""
    expected, *_ = results.values()
    for name, tensors in results.items():
        for got, wanted in zip(tensors, expected, strict=True):
            # Not entry by entry: rounding may flip a ReLU, and with it one token's gradient.
            error = np.linalg.norm(np.subtract(got, wanted)) / np.linalg.norm(wanted)
            np.testing.assert_array_less(error, tolerance, err_msg=name)
