"""The times of a series: finding and reading them, and putting each row on its step."""

import datetime
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_attn.data.reading.columns import INDEX_NAMES, name_key
from keras_attn.data.reading.files import SAMPLE_ROWS, excerpt, refusal, warn
from keras_attn.data.reading.layout import CALENDAR, TIME_NAMES, is_date, mostly

_IN_FILE_ORDER = "To take each row as the next step, give none as time_column= (--time-column)."
_FORMAT_OPTION = "date_format= (--date-format)"
_CLOCK = re.compile(
    r"(?P<day>.*?)(?:[ ,t_]+(?P<h>\d\d?)(?::(?P<m>\d\d)(?::(?P<s>\d+\.?\d*))?|(?= ?[ap]m))"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)? ?(?:(?P<zone>[-+]\d\d):?(?P<zone_m>\d\d)?)?)?$"
)
_WEEKDAY = r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b"
# With a hyphen for whatever stands between the parts.
_FORMATS = """
    %Y-%m-%d %d-%m-%Y %m-%d-%Y %y-%m-%d %d-%m-%y %m-%d-%y %d-%b-%Y %b-%d-%Y %Y-%b-%d %d-%b-%y
    %b-%d-%y %Y-%m %m-%Y %Y-%b %b-%Y %b-%y %y-%b %Y-m-%m %G-w-%V-%u
"""
_PACKED_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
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
            if (times := _other_times(path, cells[name], date_format, chosen)) is None:
                continue
            is_cycle = name in parts.values() and name != parts.get("year") and times.dtype == int
            if is_cycle and (times.is_unique or not _tells_apart(times, cells)):
                times = _unwrapped(times)
            return [name, *others], times.rename(name)
        if steps:
            warn(path, f"{excerpt(steps[0])} tells no order, so the rows must run oldest first.")
        return others, None

    clocks = [x for x in cells if x != name and _is_time_of_day(top[x])]
    if text.duplicated().any() and clocks:
        text = text + " " + cells[clocks[0]].str.replace(r"^(\d+)\.(\d+)\.", r"\1:\2:", regex=True)
    elif text.duplicated().any() and "hour" in parts:
        minutes = cells[parts["minute"]].str.zfill(2) if "minute" in parts else "00"
        text = text + " " + cells[parts["hour"]] + ":" + minutes
    return [name, *clocks, *others], _read_times(path, text.rename(name), date_format).rename(name)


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


def _other_times(path: Path, cells: pd.Series, date_format: str | None, chosen: str | None) -> Any:
    """Return the times in a column that holds no usual dates, or None if it tells no order."""
    counts, key = _numbers(cells), name_key(cells.name)
    if counts.count() <= len(cells) / 2:
        has_years = cells.str.contains(r"\d{4}").any()
        return _read_times(path, cells, date_format) if chosen or has_years else None
    if cells.str.fullmatch(r"\d{6,}" if date_format else r"(19|20)\d\d(0[1-9]|1[0-2])").all():
        return _read_times(path, cells, date_format)
    known = counts.dropna()
    is_sorted = known.is_monotonic_increasing or known.is_monotonic_decreasing
    # Unsorted numbers under a name such as `time` may be durations.
    is_count = not (known % 1).any() and (known.is_unique or key in CALENDAR)
    if not (chosen or is_sorted or is_count):
        return None
    if counts.hasnans:
        raise _no_time(path, cells, counts)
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
    words = set(re.findall(r"[^\W_]{2,}", name.casefold()))
    if name_key(name) not in _COUNTER_NAMES and words.isdisjoint([*TIME_NAMES, *CALENDAR]):
        return False
    gaps = _numbers(cells).diff().round(9).value_counts()
    is_even = len(gaps) > 0 and gaps.iloc[0] > 0.9 * (len(cells) - 1) and gaps.index[0] != 0
    return is_even and (len(cells) > 4 or abs(gaps.index[0]) == 1)


def _is_time_of_day(cells: pd.Series) -> bool:
    # 18.00.00 could as well be a date, but for its column's name.
    dotted = r"|\d\d\.\d\d\.\d\d" if name_key(cells.name) in TIME_NAMES else ""
    return mostly(re.compile(rf"\d\d?:\d\d.*{dotted}").fullmatch, cells)


def _numbers(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)


def _read_times(path: Path, cells: pd.Series, date_format: str | None) -> pd.Series:
    """Return the time in each cell. Of 01/02/2024's readings, the one with even steps is taken."""
    if date_format and re.search("%[HI]", date_format):
        times = pd.to_datetime(cells, format=date_format, errors="coerce", utc="%z" in date_format)
        readings = {date_format: times}
    else:
        days, clock, zone = _day_and_clock(cells)
        readings = {x: (y + clock).dt.tz_localize(zone) for x, y in _dates(days, date_format)}
    fullest = max(readings.values(), key=lambda times: times.count())
    if fullest.hasnans:
        raise _no_time(path, cells, fullest)

    costs = {x: _unevenness(times) for x, times in readings.items() if not times.hasnans}
    evenest = (x for x in costs if costs[x] <= 1.05 * min(costs.values()))
    spans = {x: np.ptp(_seconds(readings[x])) for x in evenest}
    if "-" not in cells.iloc[0] and spans.get("%d-%m-%y") == spans.get("%y-%m-%d") is not None:
        del spans["%y-%m-%d"]  # 13/01/24 seldom has its year first.
    # Read the other way, the days of 23-01-01 and 23-01-02 would be years.
    first, *rivals = (x for x, span in spans.items() if span <= 100 * min(spans.values()))
    for second in rivals:
        if (differs := readings[first] != readings[second]).any():
            place = differs.idxmax()
            both = " or ".join(f"{readings[x][place]:%d %B %Y}" for x in (first, second))
            cure = f"Give {first} or {second} as {_FORMAT_OPTION}."
            raise refusal(path, place, f"{excerpt(cells[place])} could be {both}. {cure}")
    return readings[first]


def _no_time(path: Path, cells: pd.Series, times: pd.Series) -> ValueError:
    place = times.isna().idxmax()
    problem = f"{excerpt(cells.name)} holds {excerpt(cells[place])}, which is no time that we know."
    cure = f"Correct it, or give a pattern such as %d/%m/%Y as {_FORMAT_OPTION}."
    return refusal(path, place, f"{problem} {cure} {_IN_FILE_ORDER}")


def _dates(cells: pd.Series, date_format: str | None) -> Iterator[tuple[str, pd.Series]]:
    codes, distinct = cells.factorize()
    plain = distinct.map(_plain_date)
    if date_format:
        formats = ["-".join(re.findall(r"(?:%\w)+", date_format.replace("%B", "%b")))]
    elif distinct[0].isdecimal():
        formats = [_PACKED_FORMATS.get(len(distinct[0]), "%Y"), "%y%m%d"]
    else:  # No one writes the month first with full stops.
        is_dotted = re.fullmatch(r"\d+\.\d+\.\d+", distinct[0])
        formats = [x for x in _FORMATS.split() if not (is_dotted and x.startswith("%m"))]
    for pattern in formats:
        dates = pd.to_datetime(plain, format=pattern, errors="coerce")
        if dates.isna().all() and pattern != formats[0]:
            continue
        if "%y" in pattern:  # Python puts 60 in 2060.
            is_late = dates.year > datetime.date.today().year + 15
            dates = dates.where(~is_late, dates - pd.DateOffset(years=100))
        yield pattern, pd.Series(dates[codes], cells.index)


def _plain_date(cell: str) -> str:
    """Return a date's numbers and its month's short name, with hyphens between them."""
    text = re.sub(_WEEKDAY, "", cell)
    if quarter := re.search(r"q0?([1-4])", text):
        return f"{re.sub(r'q0?[1-4]|[^0-9]', '', text)}-{3 * int(quarter[1]) - 2}"
    parts = [x if x.isdecimal() else x[:3] for x in re.findall(r"\d+|[a-z]+", text)]
    return "-".join(parts + ["1"] * (parts[1:-1] == ["w"]))


def _day_and_clock(cells: pd.Series) -> tuple[pd.Series, pd.TimedeltaIndex, str | None]:
    parts = cells.str.lower().str.extract(_CLOCK)
    day, half = parts.pop("day"), parts.pop("half").to_numpy(str)
    hours, minutes, seconds, zone, zone_minutes = np.nan_to_num(parts.to_numpy(float)).T
    hours = np.select([half == "am", half == "pm"], [hours % 12, hours % 12 + 12], hours)
    seconds = 3600 * hours + 60 * minutes + seconds
    # Where the clocks change, days are even in local time, and hours only in UTC.
    is_universal = np.ptp(zone) > 0 and np.ptp(seconds) > 0
    seconds -= is_universal * (3600 * zone + 60 * np.sign(zone) * zone_minutes)
    return day, pd.to_timedelta(seconds, "s").round("us"), "UTC" if is_universal else None


def _seconds(times: pd.Series) -> np.ndarray:
    return (times - times.iloc[0]).dt.total_seconds().to_numpy()


def _unevenness(times: pd.Series) -> float:
    """Return how many usual steps it takes to go through the times in the file's order."""
    gaps = np.abs(np.diff(_seconds(times.drop_duplicates())))
    return gaps.sum() / np.quantile(gaps, 0.5, method="lower") if len(gaps) else 0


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
            raise refusal(path, conflicts.idxmax(), f"{problem} {cure} {_IN_FILE_ORDER}")
        warn(path, f"rows that repeat a time, first {times[twice].iloc[0]}, count as their mean.")
        readings, times = readings.groupby(times).transform("mean"), times[~twice]
    times = times.sort_values()
    steps, index = _regular_steps(path, times)
    table = readings.loc[times.index].set_axis(steps).reindex(range(len(index)))
    return table.set_axis(index.rename(times.name))


def _repeats(times: pd.Series, cells: pd.DataFrame | pd.Series) -> pd.Series:
    return pd.concat([times, cells], axis=1, ignore_index=True).duplicated()


def _tells_apart(times: pd.Series, cells: pd.DataFrame) -> str | None:
    """Return the column, such as a shop's, in which the rows of each time differ."""
    kinds = cells.nunique().sort_values()
    names = (x for x, n in kinds.items() if n <= len(cells) / 2 or _numbers(cells[x]).isna().all())
    return next((x for x in names if not _repeats(times, cells[x]).any()), None)


def _regular_steps(path: Path, times: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return the step of each of the rising `times`, and the time of every step."""
    if len(times) == 1:
        return np.zeros(1, int), pd.Index(times)
    is_dated = times.dtype.kind == "M"
    counts, unit = _calendar_counts(times) if is_dated else (times.to_numpy(float), None)
    gaps = np.diff(counts).round(9)
    sizes = (pd.Series(gaps).mode()[0], *np.quantile(gaps, (0.5, 0.1), method="lower"))
    # A logger may be a little early or late, and a holiday may move a weekly figure.
    misfits = {size: np.abs(gaps / size - np.round(gaps / size).clip(1)) > 0.3 for size in sizes}
    size = min(misfits, key=lambda size: misfits[size].sum())
    strides = np.round(gaps / size)
    at = 1 + (misfits[size] if misfits[size].any() else gaps).argmax()
    jump = f"{times.iloc[at]} follows {times.iloc[at - 1]}"
    if misfits[size].any() or strides.sum() > 10 * len(times) + 100:
        problem = f"the times are not evenly spaced: {jump}. Correct that, or resample them."
        raise refusal(path, times.index[at], f"{problem} {_IN_FILE_ORDER}")
    if strides.max() > max(20, len(times) // 10):
        warn(path, f"{strides.max() - 1:,.0f} steps are missing where {jump}.")

    steps = np.append(0, strides.cumsum()).astype(int)
    last, count, size = times.iloc[-1], steps[-1] + 1, gaps.sum() / steps[-1]
    if not is_dated:
        kind = int if size % 1 == last % 1 == 0 else float
        return steps, pd.Index(last - size * np.arange(count)[::-1], kind)
    if unit is None:
        step = pd.Timedelta(seconds=round(size, 0 if size > 30 else 6))
        return steps, pd.date_range(end=last, periods=count, freq=step)
    return steps, pd.date_range(end=unit.rollback(last), periods=count, freq=unit * round(size))


def _calendar_counts(times: pd.Series) -> tuple[np.ndarray, Any]:
    """Count the times in months, days or working days, and return that unit. None is a second."""
    days, when = _seconds(times) / 86400, times.dt
    gaps, months = np.diff(days), (12 * when.year + when.month).to_numpy()
    if (gaps % 1).any():
        return _seconds(times), None
    is_same_day = when.day.nunique() == 1
    if np.diff(months).all() and np.median(gaps) >= 28 and (is_same_day or (gaps % 7).any()):
        if when.is_month_end.all() or (not is_same_day and when.day.min() > 24):
            return months, pd.offsets.MonthEnd()
        is_inside = is_same_day and when.day.min() > 1
        return months, pd.DateOffset(months=1) if is_inside else pd.offsets.MonthBegin()

    # A day of the week that never has a row is no gap. It takes weeks to tell, but for a weekend.
    is_open = np.isin(range(7), when.day_of_week)
    if days[-1] < 21:
        is_open[:5], is_open[5:] = True, is_open[5:].any() or gaps.max() < 3
    if gaps.min() > 1 or is_open.all():
        return days, pd.offsets.Day()
    dates = when.tz_localize(None).to_numpy("datetime64[D]")
    unit = pd.offsets.CustomBusinessDay(weekmask="".join(str(int(x)) for x in is_open))
    return np.busday_count(dates[0], dates, is_open.tolist()), unit
