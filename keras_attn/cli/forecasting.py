"""Windows of a series `(steps, columns)`, and simple forecasts. NaN is an empty cell."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

if TYPE_CHECKING:
    import pandas as pd

Forecaster = Callable[[np.ndarray], np.ndarray]


class Windows(NamedTuple):
    """Stretches of one column each: `(windows, steps)` and the `(windows, horizon)` that follow."""

    past: np.ndarray
    future: np.ndarray


def made_up_series() -> "pd.DataFrame":
    """200 days of a shop, by the hour. Its thermometer sometimes fails."""
    import pandas as pd

    rng = np.random.default_rng(0)
    hours = np.arange(200 * 24)
    daylight = -np.cos(2 * np.pi * hours / 24)
    weather = np.convolve(rng.normal(size=len(hours) + 199), np.hanning(200) / 4, "valid")
    temperature = 15 + 4 * daylight + weather + rng.normal(0, 0.5, len(hours))
    temperature[rng.random(len(hours)) < 0.02] = np.nan
    is_weekend = hours // 24 % 7 >= 5
    visitors = rng.poisson(5 + daylight.clip(0) * np.where(is_weekend, 70, 30))
    times = pd.date_range("2024-01-01", periods=len(hours), freq="h", name="time")
    return pd.DataFrame({"visitors": visitors, "temperature": temperature}, times, dtype=float)


def cut_windows(
    series: np.ndarray, start: int, steps: int, horizon: int, most: int | None = None
) -> Windows:
    """Each window whose future lies from row `start` on and is not empty, or `most` at random."""
    windows = sliding_window_view(series[start - steps :], steps + horizon, axis=0)
    known = sliding_window_view(np.isfinite(series[start:]), horizon, axis=0).any(-1)
    chosen = np.argwhere(known)
    if most and len(chosen) > most:
        chosen = np.random.default_rng(0).choice(chosen, most, replace=False)
    return Windows(*np.split(windows[*chosen.T], [steps], axis=1))


def find_season(series: np.ndarray, longest: int) -> int:
    """The lag at which the series comes back nearest to itself, or 1 if it never turns back."""
    lags, gap = range(1, min(longest, 400) + 2), {}  # A year of days, at most.
    for lag in lags:
        squares = np.square(series[lag:] - series[:-lag])
        gap[lag] = np.inf if np.isnan(squares).all() else np.nanmean(squares)
    dips = [lag for lag in lags[1:-1] if gap[lag - 1] > gap[lag] <= gap[lag + 1]]
    # Noise has dips too, but shallow ones.
    dips = [lag for lag in dips if gap[lag] < 0.65 * max(map(gap.__getitem__, range(1, lag)))]
    best = min(dips, key=gap.__getitem__, default=1)
    # Two cycles fit as well as one, and by chance may fit better.
    near = gap[best] + 0.1 * np.median(list(gap.values()))
    return next((lag for lag in dips if best % lag == 0 and gap[lag] <= near), 1)


def repeat_season(past: np.ndarray, season: int, horizon: int) -> np.ndarray:
    """The last season, again and again. The window's mean stands in for an empty cell."""
    last = past[:, -season:]
    return np.where(np.isnan(last), _level(past), last)[:, np.arange(horizon) % season]


def linear_model(train: Windows) -> Forecaster:
    """A ridge regression from a window to its future, both less the window's mean."""
    level = _level(train.past)
    x, y = (np.nan_to_num(part - level).astype("float64") for part in train)
    kernel = np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y)
    # Empty cells of the future counted as zeros, which shrank the forecast by their share.
    kernel /= np.isfinite(train.future).mean(0).clip(1e-6)
    return lambda past: np.nan_to_num(past - _level(past)) @ kernel + _level(past)


def errors(
    forecasters: Mapping[str, Forecaster], series: np.ndarray, start: int, steps: int, horizon: int
) -> dict[str, float]:
    """Each one's mean squared error over the known cells of all windows from row `start` on."""
    sums, count = dict.fromkeys(forecasters, 0.0), 0
    for column in series.T:  # All at once could fill the memory.
        past, future = cut_windows(column[:, None], start, steps, horizon)
        known = np.isfinite(future)
        count += int(known.sum())
        for name, forecast in forecasters.items() if known.any() else ():
            sums[name] += float(np.square(forecast(past) - future)[known].sum(dtype="float64"))
    return {name: total / count for name, total in sums.items()}


def forecast_rows(table: "pd.DataFrame", future: np.ndarray) -> Iterator[list[Any]]:
    """A header, then each row of `future` after its time, which goes on from those of `table`."""
    index, is_dated = table.index, table.index.dtype.kind == "M"
    step = index.freq if is_dated else index[-1] - index[-2]
    has_hours = is_dated and not index.is_normalized
    yield [index.name or "step", *table.columns]
    for ahead, row in enumerate(future, start=1):
        time = index[-1] + ahead * step
        yield [time.date() if is_dated and not has_hours else time, *row]


def _level(past: np.ndarray) -> np.ndarray:
    return np.nansum(past, 1, keepdims=True) / np.isfinite(past).sum(1, keepdims=True).clip(1)
