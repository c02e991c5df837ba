"""Writing a CSV file in which a spreadsheet takes no text for a formula, a number or a date."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]|(true|false|#n/a|#[\w/]+[!?])$", re.IGNORECASE)
# A date's words: the starts of months in the commonest European languages, weekdays, and the rest.
_DATE_WORD = re.compile(
    r"(?<![^\W\d])((jan|ene|f[eé][bv]|m[aä]r|mrz|a[pbv]r|ma[yi]|ju[nli]|aug|ago|aoû|sep|o[ck]t|nov"
    r"|d[eéi][cz])[a-z]{0,7}|(mon|tue|wed|thu|fri|sat|sun)(\w*day)?|[ap]m|[etz]|de|[年月日时時分년월일])"
    r"(?![^\W\d])"
)
_NUMBER_OR_DATE = re.compile(r"[\s$€£¥(.,-]*\d[\d\s.,:/%()$€£+-]*")
_SHOWN_AS_WRITTEN = re.compile(r"0|-?[1-9]\d{0,10}")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write each row as it comes. The byte-order mark tells Excel that the file is UTF-8."""
    with path.open("x", encoding="utf-8-sig", errors="replace", newline="") as file:
        cells = ([as_text(x) if isinstance(x, str) else x for x in row] for row in rows)
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(cells)


def as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run, or would show otherwise."""
    rest = _DATE_WORD.sub(" ", cell.lower()) if len(cell) < 60 else cell
    is_changed = _FORMULA.match(cell) or _NUMBER_OR_DATE.fullmatch(rest)
    return f"'{cell}" if is_changed and not _SHOWN_AS_WRITTEN.fullmatch(cell) else cell
