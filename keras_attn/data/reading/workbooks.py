"""Excel's xlsx workbooks."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from keras_attn.data.reading.messages import MAX_ROW_CHARACTERS, refusal, row_too_long
from keras_attn.data.reading.roles import Request, Row
from keras_attn.data.reading.tables import (
    HEADER_ROWS,
    filled_rows,
    find_header,
    full_header,
    read_table,
)
from keras_attn.data.reading.textfile import open_bytes

ZIP_SIGNATURE = b"PK\x03\x04"

_CHUNK_BYTES = 1 << 20
_FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?")


def read_workbook(path: Path, request: Request) -> Iterator[Row]:
    """Yield the wanted cells of each row of the one sheet that holds the data."""
    rows = _data_sheet(path, _sheets(path), request)
    for line, cells in rows:
        if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
            raise row_too_long(path, line)
    # No separator can shift a cell here, so a note beside the table is harmless.
    return read_table(path, rows, request, ragged=True)


def _sheets(path: Path) -> dict[str, list[Row]]:
    """Return the rows of each visible sheet that has any."""
    from openpyxl import load_workbook

    with open_bytes(path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl's remarks on styles and extensions
        try:
            if not _has_huge_cell(file):
                book = load_workbook(file, read_only=True, data_only=True)
                visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                sheets = {sheet.title: list(filled_rows(_rows(sheet))) for sheet in visible}
                return {title: rows for title, rows in sheets.items() if rows}
        except MemoryError:
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
            raise refusal(
                path,
                None,
                "this is a zip archive or a damaged workbook, not a sound xlsx file. "
                "Unpack it, or save it again as xlsx or CSV.",
            ) from error
    raise row_too_long(path, None)


def _has_huge_cell(file: IO[bytes]) -> bool:
    """Look for a long stretch without a tag, before openpyxl loads it whole."""
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.endswith(".xml"):
                with archive.open(name) as part:
                    stretch = 0
                    while chunk := part.read(_CHUNK_BYTES):
                        stretch = 0 if b"<" in chunk else stretch + len(chunk)
                        if stretch > 4 * MAX_ROW_CHARACTERS:
                            return True
    return False


def _data_sheet(path: Path, sheets: dict[str, list[Row]], request: Request) -> list[Row]:
    titles = list(sheets)
    for locate in (full_header, find_header):
        samples = {title: sheets[title][:HEADER_ROWS] for title in titles}
        if found := [title for title in titles if locate(samples[title], request) is not None]:
            titles = found
            break
    if len(titles) > 1:
        problem = f"the data could be in any of the sheets {titles}. Save one in a file of its own."
        raise refusal(path, None, problem)
    return sheets[titles[0]] if titles else []


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    for number, row in enumerate(sheet.iter_rows(), start=1):
        cells = [_shown(cell) for cell in row]
        while cells and not cells[-1].strip():
            cells.pop()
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
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _number(value: float, number_format: str) -> str:
    if match := _FIXED_DIGITS.fullmatch(number_format):
        decimals = match[2] or ""
        return f"{value:0{len(number_format)}.{len(decimals)}f}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
