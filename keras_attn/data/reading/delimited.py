"""CSV and its kin: finding the separator and the use of quotes, and cutting rows into cells."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from keras_attn.data.reading import messages
from keras_attn.data.reading.messages import MAX_ROW_CHARACTERS, TOP_ROWS, Rank, Row, refusal, warn
from keras_attn.data.reading.textfile import first_lines

_SEP_LINE = re.compile(r'"?sep=(.)"?[,; ]*\n?', re.IGNORECASE)
_ALIGNED_NUMBERS = re.compile(r"[-+\d.eE ]*(\.\d+ |\d  )[-+\d.eE ]*")
_NO_RECORD = re.compile(rf"\s*|```\w*\n?|{_SEP_LINE.pattern}", re.IGNORECASE)
_OPEN_QUOTE = (
    "a cell opens with a quote that does not close at the cell's end. Put quotes around the whole "
    'cell, and double those inside it: "a ""big"" cat". If quotes are only text in this file, give '
    "none as quote= (--quote)."
)


def rows(path: Path, lines: Sequence[str], separator: str, quote: str | None) -> Iterator[Row]:
    """Yield the cells of each record."""
    if quote is None:
        quote = '"' if separator in ",;" or _uses_quotes(path, lines, separator) else ""
    for line, raw, cells in _records(lines, separator, quote):
        if cells is None:
            is_long = sum(map(len, raw)) > MAX_ROW_CHARACTERS
            raise refusal(path, line, messages.TOO_LONG if is_long else _OPEN_QUOTE)
        if len(cells) > messages.MAX_COLUMNS:
            raise refusal(path, line, messages.TOO_WIDE)
        yield line, cells


def find_separator(lines: Sequence[str], quote: str | None, rank: Rank) -> str:
    """Return the separator that ranks highest, or else that cuts the rows most evenly.

    CleverCSV and pandas know no header, so they cut a lone column of `1,5` or `well, yes` in two.
    """
    if declared := _SEP_LINE.fullmatch(lines[0]):
        return declared[1]

    def merit(separator: str) -> tuple[float, ...]:
        top = sample(lines, separator, quote)
        share = evenness(top)
        return rank(top) or (0, separator == "\t" and share >= 0.5, share * (share >= 0.3))

    is_aligned = _ALIGNED_NUMBERS.fullmatch(first_lines(lines, TOP_ROWS)[-1][:1000])
    # In a tie the tab wins, which leaves commas in the text.
    return max("\t;,|" + " " * bool(is_aligned), key=merit)


def sample(lines: Sequence[str], separator: str, quote: str | None) -> list[Row]:
    """Return the first rows as this separator cuts them, whatever is wrong with them."""
    records = islice(_records(lines, separator, '"' if quote is None else quote), TOP_ROWS)
    cut = ((line, cells or raw[0].rstrip("\n").split(separator)) for line, raw, cells in records)
    return [(line, cells[: messages.MAX_COLUMNS]) for line, cells in cut if is_row(cells)]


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
        text, limit = lines[start], csv.field_size_limit(MAX_ROW_CHARACTERS)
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
