"""CSV and TSV: finding the separator and cutting rows into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from keras_attn.data.reading.messages import MAX_ROW_CHARACTERS, refusal, row_too_long, warn
from keras_attn.data.reading.quoting import Record, uses_quoting
from keras_attn.data.reading.roles import Request, Row
from keras_attn.data.reading.tables import filled_rows, find_header, full_header, read_table
from keras_attn.data.reading.textfile import TextFile

_SEPARATORS = "\t;,"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,; ]*\n?', re.IGNORECASE)
_SNIFFED_ROWS = 200


def read_delimited(file: TextFile, request: Request) -> Iterator[Row]:
    """Yield the wanted cells of each record of a CSV or TSV file."""
    # The limit is global, so it is only ever raised. `_records` enforces ours.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    separator = _declared_separator(file) or _find_separator(file, request)
    if separator is None:
        return _plain_lines(file, request)
    is_quoted = separator != "\t" or uses_quoting(file.path, _records(file, separator))
    rows = _quoted_rows(file, separator) if is_quoted else _unquoted_rows(file)
    return read_table(file.path, rows, request, ragged=False)


def _declared_separator(file: TextFile) -> str | None:
    match = _SEP_LINE.fullmatch(next(file.lines(), ""))
    return match[1] if match else None


def _table_lines(file: TextFile) -> Iterator[str]:
    """Yield the lines, with Excel's `sep=` line blanked so that the others keep their numbers."""
    lines = file.lines()
    first = next(lines, "")
    yield "\n" if _SEP_LINE.fullmatch(first) else first
    yield from lines


def _find_separator(file: TextFile, request: Request) -> str | None:
    """Return the separator that reveals a header, or else that cuts the rows most evenly."""
    samples = {separator: _sample(file, separator) for separator in _SEPARATORS}
    samples = {separator: sample for separator, sample in samples.items() if sample}
    headers = {}
    for separator, sample in samples.items():
        index = find_header(sample, request)
        if index is not None:
            is_full = full_header(sample, request) is not None
            line, names = sample[index]
            headers[separator] = (is_full, -line, len(names))
    if headers:
        # A header of one name ties, and then the tab, being first, leaves commas in the text.
        return max(headers, key=lambda separator: headers[separator])

    evenness = {separator: _evenness(sample) for separator, sample in samples.items()}
    if evenness.get("\t", 0) >= 0.5:
        return "\t"
    comma, semicolon = evenness.get(",", 0), evenness.get(";", 0)
    # A test file may be bare sentences, and many of those hold a comma.
    if max(comma, semicolon) < (0.9 if request.is_test else 0.3):
        if max(comma, semicolon) >= 0.5:
            warn(file.path, "found no header or even columns, so each whole line is one text.")
        return None
    if comma == semicolon:
        problem = "the separator could be a comma or a semicolon. Add a first line sep=, or sep=;"
        raise refusal(file.path, 1, problem)
    return "," if comma > semicolon else ";"


def _sample(file: TextFile, separator: str) -> list[Row]:
    """Return the first rows as this separator cuts them. A row that it cannot is one cell."""
    records = _records(file, separator)
    rows = (
        (line, _fallback(raw, separator) if cells is None else cells)
        for line, raw, cells in records
    )
    return list(islice(filled_rows(rows), _SNIFFED_ROWS))


def _fallback(raw: list[str], separator: str) -> list[str]:
    return raw[0].rstrip("\n").split("\t") if separator == "\t" else [raw[0]]


def _evenness(sample: list[Row]) -> float:
    widths = Counter(len(cells) for _, cells in sample if len(cells) > 1)
    return max(widths.values(), default=0) / len(sample)


class _RecordTooLong(Exception):
    pass


def _records(file: TextFile, separator: str) -> Iterator[Record]:
    """Parse the file with quotes as syntax, carrying on past records that do not parse."""
    raw: list[str] = []
    size = 0

    def feed() -> Iterator[str]:
        nonlocal size
        for text in _table_lines(file):
            raw.append(text)
            size += len(text)
            if size > MAX_ROW_CHARACTERS + 1:
                raise _RecordTooLong
            yield text

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except (csv.Error, _RecordTooLong):
            yield line, raw, None
        else:
            yield line, raw, cells if raw[0].strip() else []
        line, raw, size = line + len(raw), [], 0


def _quoted_rows(file: TextFile, separator: str) -> Iterator[Row]:
    for line, raw, cells in _records(file, separator):
        if cells is not None:
            yield line, cells
        elif sum(map(len, raw)) > MAX_ROW_CHARACTERS:
            raise row_too_long(file.path, line)
        else:
            raise refusal(
                file.path,
                line,
                "a cell opens with a quote that does not close at the cell's end. "
                'Put quotes around the whole cell, and double those inside it: "a ""big"" cat".',
            )


def _unquoted_rows(file: TextFile) -> Iterator[Row]:
    for line, text in enumerate(_table_lines(file), start=1):
        if text.strip():
            yield line, text.rstrip("\n").split("\t")


def _plain_lines(file: TextFile, request: Request) -> Iterator[Row]:
    """Yield each line as an input with no answer. Inner blank lines keep their place."""
    if not request.is_test or len(request.roles) > 2:
        yield from read_table(file.path, _unquoted_rows(file), request, ragged=False)
        return
    texts = [text.strip() for text in file.lines()]
    while texts and not texts[-1]:
        texts.pop()
    for line, text in enumerate(texts, start=1):
        yield line, [text, ""]
