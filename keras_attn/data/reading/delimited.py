"""CSV and its kin: finding the separator and the use of quotes, and cutting rows into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from keras_attn.data.reading.messages import (
    MAX_COLUMNS,
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    TOO_WIDE,
    Row,
    refusal,
    warn,
)
from keras_attn.data.reading.request import QUOTE_OPTION, SEPARATOR_OPTION, Request
from keras_attn.data.reading.tables import find_header, full_header, is_filled, read_table
from keras_attn.data.reading.textfile import TextFile

_SEP_LINE = re.compile(r'"?sep=(.)"?[,; ]*\n?', re.IGNORECASE)
_SNIFFED_ROWS = 200


def read_delimited(file: TextFile, request: Request) -> Iterator[Row]:
    """Yield the wanted cells of each record."""
    # The limit is global, so it is only ever raised. `_records` enforces ours.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    declared = _SEP_LINE.fullmatch(next(file.lines(), ""))
    separator = _find_separator(file, request.separator or (declared and declared[1]), request)
    if separator is None and request.is_test and request.input_count == 1:
        # Each line is an input with no answer, and blank ones before the last keep their place.
        texts = "".join(file.lines()).rstrip().split("\n")
        unknown = [""] * len(request.answers)
        return ((line, [text, *unknown]) for line, text in enumerate(texts, start=1))
    quote = request.quote
    if quote is None:
        is_csv = declared or separator in (",", ";")
        quote = '"' if separator and (is_csv or _uses_quotes(file, separator)) else ""
    return read_table(file.path, _rows(file, separator or "\t", quote), request, ragged=False)


def _records(
    file: TextFile, separator: str, quote: str
) -> Iterator[tuple[int, list[str], list[str] | None]]:
    """Yield each record's line number, raw lines, and cells (None if it does not parse)."""
    raw: list[str] = []
    size = 0
    # `csv` takes one character, so NUL, which no line holds, stands for a longer separator.
    mark = separator if len(separator) == 1 else "\0"

    def feed() -> Iterator[str]:
        nonlocal size
        for number, text in enumerate(file.lines()):
            raw.append("\n" if not number and _SEP_LINE.fullmatch(text) else text)
            if (size := size + len(text)) > MAX_ROW_CHARACTERS + 1:
                raise csv.Error
            yield raw[-1].replace(separator, mark)

    reader = csv.reader(
        feed(), delimiter=mark, quotechar=quote or None, skipinitialspace=True, strict=True
    )
    line = 1
    while True:
        try:
            if (cells := next(reader, None)) is None:
                return
            if mark != separator:
                cells = [cell.replace(mark, separator) for cell in cells]
        except csv.Error:
            cells = None
        if raw[0].strip():
            yield line, raw, cells
        line, raw, size = line + len(raw), [], 0


def _rows(file: TextFile, separator: str, quote: str) -> Iterator[Row]:
    for line, raw, cells in _records(file, separator, quote):
        if cells is None:
            problem = (
                "a cell opens with a quote that does not close at the cell's end. Put quotes "
                'around the whole cell, and double those inside it: "a ""big"" cat". If quotes '
                f"are only text in this file, give none as {QUOTE_OPTION}."
            )
            is_long = sum(map(len, raw)) > MAX_ROW_CHARACTERS
            raise refusal(file.path, line, TOO_LONG if is_long else problem)
        if len(cells) > MAX_COLUMNS:
            raise refusal(file.path, line, TOO_WIDE)
        yield line, cells


def _sample(file: TextFile, separator: str, quote: str | None) -> list[Row]:
    """Return the first rows as this separator cuts them."""
    sample: list[Row] = []
    size = 0
    for line, raw, cells in _records(file, separator, '"' if quote is None else quote):
        cells = cells or ([raw[0]] if separator in ",;" else raw[0].rstrip("\n").split(separator))
        if len(cells) > MAX_COLUMNS or is_filled(cells):
            sample.append((line, cells[: MAX_COLUMNS + 1]))
        size += sum(map(len, raw))
        if size > 2 * MAX_ROW_CHARACTERS or len(sample) == _SNIFFED_ROWS:
            break
    return sample


def _find_separator(file: TextFile, given: str | None, request: Request) -> str | None:
    """Return the separator that reveals a header, or else that cuts the rows most evenly."""
    samples = {mark: _sample(file, mark, request.quote) for mark in ([given] if given else "\t;,")}
    headers, evenness = {}, {}
    for mark, sample in samples.items():
        widths = Counter(len(cells) for _, cells in sample if len(cells) > 1)
        evenness[mark] = max(widths.values(), default=0) / max(len(sample), 1)
        if sample and (index := find_header(sample, request)) is not None:
            line, names = sample[index]
            headers[mark] = (full_header(sample, request) is not None, -int(line), len(names))

    lines = [line[:10_000] for line in islice(filter(str.strip, file.lines()), _SNIFFED_ROWS)]
    is_spaced = not any(re.search(r"\D[,;]\S|[,;][^\s\d]", line) for line in lines[1:] or lines)
    if not request.is_test:
        request.precedent.is_spaced = is_spaced and any(evenness.get(mark) for mark in ",;")
    if headers:
        # A header of one name ties, and then the tab, being first, leaves commas in the text.
        return max(headers, key=lambda mark: headers[mark])
    if given:
        return given if evenness[given] else None
    if evenness["\t"] >= 0.5:
        return "\t"

    best = max(",;", key=lambda mark: evenness[mark])
    if request.is_test:  # It may be bare sentences, and many of those hold a comma.
        if evenness[best] < 0.9 or (is_spaced and not request.may_be_table(samples[best])):
            if evenness[best] >= 0.5:
                cure = f"If it is a table, give {SEPARATOR_OPTION}."
                warn(file.path, f"found no header, so each whole line is one text. {cure}")
            return None
    elif evenness[best] < 1:
        for mark in ("|||", "|", "@"):
            if {line.count(mark) for line in lines} == {1}:
                problem = f"every line has one {mark}. If it separates the columns, give it as"
                raise refusal(file.path, None, f"{problem} {SEPARATOR_OPTION}.")
    if evenness[best] < 0.3:
        return None
    if evenness[","] == evenness[";"]:
        problem = "the separator could be a comma or a semicolon. Add a first line sep=, or sep=;"
        raise refusal(file.path, 1, f"{problem} or give {SEPARATOR_OPTION}.")
    return best


def _uses_quotes(file: TextFile, separator: str) -> bool:
    """Whether quotes are syntax, as spreadsheets write them, or text, as corpora have them."""
    votes: Counter[str] = Counter()
    first: dict[str, int] = {}
    for line, raw, cells in _records(file, separator, '"'):
        if cells and len(cells) > MAX_COLUMNS:
            raise refusal(file.path, line, TOO_WIDE)
        vote = "broken" if cells is None else _vote(raw, cells, separator)
        votes[vote] += 1
        first.setdefault(vote, line)

    against = votes["broken"] + votes["swallows rows"]
    cure = f'To leave no doubt, give " or none as {QUOTE_OPTION}.'
    if votes["protects"]:
        if bare := first.get("broken") or first.get("swallows rows"):
            doubt = f"line {first['protects']} quotes a cell, but line {bare} has a bare quote"
            warn(file.path, f"{doubt}. The commoner use is followed. {cure}")
        return votes["protects"] >= against
    if votes["broken"] or votes["inside a cell"]:
        return False
    if against:
        doubt = f"the quote on line {first['swallows rows']} could open a cell with separators"
        warn(file.path, f"{doubt}, but is read as text. {cure}")
        return False
    # A program that quotes without need does so in every row, the header perhaps aside.
    return not (votes["needless"] and votes["absent"] > 1)


def _vote(raw: list[str], cells: list[str], separator: str) -> str:
    """What the quotes of one record do, if they are taken as syntax."""
    if '"' not in raw[0]:
        return "absent" if len(cells) > 1 else ""
    ends_are_rows = min(raw[0].count(separator), raw[-1].count(separator)) >= max(1, len(cells) - 1)
    if ends_are_rows and (len(raw) > 1 or len(cells) == 1):
        return "swallows rows"
    pieces = [piece.lstrip(" ") for piece in raw[0].split(separator)]
    if len(raw) > 1 or len(pieces) != len(cells):
        return "protects"
    if starts := [piece[0] for piece, cell in zip(pieces, cells, strict=True) if '"' in cell]:
        return "protects" if '"' in starts else "inside a cell"
    # Excel quotes a cell that holds a comma, even in a TSV.
    return "" if re.search("[,;]", raw[0]) else "needless"
