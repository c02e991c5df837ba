"""CSV and its kin: finding the separator and the use of quotes, and cutting rows into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from keras_attn.data.reading import messages
from keras_attn.data.reading.messages import QUOTE_OPTION, Rank, Row, is_filled, refusal, warn
from keras_attn.data.reading.textfile import TextFile

_SEP_LINE = re.compile(r'"?sep=(.)"?[,; ]*\n?', re.IGNORECASE)
_ALIGNED_NUMBERS = re.compile(r"[-+\d.eE ]*(\.\d+ |\d  )[-+\d.eE ]*")
_FENCE = re.compile(r"```\w*\n?")


def rows(file: TextFile, separator: str, quote: str | None) -> Iterator[Row]:
    """Yield the cells of each record."""
    if quote is None:
        quote = '"' if separator in ",;" or _uses_quotes(file, separator) else ""
    for line, raw, cells in _records(file, separator, quote):
        if cells is None:
            problem = (
                "a cell opens with a quote that does not close at the cell's end. Put quotes "
                'around the whole cell, and double those inside it: "a ""big"" cat". If quotes '
                f"are only text in this file, give none as {QUOTE_OPTION}."
            )
            is_long = sum(map(len, raw)) > messages.MAX_ROW_CHARACTERS
            raise refusal(file.path, line, messages.TOO_LONG if is_long else problem)
        if len(cells) > messages.MAX_COLUMNS:
            raise refusal(file.path, line, messages.TOO_WIDE)
        yield line, cells


def find_separator(file: TextFile, quote: str | None, rank: Rank) -> str:
    """Return the separator that ranks highest, or else that cuts the rows most evenly.

    CleverCSV and pandas know no header, so they cut a lone column of `1,5` or `well, yes` in two.
    """
    if declared := _SEP_LINE.fullmatch(next(file.lines(), "")):
        return declared[1]

    def merit(separator: str) -> tuple[float, ...]:
        top = sample(file, separator, quote)
        share = evenness(top)
        return rank(top) or (0, separator == "\t" and share >= 0.5, share * (share >= 0.3))

    is_aligned = _ALIGNED_NUMBERS.fullmatch(file.first_lines(messages.TOP_ROWS)[-1][:1000])
    # In a tie the tab wins, which leaves commas in the text.
    return max("\t;,|" + " " * bool(is_aligned), key=merit)


def sample(file: TextFile, separator: str, quote: str | None) -> list[Row]:
    """Return the first rows as this separator cuts them, whatever is wrong with them."""
    records = islice(_records(file, separator, '"' if quote is None else quote), messages.TOP_ROWS)
    cut = ((line, cells or raw[0].rstrip("\n").split(separator)) for line, raw, cells in records)
    return [(line, cells[: messages.MAX_COLUMNS]) for line, cells in cut if is_filled(cells)]


def evenness(top: list[Row]) -> float:
    """Return the share of the rows that have the commonest width above one cell."""
    widths = Counter(len(cells) for _, cells in top if len(cells) > 1)
    return max(widths.values(), default=0) / max(len(top), 1)


def _records(
    file: TextFile, separator: str, quote: str
) -> Iterator[tuple[int, list[str], list[str] | None]]:
    """Yield each record's line number, raw lines, and cells (None if it does not parse)."""
    opens_quote = re.compile(f"(^|{re.escape(separator)}) *{re.escape(quote)}").search
    lines = enumerate(file.lines(), start=1)
    for line, text in lines:
        if text.isspace() or _FENCE.fullmatch(text) or (line == 1 and _SEP_LINE.fullmatch(text)):
            continue
        raw = [text]
        if quote and quote in text and opens_quote(text):
            yield line, raw, _quoted_cells(raw, lines, separator, quote)
        else:  # Unlike `csv`, this keeps the space after a comma that belongs to a text.
            yield line, raw, text.rstrip("\n").split(None if separator == " " else separator)


def _quoted_cells(
    raw: list[str], lines: Iterator[tuple[int, str]], separator: str, quote: str
) -> list[str] | None:
    """Parse the record that starts with `raw`, and add to it the `lines` that it goes on in."""
    # `csv` takes one character, so NUL, which no line holds, stands for a longer separator.
    mark = separator if len(separator) == 1 else "\0"

    def feed() -> Iterator[str]:
        size = 0
        while (size := size + len(raw[-1])) <= messages.MAX_ROW_CHARACTERS + 1 and raw[-1]:
            yield raw[-1].replace(separator, mark)
            raw.append(next(lines, (0, ""))[1])

    reader = csv.reader(feed(), delimiter=mark, quotechar=quote, skipinitialspace=True, strict=True)
    limit = csv.field_size_limit(2 * messages.MAX_ROW_CHARACTERS)
    try:
        return [cell.replace(mark, separator) for cell in next(reader)]
    except csv.Error:
        return None
    finally:
        csv.field_size_limit(limit)  # It is the whole process's.


def _uses_quotes(file: TextFile, separator: str) -> bool:
    """Whether quotes are syntax, as spreadsheets write them, or text, as corpora have them."""
    uses: dict[str, list[int]] = {use: [] for use in ("syntax", "text", "needless", "none", "")}
    for line, raw, cells in _records(file, separator, '"'):
        uses[_use_of_quotes(raw, cells, separator)].append(line)
    syntax, text = uses["syntax"], uses["text"]
    if syntax and text:
        doubt = f"line {syntax[0]} quotes a cell, but line {text[0]} has a bare quote"
        warn(file.path, f'{doubt}. The commoner use is followed. Give " or none as {QUOTE_OPTION}.')
    if syntax or text:
        return len(syntax) >= len(text)
    # A program that quotes without need does so in every row, the header perhaps aside.
    return not (uses["needless"] and uses["none"][1:])


def _use_of_quotes(raw: list[str], cells: list[str] | None, separator: str) -> str:
    if cells is None:
        return "text"
    if '"' not in raw[0]:
        return "none" if len(cells) > 1 else ""
    ends_are_rows = min(raw[0].count(separator), raw[-1].count(separator)) >= max(1, len(cells) - 1)
    if ends_are_rows and (len(raw) > 1 or len(cells) == 1):  # As syntax, it would swallow rows.
        return "text"
    pieces = [piece.lstrip(" ") for piece in raw[0].split(separator)]
    if len(raw) > 1 or len(pieces) != len(cells):
        return "syntax"
    if starts := [piece[0] for piece, cell in zip(pieces, cells, strict=True) if '"' in cell]:
        return "syntax" if '"' in starts else "text"
    return "" if re.search("[,;]", raw[0]) else "needless"  # Excel quotes commas even in a TSV.
