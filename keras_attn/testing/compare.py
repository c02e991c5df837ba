"""How a rule passes or fails. A failure says which array is wrong, where, and by how much."""

import re
from typing import Any

import numpy as np

from keras_attn.testing.backends import arrays


class NotApplicable(Exception):
    """The rule says nothing about this layer, or on this backend."""


def needs(condition: Any) -> None:
    """Leave the rule out unless `condition` holds."""
    if not condition:
        raise NotApplicable


def require(condition: Any, message: str) -> None:
    """`assert`, which `python -O` would drop."""
    if not condition:
        raise AssertionError(message)


def result_name(index: int) -> str:
    """What to call one of the arrays that a layer returns."""
    return ("the output", "the weights")[index] if index < 2 else f"array {index} of the weights"


def require_close(
    results: Any,
    expected: Any,
    when: str,
    masks: dict[str, Any] | None = None,
    *,
    tolerance: float = 2e-5,
    names: list[str] | None = None,
) -> None:
    """Equal shapes and close values. NaN equals nothing."""
    results, expected = arrays(results), arrays(expected)
    require(len(results) == len(expected), f"{when}, {len(results)} arrays came back.")
    for i, (found, wanted) in enumerate(zip(results, expected, strict=True)):
        name = names[i] if names else result_name(i)
        shapes = f"{found.shape} where {wanted.shape} is right"
        require(found.shape == wanted.shape, f"{when}, the shape of {name} is {shapes}.")
        wrong = ~(abs(found - wanted) <= tolerance * (1 + abs(wanted)))
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            row = " and ".join(f"{k}={(1 * x[at[0]]).tolist()}" for k, x in (masks or {}).items())
            raise AssertionError(
                f"{when}, entry {list(at)} of {name} is {found[at]:.7g} where {wanted[at]:.7g} is "
                f"right; {wrong.sum()} of {wrong.size} entries are wrong."
                + (row and f" That row has {row}.")
            )


def require_near(results: Any, expected: list[np.ndarray], when: str, limit: float) -> None:
    """A small median error. Rounding may tip a hard choice or the edge of a window."""
    for i, (found, wanted) in enumerate(zip(arrays(results), expected, strict=True)):
        error = np.median(abs(found - wanted)[wanted != 0])
        require(error < limit, f"{when}, the median error of {result_name(i)} is {error:.3g}.")


def require_finite(results: Any, when: str, names: list[str] | None = None) -> None:
    """No NaN and no infinity."""
    for i, x in enumerate(arrays(results)):
        name = names[i] if names else result_name(i)
        require(np.isfinite(x).all(), f"{when}, there is NaN or infinity in {name}.")


def own_message(error: Exception) -> str:
    """An error's message, less the list of all the call's arguments that Keras adds to it."""
    message = str(error).split("Arguments received by")[0]
    return re.sub(r"Exception encountered when calling .*|\x1b\[\d+m", "", message).strip()
