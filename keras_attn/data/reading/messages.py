"""The limits on a file, and errors and warnings that say where in it the trouble is."""

import inspect
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

MAX_FILE_BYTES = 2_000_000_000
MAX_ROW_CHARACTERS = 5_000_000
MAX_COLUMNS = 20_000

TOO_LARGE = f"it holds more than the limit of {MAX_FILE_BYTES:,} bytes. Give a part of it."
TOO_LONG = (
    f"a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
    "Put each record on a line of its own, close any open quote, or split the text."
)
TOO_WIDE = f"there are more columns than the limit of {MAX_COLUMNS:,}. Keep those that you need."

# A line's number, or words such as "record 3" where there are no lines. A row has cells there.
Place = int | str
Row = tuple[Place, list[str]]

_DATA_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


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
    return f"line {some(places)}" if isinstance(places[0], int) else some(places)


def counted(rows: Sequence[Place]) -> str:
    return "1 row" if len(rows) == 1 else f"{len(rows):,} rows"


def some(items: Sequence[object], most: int = 5) -> str:
    """List the first few items."""
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def excerpt(text: str) -> str:
    """Quote the start of a text."""
    return repr(text if len(text) <= 40 else text[:40] + "...")
