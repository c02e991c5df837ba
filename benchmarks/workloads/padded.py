"""A layer's training step beside its peers', on batches with new lengths in each, or no padding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workloads.steps import Work, training_step
from workloads.timing import Timing, all_close, race

Lengths = Callable[[np.random.Generator, int], np.ndarray]


def log_normal(mean: float, deviation: float) -> Lengths:
    return lambda rng, count: rng.lognormal(mean, deviation, count).round()


def uniform(longest: int, shortest: int = 1) -> Lengths:
    return lambda rng, count: rng.integers(shortest, longest + 1, count)


def random_masks(batch: int, longest: int, lengths: Lengths) -> list[Any]:
    """More batches than a race takes, so that no way gains from having seen their lengths."""
    rng = np.random.default_rng(0)
    return [np.arange(longest) < np.maximum(lengths(rng, batch), 1)[:, None] for _ in range(500)]


def compare(work: Work, lengths: Lengths | None = None) -> tuple[float, dict[str, Timing]]:
    """The share of real tokens, and each way's times."""
    assert work.keras
    inputs, peer, shape = work.random_inputs(), work.keras(), work.shapes[0]
    masks: list = [None] if lengths is None else random_masks(shape[0], shape[1], lengths)
    real = np.float32(1) if masks[0] is None else masks[0][..., None]
    # The results are checked on the first batch, where the peers' padding must have no gradient.
    above = np.random.default_rng(1).standard_normal(shape, "float32") * real
    # oneDNN keeps a kernel for each shape, which our second way must not find made by the first.
    backwards = [masks[0], *masks[:0:-1]]
    ways = {
        "Keras graph": training_step(peer, "graph", inputs, masks, above),
        "Keras XLA": training_step(peer, "XLA", inputs, masks, above),
        "ours": training_step(work.ours, "graph", inputs, masks, above),
        "ours, any length": training_step(work.ours, "any length", inputs, backwards, above),
    }
    if work.torch:
        ways["PyTorch"] = training_step(work.torch(), "torch", inputs, masks, above)

    def check(results: dict[str, Any]) -> None:
        all_close({way: [np.asarray(x) * real for x in found] for way, found in results.items()})

    return 1.0 if lengths is None else float(np.mean(masks)), race(ways, check)
