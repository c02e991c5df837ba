"""Excel's xlsx workbooks."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_attn.data.reading import messages
from keras_attn.data.reading.messages import Rank, Row, refusal
from keras_attn.data.reading.textfile import open_bytes

_FIXED_DIGITS = re.compile(r"0+(?:\.(0+))?")


def best_sheet(path: Path, rank: Rank, as_shown: bool) -> list[Row]:
    """Return the rows of the one visible sheet that holds the data."""
    sheets = {title: rows for title, rows in _visible_sheets(path, as_shown).items() if rows}
    levels = {title: rank(rows[: messages.TOP_ROWS])[:1] for title, rows in sheets.items()}
    titles = [title for title in sheets if levels[title] == max(levels.values())]
    if len(titles) > 1:
        problem = f"the data could be in any of the sheets {titles}. Save one in a file of its own."
        raise refusal(path, None, problem)
    return sheets[titles[0]] if titles else []


def _visible_sheets(path: Path, as_shown: bool) -> dict[str, list[Row]]:
    from openpyxl import load_workbook

    # openpyxl remarks on styles and extensions.
    with open_bytes(path) as file, warnings.catch_warnings(action="ignore"):
        try:
            problem = messages.TOO_LARGE
            parts = zipfile.ZipFile(file).infolist()
            if sum(part.file_size for part in parts) <= messages.MAX_FILE_BYTES:
                sheets = load_workbook(file, read_only=True, data_only=True).worksheets
                visible = (sheet for sheet in sheets if sheet.sheet_state == "visible")
                return {sheet.title: list(_rows(sheet, as_shown)) for sheet in visible}
        except MemoryError:
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
            problem = f"this is a zip archive or a damaged workbook ({error}). Unpack it, or save "
            problem += "it again as xlsx or CSV."
    raise refusal(path, None, problem)


def _rows(sheet: Any, as_shown: bool) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    for number, row in enumerate(sheet.iter_rows(), start=1):
        cells = [_text(cell, as_shown) for cell in row]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


def _text(cell: Any, as_shown: bool) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error, such as #N/A
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if as_shown and (digits := _FIXED_DIGITS.fullmatch(cell.number_format or "")):
            return f"{value:0{len(digits[0])}.{len(digits[1] or '')}f}"
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
