"""The time and peak memory of one training step, each in a process of its own."""

import multiprocessing
import resource
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from workloads.steps import Work, training_step
from workloads.timing import seconds_of


def measure(make: Callable[[], Work], *, peer: bool = False) -> tuple[float, float]:
    """The seconds of a step, and the GiB that the whole process held at most."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure_here, make, peer).result()


def _measure_here(make: Callable[[], Work], peer: bool) -> tuple[float, float]:
    work = make()
    way = work.keras() if peer and work.keras else work.ours
    step = training_step(way, "graph", work.random_inputs())
    step()
    times = [seconds_of(step)[0]]
    while sum(times) < 2:
        times.append(seconds_of(step)[0])
    return statistics.median(times), _peak_bytes() / 2**30


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # `getrusage` would count what the parent held when it started this process.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
