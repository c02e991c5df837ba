"""Writing a CSV file in which a spreadsheet takes no text for a formula, a number or a date."""

import codecs
import csv
import re
from collections.abc import Iterable
from pathlib import Path

from keras_attn.atomic_files import replacing

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER_OR_DATE = re.compile(r"[\s$€£(.]*\d[\d\s.,:/%()-]*([eE][+-]?\d+)?")
_SHOWN_AS_WRITTEN = re.compile(r"0|-?[1-9]\d{0,10}")


def write_csv(path: Path, rows: Iterable[Iterable[str | float]]) -> None:
    """Write the file whole or not at all. Its byte-order mark tells Excel that it is UTF-8."""
    with replacing(path) as file:
        text = codecs.getwriter("utf-8-sig")(file, "replace")
        cells = ([as_text(x) if isinstance(x, str) else x for x in row] for row in rows)
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(cells)


def as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run, or would show otherwise."""
    is_changed = _FORMULA.match(cell) or _NUMBER_OR_DATE.fullmatch(cell)
    return f"'{cell}" if is_changed and not _SHOWN_AS_WRITTEN.fullmatch(cell) else cell
