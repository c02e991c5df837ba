"""`attribute`: how much each part of an input moved a model's output."""

import functools
import math
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_attn.explain.batches import batches, concatenated, with_strings
from keras_attn.explain.gated import Gated, Input
from keras_attn.explain.gradients import as_floats, differentiated
from keras_attn.explain.relevance import by_attention
from keras_attn.explain.targets import Target, target_of
from keras_attn.layers.core import checks

Scores: TypeAlias = list[np.ndarray]
"""For each input, in its shape."""

_TOLERANCE, _FIRST_STEPS, _MOST_STEPS = 0.05, 16, 400
_START = 1e-6  # At exactly 0, `Masking` would hide every step, and a norm has no gradient.
_MOST_BLOCKS = 256  # Of an array of numbers, that occlusion hides one at a time.
_QUIET_SECONDS = 5


def attribute(
    model: keras.Layer,
    inputs: Any,
    *,
    target: Any = None,
    baseline: Any = None,
    method: str = "integrated_gradients",
    batch_size: int | None = None,
) -> Any:
    """Score each id or number of the inputs by how much it moved the model's output.

    The model runs in inference, and is left as it was. An input that no gradient reaches is scored
    by occlusion, with a warning. Work that takes over five seconds shows a progress bar.

    Args:
        model: Any Keras model or layer, with or without attention.
        inputs: Arrays as the model's call takes them, strings for a model that has a
            `TextVectorization`, or a dataset.
        target: A class; a tuple that indexes a larger output, such as `(step, column)`; or a list
            with one of those for each row. By default the predicted class, or the only output. Of
            several outputs the first is explained, or the one named in `{name: target}`.
        baseline: What the inputs are compared with: anything that broadcasts to them, in their
            structure. By default ids are compared with the zero embedding under the same mask,
            and numbers with each channel's mean over `inputs`, or over a dataset's batch.
        method: One of
            "integrated_gradients" (Sundararajan et al. 2017), whose scores sum to the change in
            the output from the baseline, within 5%;
            "occlusion": the fall in the output when that part alone is the baseline's;
            "gradient_input": the gradient times the distance from the baseline;
            "attention", "rollout" and "gradient_attention" (Chefer et al. 2021), which need
            attention over the input and are never negative.
        batch_size: How many rows run at a time. The default is fewer for larger inputs.

    Returns:
        NumPy scores in the shape and structure of `inputs`; for strings, one for each id. A
        positive score speaks for the target. Padding, masks and a tokenizer's markers get 0.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.set_weights([np.array([[3.0], [-1.0]]), np.zeros(1)])
        >>> keras_attn.attribute(model, np.array([[2.0, 5.0]]), baseline=0).round(3).tolist()
        [[6.0, -5.0]]
    """
    checks.option("method", method, (*METHODS,))
    parts = []
    for batch in batches(with_strings(model, inputs), None):
        gated = Gated.of(model, batch, baseline, batch_size)
        check_baseline(gated, method)
        scores = scores_of(gated, target_of(outputs_of(gated), target), method)
        parts.append(keras.tree.pack_sequence_as(gated.structure, scores))
    return keras.tree.map_structure(concatenated, *parts)


def is_own_baseline(gated: Gated) -> bool:
    """Whether there is nothing to compare with, as for one row of a table and its own mean."""
    free = [x for x in gated.inputs if x.free.any()]
    return bool(free) and all(
        not x.embedded and (x.values == x.baseline)[x.free].all() for x in free
    )


def check_baseline(gated: Gated, method: str) -> None:
    """Refuse to give scores that would all be 0."""
    if not len(gated):
        raise ValueError("`inputs` has no rows.")
    if method in _BY_GATES and is_own_baseline(gated):
        raise ValueError(
            "The inputs equal their baseline, which by default is each channel's mean over "
            "`inputs`. Pass more rows, or a `baseline` such as `x_train.mean(axis=0)`."
        )


def outputs_of(gated: Gated) -> Any:
    """The model's outputs for all rows, in NumPy."""
    parts = [
        keras.tree.map_structure(lambda x, n=count: as_floats(x)[:n], gated.take(rows)())
        for rows, count in gated.batches(len(gated))
    ]
    return keras.tree.map_structure(concatenated, *parts)


def scores_of(gated: Gated, target: Target, method: str) -> Scores:
    """Run a method on a few rows at a time."""
    parts, bar, shown = [], keras.utils.Progbar(len(gated), unit_name="row"), False
    start = time.monotonic()
    size = max(gated.batch_size // (_FIRST_STEPS + 1), 1)
    for first in range(0, len(gated), size):
        rows = slice(first, first + size)
        parts.append(METHODS[method](gated.take(rows), target.take(rows)))
        if shown or (time.monotonic() - start > _QUIET_SECONDS and first + size < len(gated)):
            shown = True
            bar.update(min(first + size, len(gated)))
    scores = [
        np.where(one.free, np.concatenate(x), 0).astype("float32")
        for one, *x in zip(gated.inputs, *parts, strict=True)
    ]
    unreached = [n for n, x in enumerate(scores) if gated.inputs[n].free.any() and not x.any()]
    if unreached and method in ("integrated_gradients", "gradient_input"):
        hidden = scores_of(_only(gated, unreached), target, "occlusion")
        if changed := [n for n in unreached if hidden[n].any()]:
            which = f"inputs {changed}" if scores[1:] else "the input"
            warnings.warn(
                f"No gradient reaches {which}, so the scores are by occlusion.", stacklevel=3
            )
        scores = [x + y for x, y in zip(scores, hidden, strict=True)]
    return scores


def evaluate(
    gated: Gated, target: Target, rows: np.ndarray, gates: Callable, slopes: bool = False
) -> tuple[np.ndarray, Scores]:
    """The target for each of `rows`, and with `slopes` its gradients to the gates.

    `gates(places)` gives the gates of those places in `rows`, so only a batch of them is held.
    """
    values, found = [], []
    for places, count in gated.batches(len(rows)):
        part, wanted = gated.take(rows[places]), target.take(rows[places])
        point = [
            np.where(one.free, x, 1).astype("float32")
            for one, x in zip(part.inputs, gates(places), strict=True)
        ]

        def run(point: list[Any], part: Gated = part, wanted: Target = wanted) -> list[Any]:
            return [wanted.pick(part(point))]

        if slopes:
            (value,), pullback = differentiated(run, point)
            pairs = zip(part.inputs, pullback(0, np.ones_like(value)), strict=True)
            found.append([np.where(one.free, x, 0)[:count] for one, x in pairs])
        else:
            value = as_floats(run(list(map(keras.ops.convert_to_tensor, point)))[0])
        values.append(value[:count])
    return np.concatenate(values), list(map(np.concatenate, zip(*found, strict=True)))


def _only(gated: Gated, numbers: list[int]) -> Gated:
    """With every other input held as it is."""
    whole = gated.take(slice(None))
    for n, one in enumerate(gated.inputs):
        if n not in numbers:
            baseline = None if one.embedded or one.baseline is None else one.values
            whole.inputs[n] = one._replace(free=np.zeros_like(one.free), baseline=baseline)
    return whole


def _slopes_at(gated: Gated, target: Target, rows: np.ndarray, shares: np.ndarray) -> tuple:
    """`evaluate`, with all the gates of a row at one share."""

    def gates(places: np.ndarray) -> list[np.ndarray]:
        along = np.maximum(shares[places], _START)
        return [along.reshape(-1, *[1] * (x.values.ndim - 1)) for x in gated.inputs]

    return evaluate(gated, target, rows, gates, slopes=True)


def _integrated_gradients(gated: Gated, target: Target) -> Scores:
    """The trapezoid rule. Each step is checked against the output, and the worst are divided."""
    # For a few small rows, more points in the first pass cost less than another pass.
    is_small = gated.batch_size >= 32 * _FIRST_STEPS * len(gated)
    points = _FIRST_STEPS * (8 if is_small else 1) + 1
    rows: np.ndarray = np.repeat(np.arange(len(gated)), points)
    shares: np.ndarray = np.tile(np.linspace(0, 1, points), len(gated))
    values, slopes = _slopes_at(gated, target, rows, shares)
    reached = [n for n, x in enumerate(slopes) if x.any()]
    if not reached:
        return [np.zeros(x.values.shape) for x in gated.inputs]
    if any(x.free.any() for n, x in enumerate(gated.inputs) if n not in reached):
        return _integrated_gradients(_only(gated, reached), target)
    while True:
        totals = np.sum([x.reshape(len(x), -1).sum(axis=1, dtype="float64") for x in slopes], 0)
        orders = [np.flatnonzero(rows == row) for row in range(len(gated))]
        orders = [x[np.argsort(shares[x])] for x in orders]
        added = [_further_shares(shares[x], values[x], totals[x]) for x in orders]
        if not sum(map(len, added)):
            break
        more = np.repeat(np.arange(len(gated)), list(map(len, added))), np.concatenate(added)
        more_values, more_slopes = _slopes_at(gated, target, *more)
        old, new = (rows, shares, values, *slopes), (*more, more_values, *more_slopes)
        rows, shares, values, *slopes = map(np.concatenate, zip(old, new, strict=True))
    widths = [np.convolve(np.diff(shares[x]), [0.5, 0.5]) for x in orders]
    pairs = list(zip(widths, orders, strict=True))
    return [np.array([np.tensordot(width, x[order], 1) for width, order in pairs]) for x in slopes]


def _further_shares(shares: np.ndarray, values: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Where one row's path needs more points. None, once its sum is right."""
    changes, widths = np.diff(values.astype("float64")), np.diff(shares)
    errors = widths * (slopes[:-1] + slopes[1:]) / 2 - changes
    # The floor is for an output that ends where it began, and for rounding.
    floor = 1e-3 * abs(changes).sum() + 1e-6 * abs(values).max()
    allowed = max(_TOLERANCE * abs(changes.sum()), floor)
    # Errors that cancel in the sum would still be in the scores.
    is_right = abs(errors.sum()) <= 0.9 * allowed
    is_right &= abs(errors).max() <= max(allowed, _TOLERANCE * abs(changes).sum())
    worst = np.flatnonzero((abs(errors) >= abs(errors).max() / 4) & (widths > _START))
    worst = worst[np.argsort(-abs(errors[worst]))[: _FIRST_STEPS // 2]]
    if is_right or len(shares) > _MOST_STEPS or not len(worst):
        if not abs(errors.sum()) <= allowed:
            warnings.warn(
                "The scores of some rows miss the change in the output by more than 5%, because "
                'the output jumps, is rounded or is NaN. `method="occlusion"` needs no gradient.',
                stacklevel=2,
            )
        return shares[:0]
    return (shares[worst, None] + widths[worst, None] * np.arange(1, 4) / 4).ravel()


def _gradient_input(gated: Gated, target: Target) -> Scores:
    return _slopes_at(gated, target, np.arange(len(gated)), np.ones(len(gated)))[1]


def _occlusion(gated: Gated, target: Target) -> Scores:
    """A block's fall is shared among its numbers."""
    blocks, count = [], 0
    for one in gated.inputs:
        blocks.append(np.where(one.free, count + _blocks(one), -1))
        count = max(count, blocks[-1].max() + 1)
    flat = np.concatenate([x.reshape(len(x), -1) for x in blocks], axis=1)
    sizes = np.array([np.bincount(row[row >= 0], minlength=count + 1) for row in flat])
    sizes[:, count] = 1  # The last hides nothing.
    rows, hidden = np.nonzero(sizes)

    def gates(places: np.ndarray) -> list[np.ndarray]:
        return [(hidden[places] != x[rows[places]].T).T for x in blocks]

    values = np.zeros((len(gated), count + 1))
    values[rows, hidden] = evaluate(gated, target, rows, gates)[0]
    falls = (values[:, -1:] - values) / np.maximum(sizes, 1)
    return [np.array([fall[x] for fall, x in zip(falls, own, strict=True)]) for own in blocks]


def _blocks(one: Input) -> np.ndarray:
    """For one row, a number for each id, stretch of a channel, or patch of an image."""
    shape = one.values.shape[1:]
    if one.embedded or len(shape) < 2:
        return np.arange(math.prod(shape)).reshape(shape)
    channels = shape[-1] if len(shape) == 2 and shape[-1] <= _MOST_BLOCKS // 8 else 1
    side = round((_MOST_BLOCKS / channels) ** (1 / (len(shape) - 1)))
    counts = [*(min(size, side) for size in shape[:-1]), channels]
    places = np.ix_(*(np.arange(x) * n // x for x, n in zip(shape, counts, strict=True)))
    return np.asarray(np.ravel_multi_index(places, counts))


_BY_GATES = {
    "integrated_gradients": _integrated_gradients,
    "occlusion": _occlusion,
    "gradient_input": _gradient_input,
}
METHODS: dict[str, Callable[[Gated, Target], Scores]] = _BY_GATES | {
    name: functools.partial(by_attention, name)
    for name in ("attention", "rollout", "gradient_attention")
}
