"""Rows, the limits on a file, and errors and warnings that say where in it the trouble is."""

import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

MAX_FILE_BYTES = 2_000_000_000
MAX_ROW_CHARACTERS = 5_000_000
MAX_COLUMNS = 20_000
TOP_ROWS = 200  # These show the separator and the sheet.
SAMPLE_ROWS = 1000  # These show what each column holds.

GIVE_SEPARATOR = "If no comma, semicolon or tab parts the columns, give separator= (--separator)."
TOO_LARGE = f"it holds more than the limit of {MAX_FILE_BYTES:,} bytes. Give a part of it."
TOO_LONG = (
    f"a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
    "Put each record on a line of its own, close any open quote, or split the text."
)
TOO_WIDE = f"there are more columns than the limit of {MAX_COLUMNS:,}. Keep those that you need."
TOO_MANY_FIELDS = (
    "too many fields: {} where the table has {} columns. Put double quotes around a cell that "
    "holds the separator, or name every column in a header. If the file has another separator or "
    "quote, give separator= (--separator) or quote= (--quote)."
)

# A line's number, or words such as "record 3" where there are no lines. A row has cells there.
Place = int | str
Row = tuple[Place, list[str]]
# How well a table's first rows suit a reader: nothing, or a level from 1 and what breaks ties.
Rank = Callable[[list[Row]], tuple[int, ...]]


def need(library: str, extra: str, job: str) -> None:
    if not find_spec(library):
        raise ImportError(f"{job} needs {library}: pip install 'keras-attn[{extra}]'")


def refusal(path: Path, place: Place | None, problem: str) -> ValueError:
    """Return the error to raise. `problem` ends with the cure."""
    return ValueError(f"{path}, {where([place])}: {problem}" if place else f"{path}: {problem}")


def warn(path: Path, message: str) -> None:
    """Warn from the caller's own line, however deep in the readers this is."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(f"{Path(__file__).parents[1]}{os.sep}"):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"{path}: {message}", stacklevel=level)


def where(places: Sequence[Place]) -> str:
    return some(places) if isinstance(places[0], str) else f"line {some(places)}"


def some(items: Sequence[object], most: int = 5) -> str:
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listing(names: Sequence[str], positions: Sequence[int] | None = None) -> str:
    return some([f"{i}: {excerpt(names[i])}" for i in positions or range(len(names))], most=12)
