"""Which columns of a series tell the time, and putting its rows on their steps."""

import re
from pathlib import Path

import pandas as pd

from keras_attn.data.reading.layout import CALENDAR, TIME_NAMES, is_date, mostly
from keras_attn.data.reading.messages import SAMPLE_ROWS, excerpt, refusal, warn
from keras_attn.data.reading.roles import INDEX_NAMES, name_key
from keras_attn.data.reading.times import IN_FILE_ORDER, read_times, regular_steps

_COUNTER_NAMES = {*INDEX_NAMES, "column1", "obs", "instant", "rownames", "indexlevel0"}


def find_times(
    path: Path, cells: pd.DataFrame, chosen: str | None, date_format: str | None
) -> tuple[list[str], pd.Series | None]:
    """Return the columns that tell the time or count the rows, and each row's time if known."""
    top = cells[:SAMPLE_ROWS]
    parts = {part: name for name in cells if (part := _calendar_part(name, top[name]))}
    named = [name for name in cells if name_key(name) in TIME_NAMES]
    dated = [name for name in cells if mostly(is_date, top[name])]
    counters = [name for name in cells if _counts_rows(name, top[name])]
    others = [*parts.values(), *counters]
    if chosen == "none":
        return [*dated, *named[:1], *others], None

    name = chosen or next(iter(dated), "")
    if name in dated or (name and date_format):
        text = cells[name]
    elif not name and "year" in parts and parts.keys() & {"month", "week", "quarter"}:
        name, text = "date", _date_in_parts(cells, parts)
    else:
        steps = named + [parts[x] for x in ("year", "week", "day", "month", "hour") if x in parts]
        for name in [chosen] if chosen else [*steps, *counters]:
            if (times := _other_times(path, name, cells[name], date_format, chosen)) is None:
                continue
            is_cycle = name in parts.values() and name != parts.get("year") and times.dtype == int
            if is_cycle and (times.is_unique or not _tells_apart(times, cells)):
                times = _unwrapped(times)
            return [name, *others], times.rename(name)
        if steps:
            warn(path, f"{excerpt(steps[0])} tells no order, so the rows must run oldest first.")
        return others, None

    clocks = [x for x in cells if x != name and _is_time_of_day(x, top[x])]
    if text.duplicated().any() and clocks:
        text = text + " " + cells[clocks[0]].str.replace(r"^(\d+)\.(\d+)\.", r"\1:\2:", regex=True)
    elif text.duplicated().any() and "hour" in parts:
        minutes = cells[parts["minute"]].str.zfill(2) if "minute" in parts else "00"
        text = text + " " + cells[parts["hour"]] + ":" + minutes
    return [name, *clocks, *others], read_times(path, name, text, date_format).rename(name)


def on_steps(
    path: Path, readings: pd.DataFrame, times: pd.Series, cells: pd.DataFrame
) -> pd.DataFrame:
    """Return a row for each step, from the oldest. `cells` may tell rows of one time apart."""
    if (twice := times.duplicated()).any():
        conflicts = twice & ~_repeats(times, readings)
        if times.dtype.kind == "M" and conflicts.mean() < 0.01:  # Clocks go back early on a Sunday.
            conflicts &= (times.dt.day_of_week != 6) | ~times.dt.hour.between(1, 3)
        if conflicts.any():
            cure = "Keep one row for each time."
            if name := _tells_apart(times, cells):
                cure = f"{excerpt(name)} tells the rows apart: give each value a file or a column."
            problem = f"the time {times[conflicts].iloc[0]} has a second row."
            raise refusal(path, conflicts.idxmax(), f"{problem} {cure} {IN_FILE_ORDER}")
        warn(path, f"rows that repeat a time, first {times[twice].iloc[0]}, count as their mean.")
        readings, times = readings.groupby(times).transform("mean"), times[~twice]
    times = times.sort_values()
    steps, index = regular_steps(path, times)
    table = readings.loc[times.index].set_axis(steps).reindex(range(len(index)))
    return table.set_axis(index.rename(times.name))


def _repeats(times: pd.Series, cells: pd.DataFrame | pd.Series) -> pd.Series:
    return pd.concat([times, cells], axis=1, ignore_index=True).duplicated()


def _tells_apart(times: pd.Series, cells: pd.DataFrame) -> str | None:
    """Return the column, such as a shop's, in which the rows of each time differ."""
    kinds = cells.nunique().sort_values()
    names = (x for x, n in kinds.items() if n <= len(cells) / 2 or _numbers(cells[x]).isna().all())
    return next((x for x in names if not _repeats(times, cells[x]).any()), None)


def _calendar_part(name: str, cells: pd.Series) -> str | None:
    """`HR` may be a heart rate, and statistics offices write `Q01` or `M01` as a `period`."""
    part = CALENDAR.get(name_key(name))
    if mostly(re.compile(r"[QM]\d\d?").fullmatch, cells) and name_key(name) in TIME_NAMES:
        return "quarter"
    return None if part == "hour" and (_numbers(cells) > 24).any() else part


def _date_in_parts(cells: pd.DataFrame, parts: dict[str, str]) -> pd.Series:
    year = cells[parts["year"]]
    if "month" in parts:
        text = year + "-" + cells[parts["month"]]
        return text + "-" + cells[parts["day"]] if "day" in parts else text
    name = "week" if "week" in parts else "quarter"
    return year + "-" + cells[parts[name]].str.replace(r"^(?=\d)", name[0], regex=True)


def _other_times(
    path: Path, name: str, cells: pd.Series, date_format: str | None, chosen: str | None
) -> pd.Series | None:
    """Return the times in a column that holds no usual dates, or None if it tells no order."""
    counts, key = _numbers(cells), name_key(name)
    if counts.count() <= len(cells) / 2:
        has_years = cells.str.contains(r"\d{4}").any()
        return read_times(path, name, cells, date_format) if chosen or has_years else None
    if cells.str.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])").all():
        return read_times(path, name, cells, date_format)
    known = counts.dropna()
    is_sorted = known.is_monotonic_increasing or known.is_monotonic_decreasing
    # Unsorted numbers under a name such as `time` may be durations.
    is_count = not (known % 1).any() and (known.is_unique or key in CALENDAR)
    if not (chosen or is_sorted or is_count):
        return None
    if counts.hasnans:
        place = counts.isna().idxmax()
        raise refusal(path, place, f"{excerpt(name)} holds {excerpt(cells[place])}, not a time.")
    if key.startswith("dat") and counts.between(20_000, 80_000).all():  # A spreadsheet's days.
        return pd.to_datetime(counts, unit="D", origin="1899-12-30").dt.round("s")
    for unit, scale in (("s", 1), ("ms", 1000)):
        if counts.between(1e8 * scale, 4e9 * scale).all():
            return pd.to_datetime(counts, unit=unit)
    return counts if (counts % 1).any() else counts.astype(int)


def _unwrapped(counts: pd.Series) -> pd.Series:
    """Count on where weeks or hours start again, as in 51, 52, 1."""
    gaps, period = counts.diff(), counts.max() + (counts.min() == 0)
    way = 1 if (gaps == 1).sum() >= (gaps == -1).sum() else -1
    is_sorted = counts.is_monotonic_increasing or counts.is_monotonic_decreasing
    return counts if is_sorted else counts + way * period * (way * gaps < 0).cumsum()


def _counts_rows(name: str, cells: pd.Series) -> bool:
    """Whether a column named such as `No` or `Week number` goes in even steps."""
    words = set(re.findall(r"[^\W_]{2,}", name.casefold()))
    if name_key(name) not in _COUNTER_NAMES and words.isdisjoint([*TIME_NAMES, *CALENDAR]):
        return False
    gaps = _numbers(cells).diff().round(9).value_counts()
    is_even = len(gaps) > 0 and gaps.iloc[0] > 0.9 * (len(cells) - 1) and gaps.index[0] != 0
    return is_even and (len(cells) > 4 or abs(gaps.index[0]) == 1)


def _is_time_of_day(name: str, cells: pd.Series) -> bool:
    # 18.00.00 could as well be a date, but for its column's name.
    dotted = r"|\d\d\.\d\d\.\d\d" if name_key(name) in TIME_NAMES else ""
    return mostly(re.compile(rf"\d\d?:\d\d.*{dotted}").fullmatch, cells)


def _numbers(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
