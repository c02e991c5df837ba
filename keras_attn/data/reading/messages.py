"""Rows, the limits on a file, and errors and warnings that say where in it the trouble is."""

import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

MAX_FILE_BYTES = 2_000_000_000
MAX_ROW_CHARACTERS = 5_000_000
MAX_COLUMNS = 20_000
TOP_ROWS = 200  # These show the separator and the sheet.
SAMPLE_ROWS = 1000  # These show what each column holds.

SEPARATOR_OPTION, QUOTE_OPTION = "separator= (--separator)", "quote= (--quote)"

TOO_LARGE = f"it holds more than the limit of {MAX_FILE_BYTES:,} bytes. Give a part of it."
TOO_LONG = (
    f"a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
    "Put each record on a line of its own, close any open quote, or split the text."
)
TOO_WIDE = f"there are more columns than the limit of {MAX_COLUMNS:,}. Keep those that you need."

# A line's number, or words such as "record 3" where there are no lines. A row has cells there.
Place = int | str
Row = tuple[Place, list[str]]
# How well a table's first rows suit a reader: nothing, or a level from 1 and what breaks ties.
Rank = Callable[[list[Row]], tuple[int, ...]]

_DATA_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def is_filled(cells: list[str]) -> bool:
    """Whether a row counts. One empty cell does: it is an empty text in a table of one column."""
    return cells == [""] or any(map(str.strip, cells))


def too_many_fields(path: Path, place: Place, found: int, expected: int) -> ValueError:
    problem = (
        f"too many fields: {found} where the table has {expected} columns. Put double quotes "
        "around a cell that holds the separator, or name every column in a header. If the file "
        f"has another separator or quote, give {SEPARATOR_OPTION} or {QUOTE_OPTION}."
    )
    return refusal(path, place, problem)


def refusal(path: Path, place: Place | None, problem: str) -> ValueError:
    """Return the error to raise. `problem` ends with the cure."""
    return ValueError(f"{path}, {where([place])}: {problem}" if place else f"{path}: {problem}")


def warn(path: Path, message: str) -> None:
    """Warn from the caller's own line, however deep in the readers this is."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_DATA_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"{path}: {message}", stacklevel=level)


def where(places: Sequence[Place]) -> str:
    return some(places) if isinstance(places[0], str) else f"line {some(places)}"


def counted(rows: Sequence[Place]) -> str:
    return "1 row" if len(rows) == 1 else f"{len(rows):,} rows"


def some(items: Sequence[object], most: int = 5) -> str:
    """List the first few items."""
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def excerpt(text: str) -> str:
    """Quote the start of a text."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listing(names: Sequence[str], positions: Sequence[int] | None = None) -> str:
    """List columns by position and name."""
    return some([f"{i}: {excerpt(names[i])}" for i in positions or range(len(names))], most=12)
