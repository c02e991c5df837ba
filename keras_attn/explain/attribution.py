import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_attn.explain.answers import Target, target_of
from keras_attn.explain.batches import batches, joined
from keras_attn.explain.flow import Flow
from keras_attn.explain.gated import Gated, Input, flat
from keras_attn.explain.gradients import as_floats, differentiated
from keras_attn.explain.maps import Map, grid_of, maps_of, rollout
from keras_attn.explain.weights import read
from keras_attn.layers.core import checks

_TOLERANCE, _FIRST_STEPS, _MOST_STEPS = 0.05, 16, 400
_START = 1e-6  # At exactly 0, `Masking` would hide every step, and a norm has no gradient.
_MOST_BLOCKS = 256  # Of an array of numbers, that occlusion hides one at a time.
_QUIET_SECONDS = 5


class NoAttention(ValueError):
    """No layer attends over the inputs."""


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
        method: "integrated_gradients" (Sundararajan et al. 2017), whose scores sum to the change in
            the output, within 5%; "occlusion", the fall when that part alone is the baseline's;
            "gradient_input", the gradient times the distance from the baseline; or, never negative,
            "attention", "rollout" and "gradient_attention" (Chefer et al. 2021).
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
    checks.option("method", method, METHODS)
    parts, size = [], checks.optional_size("batch_size", batch_size)
    for gated, chosen in questions(model, inputs, target, baseline, method, size):
        scores = gated.split(scores_of(gated, chosen, method))
        parts.append(keras.tree.pack_sequence_as(gated.structure, scores))
    return joined(parts)


def questions(
    model: Any, inputs: Any, target: Any, baseline: Any, method: str, batch_size: int | None = None
) -> Iterator[tuple[Gated, Target]]:
    """What is asked of all the arrays, or of each batch of a dataset."""
    for batch in batches(model, inputs):
        gated = Gated.of(model, batch, baseline, batch_size)
        if method in _BY_GATES and is_own_baseline(gated):
            raise ValueError(
                "The inputs equal their baseline, which by default is each channel's mean over "
                "`inputs`. Pass more rows, or a `baseline` such as `x_train.mean(axis=0)`."
            )

        def outputs(rows: np.ndarray, gated: Gated = gated) -> Any:
            return keras.tree.map_structure(as_floats, gated.take(rows)())

        yield gated, target_of(gated.in_batches(len(gated), outputs), target)


def is_own_baseline(gated: Gated) -> bool:
    """Whether all scores would be 0, as for one row of a table and its own mean."""
    same = all((x.values == x.baseline)[x.free].all() for x in gated.inputs)
    return same and bool(gated.free.any())


def scores_of(gated: Gated, target: Target, method: str) -> np.ndarray:
    parts, bar, shown = [], keras.utils.Progbar(len(gated), unit_name="row"), False
    copies = 1 if method == "gradient_input" else _FIRST_STEPS + 1
    start, size = time.monotonic(), max(gated.batch_size // copies, 1)
    for first in range(0, len(gated), size):
        rows = slice(first, first + size)
        parts.append(METHODS[method](gated.take(rows), target.take(rows)))
        shown |= time.monotonic() - start > _QUIET_SECONDS and rows.stop < len(gated)
        if shown:
            bar.update(min(rows.stop, len(gated)))
    scores = np.where(gated.free, np.concatenate(parts), 0).astype("float32")
    unreached = gated.only([not x.any() for x in gated.split(scores)])
    if unreached.free.any() and method in ("integrated_gradients", "gradient_input"):
        hidden = scores_of(unreached, target, "occlusion")
        if changed := [n for n, x in enumerate(gated.split(hidden)) if x.any()]:
            which = f"inputs {changed}" if gated.inputs[1:] else "the input"
            message = f"No gradient reaches {which}, so the scores are by occlusion."
            warnings.warn(message, stacklevel=3)
        scores += hidden
    return scores


def evaluate(gated: Gated, target: Target, rows: Any, gates: Callable, slopes: bool = False) -> Any:
    """The target for each of `rows`, and with `slopes` also its gradients to the gates.

    `gates(places)` gives the gates of those places in `rows`, so only a batch of them is held.
    """

    def run(places: np.ndarray) -> Any:
        part, wanted = gated.take(rows[places]), target.take(rows[places])
        point = np.where(part.free, gates(places), 1).astype("float32")
        if not slopes:
            return as_floats(wanted.pick(part(keras.ops.convert_to_tensor(point))))
        (value,), pullback = differentiated(lambda x: [wanted.pick(part(x[0]))], [point])
        return value, np.where(part.free, pullback(0, np.ones_like(value))[0], 0)

    return gated.in_batches(len(rows), run)


def _integrated_gradients(gated: Gated, target: Target) -> np.ndarray:
    """The trapezoid rule. Each step is checked against the output, and the worst are divided."""
    # For a few small rows, more points in the first pass cost less than another pass.
    steps = _FIRST_STEPS * (8 if gated.batch_size >= 32 * _FIRST_STEPS * len(gated) else 1)
    added, passes = [np.linspace(0, 1, steps + 1)] * len(gated), []
    while sum(map(len, added)):
        rows, shares = np.repeat(range(len(gated)), list(map(len, added))), np.concatenate(added)
        gates = np.maximum(shares, _START)[:, None].__getitem__
        passes.append((rows, shares, *evaluate(gated, target, rows, gates, slopes=True)))
        rows, shares, values, slopes = joined(passes)
        reached = gated.only([slopes[:, span].any() for span in gated.spans])
        if (reached.free != gated.free).any():  # A jump of the others would spoil the sums.
            return _integrated_gradients(reached, target) if reached.free.any() else 0 * gated.free
        paths = [np.flatnonzero(rows == row) for row in range(len(gated))]
        paths = [x[np.argsort(shares[x])] for x in paths]
        added = [_further_shares(shares[x], values[x], slopes[x].sum(1, "float64")) for x in paths]
    return np.array([np.trapezoid(slopes[x], shares[x], axis=0) for x in paths])


def _further_shares(shares: np.ndarray, values: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Where one row's path needs more points: nowhere, once its sum is right."""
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
    if not is_right and len(shares) <= _MOST_STEPS and len(worst):
        return (shares[worst, None] + widths[worst, None] * np.arange(1, 4) / 4).ravel()
    if not abs(errors.sum()) <= allowed:
        warnings.warn(
            "The scores of some rows miss the change in the output by more than 5%, because "
            'the output jumps, is rounded or is NaN. `method="occlusion"` needs no gradient.',
            stacklevel=2,
        )
    return shares[:0]


def _gradient_input(gated: Gated, target: Target) -> np.ndarray:
    return evaluate(gated, target, np.arange(len(gated)), lambda _: 1, slopes=True)[1]


def _occlusion(gated: Gated, target: Target) -> np.ndarray:
    """A block's fall is shared among its numbers."""
    own = (span.start + _blocks(x)[None] for span, x in zip(gated.spans, gated.inputs, strict=True))
    blocks = np.unique(flat(own)[0], return_inverse=True)[1]
    sizes = np.array([np.bincount(blocks[x], minlength=blocks.max() + 2) for x in gated.free])
    sizes[:, -1] = 1  # The last hides nothing.
    values, (rows, hidden) = np.zeros(sizes.shape), np.nonzero(sizes)
    values[rows, hidden] = evaluate(gated, target, rows, lambda at: blocks != hidden[at, None])
    return ((values[:, -1:] - values) / np.maximum(sizes, 1))[:, blocks]


def _blocks(one: Input) -> np.ndarray:
    """For one row, a number for each id, stretch of a channel, or patch of an image."""
    shape = counts = one.values.shape[1:]
    if one.padding is None and len(shape) > 1:
        channels = shape[-1] if len(shape) == 2 and shape[-1] <= _MOST_BLOCKS // 8 else 1
        side = round((_MOST_BLOCKS / channels) ** (1 / (len(shape) - 1)))
        counts = (*(min(size, side) for size in shape[:-1]), channels)
    return _stretched(np.arange(math.prod(counts)).reshape(counts), shape)


def _stretched(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return x[np.ix_(*(np.arange(n) * own // n for n, own in zip(shape, x.shape, strict=True)))]


def _by_attention(method: str, gated: Gated, target: Target) -> np.ndarray:
    """The weight that the last layers give each step: alone, or followed back to the input."""
    one = read(gated.model, gated.fed([x.values for x in gated.inputs]), required=False)
    flow, series = Flow(one), next((x.values.shape for x in gated.inputs if x.values.ndim == 3), ())
    uses = flow.times_gradients(target) if one.uses and method == "gradient_attention" else one.uses
    maps = maps_of(uses, len(gated), series[2] if series else 0)[0]
    flow.follow(maps, series)
    last = [x for x in maps if x.is_last and x.kind != "channels"]
    found = [[y for x in last for y in _spread(x, method, over)] for over in gated.inputs]
    if not any(found):
        raise NoAttention(
            f'`method="{method}"` needs a layer that attends over the steps, patches or channels '
            f"of the inputs, and '{gated.model.name}' has none. The default method needs none."
        )
    pairs = zip(found, gated.inputs, strict=True)
    return flat(np.mean(own, axis=0) if own else 0 * x.free for own, x in pairs)


def _spread(one: Map, method: str, over: Input) -> Iterator[np.ndarray]:
    """The weights in the shape of the input, if the keys are its steps, patches or channels."""
    shape, weights = over.values.shape, one.weights.mean(axis=1)
    if method != "attention" and one.rollout is not None:
        weights = one.rollout
    elif method != "attention" and one.kind == "self":
        weights = rollout([one.weights])
    asking = (one.queries & one.reach)[..., None]
    weights = (weights * asking).sum(axis=1) / np.maximum(asking.sum(axis=1), 1)
    if one.on_channels:
        weights = weights[:, None]
    elif one.channels is not None and method == "attention":
        weights = one.channels.swapaxes(1, 2)
    elif grid := grid_of(one, shape[1:3] if len(shape) == 4 else None, None):
        weights = weights[:, -math.prod(grid) :].reshape(-1, *grid)
    sizes = np.array([*weights.shape, *[1] * len(shape)][: len(shape)])
    fits = sizes == shape if over.padding is not None or len(shape) == 2 else sizes <= shape
    if weights.ndim <= len(shape) and fits.all() and over.free.any():
        yield _stretched(weights.reshape(sizes), shape) * sizes.prod() / np.prod(shape)


_BY_GATES = {
    "integrated_gradients": _integrated_gradients,
    "occlusion": _occlusion,
    "gradient_input": _gradient_input,
}
METHODS: dict[str, Callable[[Gated, Target], np.ndarray]] = _BY_GATES | {
    name: functools.partial(_by_attention, name)
    for name in ("attention", "rollout", "gradient_attention")
}
