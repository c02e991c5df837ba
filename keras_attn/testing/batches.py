"""Random numbers that are always the same, and masks that pad a batch in every way."""

import numpy as np

SIZES = {"b": 7, "q": 5, "k": 11, "s": 3, "w": 5}
"""Of the batch, queries, keys, sentences and words: primes, so that swapped axes fail."""

POISON = [np.nan, np.inf, -np.inf]
"""What the padding holds, so that any leak shows."""


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def padding(rows: int, steps: int, empty_row: int) -> np.ndarray:
    """Rows in turn: full, padded on the right, on the left, with holes, one token. One is empty."""
    i = np.arange(steps)
    kinds = [i >= 0, i < max(steps - 2, 1), i >= 2, i % 3 != 1, i == steps // 2]
    mask = np.array(kinds)[np.arange(rows) % 5]
    mask[empty_row : empty_row + 1] = False
    return mask


def padding_mask(axes: str, sizes: dict[str, int]) -> np.ndarray:
    """The mask of an input whose padded axes are "q", "k" or "sw"."""
    rows, steps = sizes["b"], sizes[axes[-1]]
    if axes == "q":  # Out of step with the keys' rows.
        return padding(rows + 1, steps, 7)[1:]
    if axes == "k":
        return padding(rows, steps, 5)
    words = padding(rows * sizes["s"], steps, 0).reshape(rows, sizes["s"], steps)
    return words & padding(rows, sizes["s"], 5)[..., None]
