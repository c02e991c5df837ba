"""The one table reader: any form of file, told by its content, as rows of text cells."""

import csv
import datetime
import io
import json
import re
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from keras_attn.data.reading import files
from keras_attn.data.reading.files import Place, Rank, Row, excerpt, refusal, warn

_SEP_LINE = re.compile(r'"?sep=(.)"?[,; ]*\n?', re.IGNORECASE)
_ALIGNED_NUMBERS = re.compile(r"[-+\d.eE ]*(\.\d+ |\d  )[-+\d.eE ]*")
_NO_RECORD = re.compile(rf"\s*|```\w*\n?|{_SEP_LINE.pattern}", re.IGNORECASE)
_OPEN_QUOTE = (
    "a cell opens with a quote that does not close at the cell's end. Put quotes around the whole "
    'cell, and double those inside it: "a ""big"" cat". If quotes are only text in this file, give '
    "none as quote= (--quote)."
)
_JSON_OPENING = re.compile(r'(\[\s*)?\{\s*(["\'].*?["\']\s*:|\}?$)|\[$|\[\s*".*\],?$')
_REMARKS = ("//", "#", "```")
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
    raw = files.read_bytes(path)
    if raw.startswith(b"PK\x03\x04"):
        return Table(_best_sheet(path, io.BytesIO(raw), rank, as_shown))
    if raw.startswith(b"PAR1\x15"):
        return Table(_record_rows(path, _parquet(path, io.BytesIO(raw))), has_header=True)
    lines = files.read_lines(path, raw, form.encoding)
    if not (top := files.first_lines(lines, 5)):
        raise refusal(path, None, "the file is empty. Export it again.")
    first = next((line for line in top if not line.startswith(_REMARKS)), "")
    # In a TSV whose texts are JSON, a tab and the label come after the object.
    is_json = _JSON_OPENING.match(first) and ("\t" not in first or first.endswith(("}", "]")))
    if is_json and first.startswith("["):
        array = _parse_json(path, re.sub("(?m)^(//|```).*", "", "".join(lines)))
        return Table(_record_rows(path, _numbered(array)), has_header=True)
    if len(longest := max(lines, key=len)) > files.MAX_ROW_CHARACTERS + 1:
        raise refusal(path, lines.index(longest) + 1, files.TOO_LONG)
    if is_json:
        texts = enumerate((line.strip().removesuffix(",") for line in lines), start=1)
        items = ((n, _parse_json(path, x, n)) for n, x in texts if x and not x.startswith(_REMARKS))
        return Table(_record_rows(path, items), has_header=True)
    separator = form.separator or _find_separator(lines, form.quote, rank)
    return Table(_csv_rows(path, lines, separator, form.quote), False, lines, separator)


def _csv_rows(path: Path, lines: list[str], separator: str, quote: str | None) -> Iterator[Row]:
    if quote is None:
        quote = '"' if separator in ",;" or _uses_quotes(path, lines, separator) else ""
    for line, raw, cells in _records(lines, separator, quote):
        if cells is None:
            is_long = sum(map(len, raw)) > files.MAX_ROW_CHARACTERS
            raise refusal(path, line, files.TOO_LONG if is_long else _OPEN_QUOTE)
        if len(cells) > files.MAX_COLUMNS:
            raise refusal(path, line, files.TOO_WIDE)
        yield line, cells


def _find_separator(lines: Sequence[str], quote: str | None, rank: Rank) -> str:
    """Return the separator that ranks highest, or else that cuts the rows most evenly.

    CleverCSV and pandas know no header, so they cut a lone column of `1,5` or `well, yes` in two.
    """
    if declared := _SEP_LINE.fullmatch(lines[0]):
        return declared[1]

    def merit(separator: str) -> tuple[float, ...]:
        top = sample(lines, separator, quote)
        share = evenness(top)
        return rank(top) or (0, separator == "\t" and share >= 0.5, share * (share >= 0.3))

    is_aligned = _ALIGNED_NUMBERS.fullmatch(files.first_lines(lines, files.TOP_ROWS)[-1][:1000])
    # In a tie the tab wins, which leaves commas in the text.
    return max("\t;,|" + " " * bool(is_aligned), key=merit)


def sample(lines: Sequence[str], separator: str, quote: str | None) -> list[Row]:
    """Return the first rows as this separator cuts them, whatever is wrong with them."""
    records = islice(_records(lines, separator, '"' if quote is None else quote), files.TOP_ROWS)
    cut = ((line, cells or raw[0].rstrip("\n").split(separator)) for line, raw, cells in records)
    return [(line, cells[: files.MAX_COLUMNS]) for line, cells in cut if is_row(cells)]


def is_row(cells: list[str]) -> bool:
    """Whether a row counts. One empty cell does: it is an empty text in a table of one column."""
    return any(map(str.strip, cells)) or cells == [""]


def evenness(top: list[Row]) -> float:
    """Return the share of the rows that have the commonest width above one cell."""
    widths = Counter(len(cells) for _, cells in top if len(cells) > 1)
    return max(widths.values(), default=0) / max(len(top), 1)


def _records(
    lines: Sequence[str], separator: str, quote: str
) -> Iterator[tuple[int, Sequence[str], list[str] | None]]:
    """Yield each record's line number, raw lines, and cells (None if it does not parse)."""
    opens_quote = re.compile(f"(?:^|{re.escape(separator)}) *{re.escape(quote)}").search
    # `csv` takes one character, so NUL, which no line holds, stands for a longer separator.
    mark = "\0" if separator[1:] else separator
    marked = (line.replace(separator, mark) for line in lines)
    options: dict = {"quotechar": quote or None, "skipinitialspace": True, "strict": True}
    reader = csv.reader(marked, delimiter=mark, **options)
    while (start := reader.line_num) < len(lines):
        text, limit = lines[start], csv.field_size_limit(files.MAX_ROW_CHARACTERS)
        try:
            cells = next(reader)
        except csv.Error:
            cells = None
        finally:
            csv.field_size_limit(limit)  # It is the whole process's.
        if not (quote and quote in text and opens_quote(text)):
            # Unlike `csv`, this keeps the space after a comma that belongs to a text.
            cells = text.rstrip("\n").split(None if separator == " " else separator)
        elif cells and mark != separator:
            cells = [cell.replace(mark, separator) for cell in cells]
        if not _NO_RECORD.fullmatch(text):
            yield start + 1, lines[start : reader.line_num], cells


def _uses_quotes(path: Path, lines: Sequence[str], separator: str) -> bool:
    """Whether quotes are syntax, as spreadsheets write them, or text, as corpora have them."""
    uses = defaultdict(list)
    for line, raw, cells in _records(lines, separator, '"'):
        uses["text" if cells is None else _use_of_quotes(raw, cells, separator)].append(line)
    syntax, text = uses["syntax"], uses["text"]
    if syntax and text:
        doubt = f"line {syntax[0]} quotes a cell, but line {text[0]} has a bare quote"
        warn(path, f'{doubt}. The commoner use is followed. Give " or none as quote= (--quote).')
    if syntax or text:
        return len(syntax) >= len(text)
    # A program that quotes without need does so in every row, the header perhaps aside.
    return not (uses["needless"] and uses["none"][1:])


def _use_of_quotes(raw: Sequence[str], cells: list[str], separator: str) -> str:
    if '"' not in raw[0]:
        return "none" if len(cells) > 1 else ""
    ends_are_rows = min(raw[0].count(separator), raw[-1].count(separator)) >= max(1, len(cells) - 1)
    if ends_are_rows and (len(raw) > 1 or len(cells) == 1):  # As syntax, it would swallow rows.
        return "text"
    pieces = raw[0].split(separator)
    if len(raw) > 1 or len(pieces) != len(cells):
        return "syntax"
    if starts := [x.lstrip(" ")[0] for x, cell in zip(pieces, cells, strict=True) if '"' in cell]:
        return "syntax" if '"' in starts else "text"
    return "" if re.search("[,;]", raw[0]) else "needless"  # Excel quotes commas even in a TSV.


def as_cell(value: Any) -> str:
    if isinstance(value, str):  # Half an emoji, from a text cut short, cannot be encoded later.
        return value if value.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", value)
    if isinstance(value, list | dict):
        return Several(json.dumps(value, ensure_ascii=False, default=as_cell))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    return "" if value is None or value != value else text  # NaN is not itself.


def _record_rows(path: Path, items: Iterable[tuple[Place, Any]]) -> Iterator[Row]:
    """Yield the names of the fields, and then each record's cells. Case is no part of a name."""
    records = ((place, _fields(path, place, item)) for place, item in items if item != {})
    if not (top := list(islice(records, files.SAMPLE_ROWS))):
        return
    known = {key.casefold() for key in top[0][1]}
    later = {key.casefold(): key for _, record in top for key in record}
    keys = [*top[0][1], *(key for folded, key in later.items() if folded not in known)]
    if len(keys) > files.MAX_COLUMNS:
        raise refusal(path, None, files.TOO_WIDE)
    yield top[0][0], keys
    for place, record in chain(top, records):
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


def _parse_json(path: Path, text: str, line: int | None = None) -> Any:
    try:
        return _JSON.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        kind, cause = "object" if line else "array", getattr(error, "msg", "nested too deeply")
        problem = f"this is not one whole JSON {kind} ({cause}). {_GIVE_RECORDS}"
        raise refusal(path, line or getattr(error, "lineno", None), problem) from None


def _parquet(path: Path, file: io.BytesIO) -> Iterator[tuple[Place, Any]]:
    files.need("pyarrow", "parquet", f"{path}: reading Parquet")
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        if sum(group.total_byte_size for group in groups) > files.MAX_FILE_BYTES:
            raise refusal(path, None, files.TOO_LARGE)
        yield from _numbered(row for batch in table.iter_batches(256) for row in batch.to_pylist())
    except (ArrowException, OSError) as error:
        problem = f"this Parquet file is damaged ({error}). Copy or save it again."
        raise refusal(path, None, problem) from None


def _best_sheet(path: Path, file: io.BytesIO, rank: Rank, as_shown: bool) -> list[Row]:
    """Return the one visible sheet that holds the data. pandas would lose its numbers' formats."""
    from openpyxl import load_workbook

    try:
        if not (problem := _past_a_limit(zipfile.ZipFile(file))):
            with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
                book = load_workbook(file, read_only=True, data_only=True)
                visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
                sheets = {sheet.title: _sheet_rows(sheet, as_shown) for sheet in visible}
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        problem = f"this is a zip archive or a damaged workbook ({error!r}). Save it again as CSV."
    if problem:
        raise refusal(path, None, problem)
    levels = {title: rank(rows[: files.TOP_ROWS])[:1] for title, rows in sheets.items() if rows}
    if len(titles := [title for title in levels if levels[title] == max(levels.values())]) > 1:
        raise refusal(path, None, f"the data could be in any of the sheets {titles}. Keep one.")
    return sheets[titles[0]] if titles else []


def _past_a_limit(archive: zipfile.ZipFile) -> str | None:
    """Look for too much XML, or for a long stretch with no tag, before openpyxl loads it whole."""
    if sum(part.file_size for part in archive.infolist()) > files.MAX_FILE_BYTES:
        return files.TOO_LARGE
    size = 4 * files.MAX_ROW_CHARACTERS
    parts = (archive.open(name) for name in archive.namelist() if name.endswith(".xml"))
    blocks = (block for part in parts for block in iter(partial(part.read, size), b""))
    return files.TOO_LONG if any(len(x) == size and b"<" not in x for x in blocks) else None


def _sheet_rows(sheet: Any, as_shown: bool) -> list[Row]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    rows = enumerate(([_sheet_cell(x, as_shown) for x in row] for row in sheet.iter_rows()), 1)
    return [(number, cells[:length]) for number, cells in rows if (length := reach(cells))]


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
