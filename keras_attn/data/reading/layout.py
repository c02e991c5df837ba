"""Where the rows of a series lie among titles, headers, units, totals and notes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from keras_attn.data.reading import files
from keras_attn.data.reading.columns import name_key
from keras_attn.data.reading.files import Row, excerpt, refusal, warn
from keras_attn.data.reading.numbers import is_missing, is_number
from keras_attn.data.reading.tables import Table, evenness, filled, reach

_CALENDAR = (
    "year/yr/jahr/année/año/年 quarter/qtr month/mnth/mo/monat/mois/mes/月 week/woche/周 "
    "day/dy/tag/jour/día/日 hour/hr/stunde minute weekday/dayofweek"
)
CALENDAR = {name: x.split("/")[0] for x in _CALENDAR.split() for name in x.split("/")}
_TIME = "date time datetime timestamp ds t step period datum zeit uhrzeit fecha heure 日期 时间"
TIME_NAMES = set(_TIME.split())

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# Enough to tell a column of dates from one of numbers or words.
is_date = re.compile(
    r"([a-z]+,? )?(\d{1,4}([-/]|\. ?)\d\d?\3\d{1,4}(?<!\.\d{3})\b|\d{4}([-/]\d\d?\b|年| ?-?[qmw]\d)"
    rf"|\d\d?[-/]\d{{4}}\b|q\d\W*\d{{4}}|(\d+\w*\W+)?{_MONTH}\W*\d|\d+\W*{_MONTH}"
    r"|(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d((\d\d){0,3}$|\D))|\d{4}-\d\d-\d\dT",
    re.IGNORECASE,
).match
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|mean|average|avg|合计|总计)\b", re.I)


def mostly(test: Callable[[str], Any], cells: Iterable[str]) -> bool:
    """Whether `test` holds for half of the cells that are not missing."""
    results = [bool(test(cell)) for cell in cells if not is_missing(cell)]
    return any(results) and 2 * sum(results) >= len(results)


def holds_numbers(cells: pd.Series) -> bool:
    """Among the distinct cells, a much-used mark such as `<0.5` does not hide the numbers."""
    spread = cells.iloc[:: len(cells) // 2000 + 1]
    return mostly(is_number, spread) or mostly(is_number, cells.unique()[:2000])


def rank(top: list[Row]) -> tuple[int, ...]:
    """The best separator lays bare the most numbers and dates."""
    first, *rows = [cells for _, cells in top] or [[]]
    # Under a single name, 1,5 is one number, unless what stands first counts the rows.
    if len(first) == 1 and all(re.fullmatch(r"-?[\d.]+( \d+)?", " ".join(x)) for x in rows):
        starts = [int(re.sub(r"\D", "", cells[0]) or 0) for cells in rows]
        if any(x[1:] for x in rows) and {abs(b - a) for a, b in pairwise(starts)} != {1}:
            return ()
    cells = (_clean(cell) for cell in chain(first, *rows) if not re.search("[;\t|]", cell))
    count = sum(map(_is_value, cells))
    return (1, count, evenness(top) == 1) if count > 1 else ()


def series_cells(path: Path, table: Table) -> pd.DataFrame:
    """Return the cells of the rows of data, under their names and beside their places."""
    rows = [(place, list(map(_clean, cells))) for place, cells in table.rows]
    width = max((len(cells) for _, cells in rows), default=0)
    rows = [(place, cells + [""] * (width - len(cells))) for place, cells in rows]
    sample = [cells for _, cells in rows[: files.SAMPLE_ROWS] if any(map(_is_value, cells))]
    columns = list(zip(*sample[len(sample) // 3 :], strict=True))  # Past any titles.
    if not (body := [i for i, column in enumerate(columns) if mostly(_is_value, column)]):
        problem = "found no rows of numbers. Give a header and a row for each step."
        raise refusal(path, None, f"{problem} {files.GIVE_SEPARATOR}")

    dated = [i for i in body if mostly(is_date, columns[i])]
    start, end = _extent([cells for _, cells in rows], body, dated)
    start = 1 if table.has_header else start
    if not dated:
        _refuse_times_across(path, rows[: start + 1])
    header = rows[0] if table.has_header else _header(rows[:start], body)
    if skipped := [row[0] for row in rows[:start] + rows[end:] if any(row[1]) and row != header]:
        warn(path, f"skipped {files.where(skipped)}, as neither the header nor a step.")

    place, names = header or (None, [""] * width)
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise refusal(path, place, f"two columns are named {excerpt(twice[0])}. Rename one.")
    data = {place: cells for place, cells in rows[start:end] if not (header and cells == names)}
    named = reach(names) or width
    # In a sheet no separator can shift a cell, so a note beside the table is harmless.
    if table.separator and (wide := [place for place in data if any(data[place][named:])]):
        raise refusal(path, wide[0], files.TOO_MANY_FIELDS.format(width, named))
    names = [name or f"column {i + 1}" for i, name in enumerate(names)]
    return pd.DataFrame(list(data.values()), list(data), names, object).iloc[:, :named]


def _extent(rows: list[list[str]], body: list[int], dated: list[int]) -> tuple[int, int]:
    """Return where the data starts and ends. `body` are the columns of numbers and dates."""
    key, is_key = (dated[0], is_date) if dated else (body[0], _is_value)

    def has_value(cells: list[str]) -> bool:
        return any(_is_value(cells[i]) for i in body) and not _names_time(cells)

    def is_step(cells: list[str]) -> bool:
        """A mistyped date has a digit, which the name of a total or a note seldom has."""
        has_time = not dated or re.search(r"\d", cells[key])
        is_total = any(map(_TOTAL.match, cells))
        return bool(is_date(cells[key]) or (has_value(cells) and has_time and not is_total))

    whole = (i for i, x in enumerate(rows) if is_key(x[key]) and filled(x) >= min(2, len(body)))
    start = next(whole, 0)
    while start > 1 and has_value(rows[start - 1]):  # A gap or a typo makes no row a header.
        start -= 1
    return start, next((i + 1 for i in range(len(rows))[::-1] if is_step(rows[i])), start)


def _header(above: list[Row], body: list[int]) -> Row | None:
    """Of the rows above the data, the header has the most names, and is first in its block."""

    def merit(index: int) -> tuple[int, ...]:
        place, cells = above[index]
        names = {cells[i] for i in body if not is_missing(cells[i])}
        blank_lines = int(above[-1][0]) - int(place) - sum(any(x) for _, x in above[index + 1 :])
        return len(names), _names_time(cells), filled(cells), -blank_lines

    header = above[max(range(len(above)), key=merit)] if above else None
    # One cell over several columns is a title.
    return header if header and any(header[1][body[-1] > 0 :]) else None


def _names_time(cells: list[str]) -> bool:
    return any(name_key(x) in TIME_NAMES or name_key(x) in CALENDAR for x in cells)


def _refuse_times_across(path: Path, top: list[Row]) -> None:
    for place, cells in top:
        years = [int(cell) for cell in cells if re.fullmatch(r"(19|20)\d\d", cell)]
        count = sum(bool(is_date(x) or re.fullmatch(_MONTH, x, re.IGNORECASE)) for x in cells)
        count += len(years) * (len({b - a for a, b in pairwise(years)} - {0}) == 1)
        if count > max(2, filled(cells) / 3):
            cure = "Transpose the table, so that each row is a time and each column a series."
            raise refusal(path, place, f"the times run across the columns. {cure}")


def _is_value(cell: str) -> bool:
    return bool(is_number(cell) or is_date(cell))


def _clean(cell: str) -> str:
    """Some exports end their rows with stray separators."""
    if not cell.isascii() and not re.search(r"[^\W\d]", cell):  # A name keeps its µ and its ².
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    return unicodedata.normalize("NFC", cell).strip().rstrip(",;")
