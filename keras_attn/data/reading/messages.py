"""Errors and warnings that say where in a file the trouble is."""

import inspect
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

MAX_ROW_CHARACTERS = 5_000_000

_NAME_IT = "encoding with encoding= (--encoding)."
CURE_FOR_ENCODING = f"Save the file as UTF-8, or name its {_NAME_IT}"
CURE_FOR_GUESS = f"If that is wrong, name the {_NAME_IT}"

_DATA_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def refusal(path: Path, line: int | None, problem: str) -> ValueError:
    """Return the error to raise. `problem` ends with the cure."""
    return ValueError(f"{path}: {problem}" if line is None else f"{path}, line {line}: {problem}")


def row_too_long(path: Path, line: int | None) -> ValueError:
    return refusal(
        path,
        line,
        f"a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Put each record on a line of its own, close any open quote, or split the text.",
    )


def warn(path: Path, message: str) -> None:
    """Warn from the caller's own line, however deep in the readers this is."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_DATA_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"{path}: {message}", stacklevel=level)


def some(items: Sequence[object], most: int = 5) -> str:
    """List the first few items."""
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def excerpt(text: str, width: int = 40) -> str:
    """Quote the start of a text."""
    return repr(text if len(text) <= width else text[:width] + "...")
