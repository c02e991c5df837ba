"""Excel's xlsx workbooks."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_attn.data.reading import messages, tables
from keras_attn.data.reading.messages import Row, refusal
from keras_attn.data.reading.request import Request
from keras_attn.data.reading.textfile import open_bytes

_FIXED_DIGITS = re.compile(r"0+(?:\.(0+))?")


def read_workbook(path: Path, request: Request) -> Iterator[Row]:
    """Yield the wanted cells of each row of the one sheet that holds the data."""
    sheets = {title: rows for title, rows in _visible_sheets(path).items() if rows}
    titles = list(sheets)
    for locate in (tables.full_header, tables.find_header):
        tops = {title: sheets[title][: tables.HEADER_ROWS] for title in titles}
        if found := [title for title in titles if locate(tops[title], request) is not None]:
            titles = found
            break
    if len(titles) > 1:
        problem = f"the data could be in any of the sheets {titles}. Save one in a file of its own."
        raise refusal(path, None, problem)
    # No separator can shift a cell here, so a note beside the table is harmless.
    return tables.read_table(path, sheets[titles[0]] if titles else [], request, ragged=True)


def _visible_sheets(path: Path) -> dict[str, list[Row]]:
    from openpyxl import load_workbook

    # openpyxl remarks on styles and extensions.
    with open_bytes(path) as file, warnings.catch_warnings(action="ignore"):
        try:
            if not (problem := _past_a_limit(zipfile.ZipFile(file))):
                sheets = load_workbook(file, read_only=True, data_only=True).worksheets
                return {s.title: list(_rows(s)) for s in sheets if s.sheet_state == "visible"}
        except MemoryError:
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
            problem = f"this is a zip archive or a damaged workbook ({error}). Unpack it, or save "
            problem += "it again as xlsx or CSV."
    raise refusal(path, None, problem)


def _past_a_limit(archive: zipfile.ZipFile) -> str | None:
    """Look for too much XML, or a long stretch without a tag, before openpyxl loads it whole."""
    parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
    if sum(part.file_size for part in parts) > messages.MAX_FILE_BYTES:
        return messages.TOO_LARGE
    for part in map(archive.open, parts):
        stretch = 0
        while chunk := part.read(1 << 20):
            stretch = 0 if b"<" in chunk else stretch + len(chunk)
            if stretch > 4 * messages.MAX_ROW_CHARACTERS:
                return messages.TOO_LONG
    return None


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    for number, row in enumerate(sheet.iter_rows(), start=1):
        if cells := tables.trimmed([_shown(cell) for cell in row]):
            yield number, cells


def _shown(cell: Any) -> str:
    """Return a cell as the sheet shows it."""
    value = cell.value
    if value is None or cell.data_type == "e":  # an error, such as #N/A
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if digits := _FIXED_DIGITS.fullmatch(cell.number_format or ""):
            return f"{value:0{len(digits[0])}.{len(digits[1] or '')}f}"
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
