"""The one table reader: any form of file, told by its content, as rows of text cells."""

import datetime
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from keras_attn.data.reading import delimited, messages
from keras_attn.data.reading.messages import Place, Rank, Row, excerpt, refusal
from keras_attn.data.reading.textfile import first_lines, read_bytes, read_lines

_JSON_OPENING = re.compile(r'(\[\s*)?\{\s*(["\'].*?["\']\s*:|\}?$)|\[$|\[\s*".*\],?$')
_REMARKS = ("//", "#", "```")
_SURROGATE = re.compile("[\ud800-\udfff]")
_GIVE_RECORDS = "Give an object on each line, or an array of them, like to_json(orient='records')."
# Numbers stay as they are written, so that 1.50 is not 1.5. NaN is Python's missing value.
_JSON = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=lambda name: None, strict=False
)


class Form:
    """What the user says of how a file is written."""

    def __init__(self, encoding: Any = None, separator: Any = None, quote: Any = None) -> None:
        try:
            "a".encode("utf-8" if encoding is None else encoding)
        except LookupError:
            wanted = "a name such as 'utf-8', 'cp1252' or 'gbk'"
            raise ValueError(f"encoding must be {wanted}. Received: {encoding!r}") from None
        # A shell makes a tab and an empty string hard to type.
        separator = "\t" if separator in ("tab", r"\t") else separator
        quote = "" if quote == "none" else quote
        if quote is not None and not (isinstance(quote, str) and quote == quote.strip()[:1]):
            raise ValueError(f"quote must be one character, or 'none'. Received: {quote!r}")
        banned = {"\n", "\r", '"' if quote is None else quote}
        is_text = isinstance(separator, str) and separator and banned.isdisjoint(separator)
        if separator is not None and not is_text:
            wanted = "text such as ';' or '|||', with no quote or line break"
            raise ValueError(f"separator must be {wanted}. Received: {separator!r}")
        self.encoding, self.separator, self.quote = encoding, separator, quote


class Table(NamedTuple):
    """Rows that are cut as they are asked for. Only CSV and its kin have lines and a separator."""

    rows: Iterable[Row]
    has_header: bool = False  # The first row is sure to be one.
    lines: Sequence[str] = ()
    separator: str = ""


class Several(str):
    """A cell that holds a list or an object, as JSON."""


def read_table(path: Path, form: Form, rank: Rank, *, as_shown: bool = True) -> Table:
    """`rank` chooses among separators or sheets. `as_shown` rounds numbers as a sheet does."""
    raw = read_bytes(path)
    if raw.startswith(b"PK\x03\x04"):
        return Table(_best_sheet(path, _sheets(path, io.BytesIO(raw), as_shown), rank))
    if raw.startswith(b"PAR1\x15"):
        return Table(_record_rows(path, _parquet(path, io.BytesIO(raw))), has_header=True)
    lines = read_lines(path, raw, form.encoding)
    if not (top := first_lines(lines, 5)):
        raise refusal(path, None, "the file is empty. Export it again.")
    first = next((line for line in top if not line.startswith(_REMARKS)), "")
    # In a TSV whose texts are JSON, a tab and the label come after the object.
    is_json = _JSON_OPENING.match(first) and ("\t" not in first or first.endswith(("}", "]")))
    if is_json and first.startswith("["):
        items = _parse_json(path, re.sub("(?m)^(//|```).*", "", "".join(lines)))
        return Table(_record_rows(path, _numbered(items)), has_header=True)
    if len(longest := max(lines, key=len)) > messages.MAX_ROW_CHARACTERS + 1:
        raise refusal(path, lines.index(longest) + 1, messages.TOO_LONG)
    if is_json:
        return Table(_record_rows(path, _json_lines(path, lines)), has_header=True)
    separator = form.separator or delimited.find_separator(lines, form.quote, rank)
    return Table(delimited.rows(path, lines, separator, form.quote), False, lines, separator)


def as_cell(value: Any) -> str:
    """Return the value of a record's field as text."""
    if isinstance(value, list | dict):
        return Several(json.dumps(value, ensure_ascii=False, default=as_cell))
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if value is None or value != value:  # NaN
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    # Half an emoji, from a text cut short, cannot be encoded later.
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _record_rows(path: Path, items: Iterable[tuple[Place, Any]]) -> Iterator[Row]:
    """Yield the names of the fields, and then each record's cells. Case is no part of a name."""
    records = ((place, _fields(path, place, item)) for place, item in items if item != {})
    if not (sample := list(islice(records, messages.SAMPLE_ROWS))):
        return
    known = {key.casefold() for key in sample[0][1]}
    later = {key.casefold(): key for _, record in sample for key in record}
    keys = [*sample[0][1], *(key for folded, key in later.items() if folded not in known)]
    if len(keys) > messages.MAX_COLUMNS:
        raise refusal(path, None, messages.TOO_WIDE)
    yield sample[0][0], keys
    for place, record in chain(sample, records):
        if list(record) != keys:
            folded = {key.casefold(): value for key, value in record.items()}
            record = {key: record.get(key, folded.get(key.casefold())) for key in keys}
        yield place, list(map(as_cell, record.values()))


def _fields(path: Path, place: Place, item: Any) -> dict[str, Any]:
    """Lift nested keys, as in `{"translation": {"en": ..., "de": ...}}`, where no others are."""
    if not isinstance(item, dict):
        raise refusal(path, place, f"{excerpt(str(item))} is not a JSON object. {_GIVE_RECORDS}")
    flat = {key: value for key, value in item.items() if not isinstance(value, dict)}
    if len(flat) < len(item) and (len(flat) < 2 or "translation" in item):
        for inner in (value for value in item.values() if isinstance(value, dict)):
            flat = inner | flat
    return flat


def _numbered(records: Iterable[Any]) -> Iterator[tuple[Place, Any]]:
    return ((f"record {number}", record) for number, record in enumerate(records, start=1))


def _json_lines(path: Path, lines: list[str]) -> Iterator[tuple[Place, Any]]:
    for line, text in enumerate((x.strip().removesuffix(",") for x in lines), start=1):
        if text and not text.startswith(_REMARKS):
            yield line, _parse_json(path, text, line)


def _parse_json(path: Path, text: str, line: int | None = None) -> Any:
    """Parse the object on one `line`, or else a whole file's array."""
    try:
        return _JSON.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        kind, cause = "object" if line else "array", getattr(error, "msg", "nested too deeply")
        problem = f"this is not one whole JSON {kind} ({cause}). {_GIVE_RECORDS}"
        raise refusal(path, line or getattr(error, "lineno", None), problem) from None


def _parquet(path: Path, file: io.BytesIO) -> Iterator[tuple[Place, Any]]:
    messages.need("pyarrow", "parquet", f"{path}: reading Parquet")
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        if sum(group.total_byte_size for group in groups) > messages.MAX_FILE_BYTES:
            raise refusal(path, None, messages.TOO_LARGE)
        yield from _numbered(row for batch in table.iter_batches(256) for row in batch.to_pylist())
    except (ArrowException, OSError) as error:
        problem = f"this Parquet file is damaged ({error}). Copy or save it again."
        raise refusal(path, None, problem) from None


def _best_sheet(path: Path, sheets: dict[str, list[Row]], rank: Rank) -> list[Row]:
    levels = {title: rank(rows[: messages.TOP_ROWS])[:1] for title, rows in sheets.items() if rows}
    titles = [title for title in levels if levels[title] == max(levels.values())]
    if len(titles) > 1:
        problem = f"the data could be in any of the sheets {titles}. Save one in a file of its own."
        raise refusal(path, None, problem)
    return sheets[titles[0]] if titles else []


def _sheets(path: Path, file: io.BytesIO, as_shown: bool) -> dict[str, list[Row]]:
    """Return the rows of each visible sheet. pandas would lose their numbers' formats."""
    from openpyxl import load_workbook

    try:
        if not (problem := _past_a_limit(zipfile.ZipFile(file))):
            with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
                sheets = load_workbook(file, read_only=True, data_only=True).worksheets
                visible = (sheet for sheet in sheets if sheet.sheet_state == "visible")
                return {sheet.title: list(_sheet_rows(sheet, as_shown)) for sheet in visible}
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        cure = "Unpack it, or save it again as xlsx or CSV."
        problem = f"this is a zip archive or a damaged workbook ({error!r}). {cure}"
    raise refusal(path, None, problem)


def _past_a_limit(archive: zipfile.ZipFile) -> str | None:
    """Look for too much XML, or for a long stretch with no tag, before openpyxl loads it whole."""
    if sum(part.file_size for part in archive.infolist()) > messages.MAX_FILE_BYTES:
        return messages.TOO_LARGE
    size = 4 * messages.MAX_ROW_CHARACTERS
    parts = (archive.open(name) for name in archive.namelist() if name.endswith(".xml"))
    blocks = (block for part in parts for block in iter(partial(part.read, size), b""))
    return messages.TOO_LONG if any(len(x) == size and b"<" not in x for x in blocks) else None


def _sheet_rows(sheet: Any, as_shown: bool) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    for number, row in enumerate(sheet.iter_rows(), start=1):
        cells = [_sheet_cell(cell, as_shown) for cell in row]
        if length := reach(cells):
            yield number, cells[:length]


def _sheet_cell(cell: Any, as_shown: bool) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error, such as #N/A
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if as_shown and (digits := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format or "")):
            return f"{value:0{len(digits[0])}.{len(digits[1] or '')}f}"
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value).replace("_x000D_", "\r")


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def reach(cells: Sequence[str]) -> int:
    """Return the length of a row without the empty cells at its end."""
    return max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)
