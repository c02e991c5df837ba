"""The times of a series: reading them from its columns, and finding its regular steps."""

import datetime
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_attn.data.reading.messages import excerpt, refusal, warn

IN_FILE_ORDER = "To take each row as the next step, give none as time_column= (--time-column)."
_FORMAT_OPTION = "date_format= (--date-format)"
_CLOCK = re.compile(
    r"(?P<day>.*?)(?:[ ,T_]+(?P<h>\d\d?)(?::(?P<m>\d\d)(?::(?P<s>[\d.]+))?|(?= ?[ap]m))"
    r" ?(?P<half>[ap]m)? ?(?:Z|UTC|GMT)? ?(?:(?P<zone>[-+]\d\d):?(?P<zone_m>\d\d)?)?)?$",
    re.IGNORECASE,
)
_WEEKDAY = r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b"
# With a hyphen for whatever stands between the parts.
_FORMATS = """
    %Y-%m-%d %d-%m-%Y %m-%d-%Y %y-%m-%d %d-%m-%y %m-%d-%y %d-%b-%Y %b-%d-%Y %Y-%b-%d %d-%b-%y
    %b-%d-%y %Y-%m %m-%Y %Y-%b %b-%Y %b-%y %y-%b %Y-m-%m %G-w-%V-%u
"""
_PACKED_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def read_times(path: Path, name: str, cells: pd.Series, date_format: str | None) -> pd.Series:
    """Return the time in each cell. Of 01/02/2024's readings, the one with even steps is taken."""
    if date_format and re.search("%[HI]", date_format):
        times = pd.to_datetime(cells, format=date_format, errors="coerce", utc="%z" in date_format)
        readings = {date_format: times}
    else:
        days, clock, zone = _day_and_clock(cells)
        readings = {x: (y + clock).dt.tz_localize(zone) for x, y in _dates(days, date_format)}
    fullest = max(readings.values(), key=lambda times: times.count())
    if fullest.hasnans:
        place = fullest.isna().idxmax()
        problem = f"{excerpt(name)} holds {excerpt(cells[place])}, which is no time that we know."
        cure = f"Correct it, or give a pattern such as %d/%m/%Y as {_FORMAT_OPTION}."
        raise refusal(path, place, f"{problem} {cure} {IN_FILE_ORDER}")

    costs = {x: _unevenness(times) for x, times in readings.items() if not times.hasnans}
    spans = {
        x: np.ptp(_seconds(readings[x])) for x in costs if costs[x] <= 1.05 * min(costs.values())
    }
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


def regular_steps(path: Path, times: pd.Series) -> tuple[np.ndarray, pd.Index]:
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
        raise refusal(path, times.index[at], f"{problem} {IN_FILE_ORDER}")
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


def _dates(cells: pd.Series, date_format: str | None) -> Iterator[tuple[str, pd.Series]]:
    """Yield each format, and the dates as it reads them."""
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
    text = re.sub(_WEEKDAY, "", cell.lower())
    if quarter := re.search(r"q0?([1-4])", text):
        return f"{re.sub(r'q0?[1-4]|[^0-9]', '', text)}-{3 * int(quarter[1]) - 2}"
    parts = [x if x.isdecimal() else x[:3] for x in re.findall(r"\d+|[a-z]+", text)]
    return "-".join(parts + ["1"] * (parts[1:-1] == ["w"]))


def _day_and_clock(cells: pd.Series) -> tuple[pd.Series, pd.Series, str | None]:
    """Return each cell's date as text, its time of day, and the time zone of those."""
    parts = cells.str.extract(_CLOCK)
    clock = parts.drop(columns=["day", "half"]).apply(pd.to_numeric, errors="coerce").fillna(0)
    half = parts["half"].map(lambda x: str(x).lower())
    hours = clock.h.where(parts["half"].isna(), clock.h % 12 + 12 * (half == "pm"))
    seconds = 3600 * hours + 60 * clock.m + clock.s
    # Where the clocks change, days are even in local time, and hours only in UTC.
    is_universal = clock.zone.nunique() > 1 and seconds.nunique() > 1
    seconds -= is_universal * (3600 * clock.zone + 60 * np.sign(clock.zone) * clock.zone_m)
    return (
        parts["day"],
        pd.to_timedelta(seconds, "s").dt.round("us"),
        "UTC" if is_universal else None,
    )


def _seconds(times: pd.Series) -> np.ndarray:
    return (times - times.iloc[0]).dt.total_seconds().to_numpy()


def _unevenness(times: pd.Series) -> float:
    """Return how many usual steps it takes to go through the times in the file's order."""
    gaps = np.abs(np.diff(_seconds(times.drop_duplicates())))
    return gaps.sum() / np.quantile(gaps, 0.5, method="lower") if len(gaps) else 0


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
