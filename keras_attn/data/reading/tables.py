"""The one table reader: any form of file, told by its content, as rows of text cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from keras_attn.data.reading import delimited, messages, records, workbooks
from keras_attn.data.reading.messages import Rank, Row, excerpt, refusal, warn
from keras_attn.data.reading.textfile import NAME_THE_ENCODING, TextFile, open_bytes, open_text


@dataclass
class Form:
    """What the user says of how a file is written."""

    encoding: str | None = None
    separator: str | None = None
    quote: str | None = None

    def __post_init__(self) -> None:
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except LookupError:
            wanted = "a name such as 'utf-8', 'cp1252' or 'gbk'"
            raise ValueError(f"encoding must be {wanted}. Received: {self.encoding!r}") from None
        # A shell makes a tab and an empty string hard to type.
        separator = self.separator = "\t" if self.separator in ("tab", r"\t") else self.separator
        quote = self.quote = "" if self.quote == "none" else self.quote
        if quote is not None and not (isinstance(quote, str) and quote == quote.strip()[:1]):
            raise ValueError(f"quote must be one character, or 'none'. Received: {quote!r}")
        banned = {"\n", "\r", '"' if quote is None else quote}
        is_text = isinstance(separator, str) and separator and banned.isdisjoint(separator)
        if separator is not None and not is_text:
            wanted = "text such as ';' or '|||', with no quote or line break"
            raise ValueError(f"separator must be {wanted}. Received: {separator!r}")


class Table(NamedTuple):
    """Rows that are read as they are asked for. Only CSV and its kin have a file and separator."""

    rows: Iterator[Row]
    has_header: bool = False  # The first row is sure to be one.
    file: TextFile | None = None
    separator: str = ""


def read_table(path: Path, form: Form, rank: Rank, *, as_shown: bool = True) -> Table:
    """Open a table. `rank` chooses among its separators or sheets.

    With `as_shown`, a sheet's numbers are rounded and padded as their format says.
    """
    start = _start(path)
    if start.startswith(b"PK\x03\x04"):
        return Table(iter(workbooks.best_sheet(path, rank, as_shown)))
    if start == b"PAR1\x15":
        return Table(records.as_rows(path, records.parquet_records(path)), has_header=True)
    file = read_text(path, form)
    if not file.first_lines(1):
        raise refusal(path, None, "the file is empty. Export it again.")
    if records.is_json(file):
        return Table(records.as_rows(path, records.json_records(file)), has_header=True)
    separator = form.separator or delimited.find_separator(file, form.quote, rank)
    return Table(delimited.rows(file, separator, form.quote), file=file, separator=separator)


def read_text(path: Path, form: Form) -> TextFile:
    """Open a text file. A guess at its encoding is reported, with words to judge it by."""
    _start(path)
    file = open_text(path, form.encoding)
    if file.guessed:
        words = (word for line in file.lines(in_pieces=True) for word in line.split())
        example = " ".join(islice((word for word in words if not word.isascii()), 4))
        reading = f"{file.encoding}, giving {excerpt(example)}" if example else file.encoding
        warn(path, f"not UTF-8, so read as {reading}. If wrong, {NAME_THE_ENCODING}")
    return file


def _start(path: Path) -> bytes:
    """Return a file's first bytes, unless it is too large."""
    with open_bytes(path) as file:
        start = file.read(5)
        file.seek(messages.MAX_FILE_BYTES)  # In gzip too, and without holding what it passes.
        if file.read(1):
            raise refusal(path, None, messages.TOO_LARGE)
    return start
