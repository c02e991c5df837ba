"""Time series for the forecasting example: a user's CSV file, ETTh1, or a made-up one.

Each is a table of floats, a row for each step from the oldest, with NaN for an empty cell.
"""

import io
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from keras_attn.data.corpora.downloads import corpus_file
from keras_attn.data.reading.messages import excerpt, refusal, warn
from keras_attn.data.reading.textfile import open_text

_ETTH1_ROWS = 14_400  # Papers use the first 20 months of 30 days.
_CLOCK_NAME = re.compile(r"date|day|month|year|time|timestamp|index|step|column 1", re.IGNORECASE)
_SWAP_MARKS = str.maketrans(",.", ".,")
_NUMBER_CURE = "A column to forecast holds only numbers, as -1234.5, and empty cells."
_HEADER_CURE = "The first line must name the columns, and each later one hold a time step."


def etth1() -> pd.DataFrame:
    """Seven hourly readings of a power transformer (Zhou et al. 2021)."""
    return read_series(corpus_file("etth1", "ETTh1.csv"))[:_ETTH1_ROWS]


def made_up_series() -> pd.DataFrame:
    """200 days of a shop, by the hour. Its thermometer sometimes fails."""
    rng = np.random.default_rng(0)
    hours = np.arange(200 * 24)
    daylight = -np.cos(2 * np.pi * hours / 24)
    weather = np.convolve(rng.normal(size=len(hours) + 199), np.hanning(200) / 4, "valid")
    temperature = 15 + 4 * daylight + weather + rng.normal(0, 0.5, len(hours))
    temperature[rng.random(len(hours)) < 0.02] = np.nan
    is_weekend = hours // 24 % 7 >= 5
    visitors = rng.poisson(5 + daylight.clip(0) * np.where(is_weekend, 70, 30))
    return pd.DataFrame({"visitors": visitors, "temperature": temperature}, dtype=float)


def read_series(path: Path) -> pd.DataFrame:
    """The numeric columns of a CSV file. A warning names each other column but that of the time."""
    cells, decimal_comma = _cells(path)
    numbers = cells.apply(lambda x: x.str.translate(_SWAP_MARKS)) if decimal_comma else cells
    numbers = numbers.apply(pd.to_numeric, errors="coerce").astype(float)
    clock, times = _clock(path, cells, numbers)

    problems = {
        name: problem
        for name in cells
        if name != clock and (problem := _problem(cells[name], numbers[name]))
    }
    usable = [name for name in cells if name != clock and name not in problems]
    if not usable:
        found = "".join(f" In {excerpt(x)}, {why}." for x, why in list(problems.items())[:3])
        raise refusal(
            path, None, f"no column can be forecast.{found} {_NUMBER_CURE} {_HEADER_CURE}"
        )
    for name, problem in problems.items():
        warn(path, f"the column {excerpt(name)} is left out: {problem}. {_NUMBER_CURE}")
    lines = cells.index if times is None else _in_order(path, cells, clock, times)
    return numbers.loc[lines, usable].reset_index(drop=True)


def _cells(path: Path) -> tuple[pd.DataFrame, bool]:
    """The cells as text, by line number, and whether numbers are written as 1,5."""
    text = "".join(open_text(path, None).lines())
    blank_lines = len(text) - len(text.lstrip("\n"))
    text = text.strip("\n")
    separator = max(",;\t|", key=re.sub('".*?"', "", text.partition("\n")[0]).count)
    try:
        cells = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            header=None,  # Or pandas would take a row's surplus cells for an index.
            dtype=str,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except ValueError as error:
        problem = str(error).split("C error: ")[-1].strip().rstrip(".")
        raise refusal(path, None, f"this is no table ({problem}). {_HEADER_CURE}") from None

    cells = cells.apply(lambda column: column.str.strip())
    cells = cells.mask(cells == "")
    cells = cells.dropna(axis=1, how="all")  # As after a separator at the end of each line.
    cells.index += 1 + blank_lines
    names = [name if pd.notna(name) else f"column {i + 1}" for i, name in cells.iloc[0].items()]
    if any(re.fullmatch(r"-?\d+[.,]\d+|\d+[-/.]\d+[-/.]\d+.*", name) for name in names):
        raise refusal(path, cells.index[0], f"this is a row of data. {_HEADER_CURE}")
    if twice := [name for name in names if names.count(name) > 1]:
        raise refusal(path, None, f"two columns are named {excerpt(twice[0])}. Rename one.")
    filled = cells[1:].notna().any(axis=1)
    if not filled.any():
        raise refusal(path, None, f"it has no rows. {_HEADER_CURE}")
    rows = cells[1:].set_axis(names, axis=1).loc[filled.idxmax() : filled[::-1].idxmax()]
    return rows, separator == ";" and bool(re.search(r"\d,\d", text))


def _problem(cells: pd.Series, numbers: pd.Series) -> str:
    wrong = cells[cells.notna() & ~np.isfinite(numbers)]
    if len(wrong):
        return f"line {wrong.index[0]} holds {excerpt(wrong.iloc[0])}, which is not a plain number"
    return "" if numbers.notna().any() else "it is empty"


def _clock(path: Path, cells: pd.DataFrame, numbers: pd.DataFrame) -> tuple[str, pd.Series | None]:
    """The name of the column that tells the time, if any, and its times if they can be read."""
    for name in cells:
        given = cells[name].dropna()
        if numbers[name].count() < len(given) / 2 and (times := _dates(given)) is not None:
            return name, times
    first = cells.columns[0]
    if len(cells.columns) > 1 and _CLOCK_NAME.fullmatch(first):
        counts = numbers[first].dropna()
        if counts.is_unique and counts.diff().abs().nunique() == 1:
            return first, counts
        # As 20240131 or "Monday": such steps cannot be checked.
        warn(path, f"the column {excerpt(first)} is taken for the time, and must run oldest first.")
        return first, None
    return "", None


def _dates(cells: pd.Series) -> pd.Series | None:
    """Seconds. 01/02/2024 is read the way that fits more rows, or else gives the evener steps."""
    if not re.search(r"\d{4}|\d+[-/.]\w+[-/.]\d+", cells.iloc[0]):
        return None
    with warnings.catch_warnings(action="ignore"):  # Of the formats that pandas guesses.
        readings = [
            pd.to_datetime(cells, errors="coerce", utc=True, **way)
            for way in ({"format": "ISO8601"}, {"dayfirst": False}, {"dayfirst": True})
        ]
    seconds = [(x - pd.Timestamp(0, tz="UTC")).dt.total_seconds() for x in readings]
    best = min(seconds, key=lambda x: (-x.count(), x.diff().abs().sum()))
    return best if best.count() > len(cells) / 2 else None


def _in_order(path: Path, cells: pd.DataFrame, clock: str, times: pd.Series) -> pd.Index:
    """The lines from the oldest. One with nothing on it is no step."""
    times = times.reindex(cells.dropna(how="all").index)
    if times.isna().any():
        line = times.isna().idxmax()
        found = excerpt(cells[clock].fillna("")[line])
        problem = f"{excerpt(clock)} holds {found}, which is not a time like the others."
        raise refusal(path, line, f"{problem} Correct it, or delete a row that is no time step.")
    times = times.sort_values(kind="stable")
    steps = times.diff()[1:]
    uneven = steps[(steps == 0) | (steps > 1.5 * steps.median())]
    if len(uneven):
        warn(
            path,
            f"{len(uneven):,} of the times repeat or follow a gap, first on line "
            f"{uneven.index[0]}, but each row counts as one step. Give each time one row, with "
            "empty cells for what is missing.",
        )
    return times.index
