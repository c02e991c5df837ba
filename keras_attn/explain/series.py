"""A model's weights under the series that it read."""

from typing import Any

import numpy as np
from keras import ops

from keras_attn.explain.naming import Cut, as_names
from keras_attn.explain.views import Series, Track
from keras_attn.layers.core import checks


def checked_series(series: Any, channels: Any) -> tuple[np.ndarray, list[str]]:
    """`(batch, steps, channels)` with NaN for a gap, and a name for each channel."""
    try:
        values = np.asarray(ops.convert_to_numpy(series), "float64")
    except (TypeError, ValueError) as error:
        raise ValueError(f"`series` must be an array of numbers: {error}") from error
    if values.ndim not in (2, 3) or 0 in values.shape[1:]:
        raise ValueError(
            "`series` must be (batch, steps) or (batch, steps, channels). For one series, pass "
            f"`series[None]`. Received: shape {values.shape}"
        )
    values = np.atleast_3d(np.where(np.isfinite(values), values, np.nan))
    count = values.shape[2]
    numbered = [f"channel {n}" for n in range(count)] if count > 1 else ["series"]
    names = numbered if channels is None else as_names(channels)
    if len(names) != count:
        raise ValueError(f"`channels` must name each of the {count}. Received: {len(names)} names")
    return values, names


def checked_pair(name: str, pair: Any, meaning: str) -> tuple[int, int] | None:
    """None, or two sizes."""
    if pair is None:
        return None
    if np.shape(pair) != (2,):
        raise ValueError(f"`{name}` must be the pair ({meaning}). Received: {name}={pair!r}")
    return checks.size(name, pair[0]), checks.size(name, pair[1])


def series_view(
    values: np.ndarray,
    channels: list[str],
    steps: list[str],
    cuts: list[Cut],
    patch: tuple[int, int] | None,
) -> Series:
    """Lines for `(steps, channels)` values, and a track for each cut.

    Steps that every layer masks are gaps, and those at either end are left out.
    """
    count = len(steps)
    whole = [cut for cut in cuts if cut.source.keys.shape[1] == count]
    real = np.full(count, not whole)
    for cut in whole:
        real[cut.keys.places] = True
    first, last = np.flatnonzero(real)[[0, -1]]
    kept = slice(first, last + 1)

    tracks = []
    for cut in cuts:
        found = [_track(cut, channels)]
        if cut.source.is_last and cut.rollout is not None:
            reached = cut.in_place(cut.rollout[cut.reach].mean(axis=0))
            found.append(Track(f"{cut.source.name} · rollout", reached, [], reached[None][:0]))
        tracks += [_placed(track, count, kept, patch) for track in found]
    return Series(np.where(real[:, None], values, np.nan)[kept], channels, steps[kept], tracks)


def _track(cut: Cut, channels: list[str]) -> Track:
    source, rows, by_row = cut.source, [], cut.weights[:0, 0]
    queries = "queries" if cut.reach.all() else "the queries that reach the output"
    means = [queries] * (source.kind != "pooling") + [f"{source.head_name}s"] * (
        len(cut.weights) > 1
    )
    if source.channels is not None:
        rows, by_row = channels, source.channels[cut.row][:, cut.keys.places]
        means = [", ".join(means), "channels"] if means else ["channels"]
    elif source.kind == "cross":
        rows, by_row = cut.queries.captions("query"), cut.weights.mean(axis=0)
    elif source.kind == "pooling" and len(cut.weights) > 1:
        rows, by_row = list(cut.rows()), cut.weights[:, 0]
    title = f"{source.name} · mean over {' and '.join(means)}" if means else source.name
    received = cut.weights[:, cut.reach].mean(axis=(0, 1))
    return Track(title, cut.in_place(received), rows, cut.in_place(by_row))


def _placed(track: Track, steps: int, kept: slice, patch: tuple[int, int] | None) -> Track:
    keys = len(track.weights)
    if keys == steps:
        return track._replace(weights=track.weights[kept], row_weights=track.row_weights[:, kept])
    length, stride = patch or (steps / keys, steps / keys)
    if (keys - 1) * stride >= steps:
        raise ValueError(
            f"With `patch={patch}`, the {keys} keys of a layer run past the "
            f"{steps} steps of `series`."
        )
    size = f"patches of {length:g} steps" if length % 1 == 0 else f"{keys} keys, spread evenly"
    title = f"{track.title} · {size}"
    return track._replace(title=title, start=-int(kept.start), stride=stride, length=length)
