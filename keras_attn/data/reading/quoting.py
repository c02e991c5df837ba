"""Whether a TSV's quotes are syntax, as spreadsheets write them, or text, as corpora have them."""

import re
from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path

from keras_attn.data.reading.messages import warn

# A record's line number, its raw lines, and its cells with quotes as syntax (None if that fails).
Record = tuple[int, list[str], list[str] | None]


class _Sign(Enum):
    """What one record says about the program that wrote the file."""

    NONE = auto()
    UNQUOTED = auto()  # several cells and no quote
    QUOTED = auto()  # quotes protect a tab, a line break or a quote
    NEEDLESS = auto()  # quotes around a cell that needs none
    INSIDE = auto()  # a bare quote inside a cell, which both readings keep
    BROKEN = auto()  # does not parse
    SWALLOWS = auto()  # parses, but as one cell that holds what look like whole rows


def uses_quoting(path: Path, records: Iterable[Record]) -> bool:
    """Take a vote among the records, and warn where it leaves doubt."""
    votes: Counter[_Sign] = Counter()
    first: dict[_Sign, int] = {}
    for line, raw, cells in records:
        sign = _sign(raw, cells)
        votes[sign] += 1
        first.setdefault(sign, line)

    against = votes[_Sign.BROKEN] + votes[_Sign.SWALLOWS]
    cure = "Save the file as CSV to leave no doubt."
    if votes[_Sign.QUOTED]:
        if against:
            bare = first.get(_Sign.BROKEN) or first[_Sign.SWALLOWS]
            doubt = f"line {first[_Sign.QUOTED]} quotes a cell, but line {bare} has a bare quote"
            warn(path, f"{doubt}. The commoner use is followed. {cure}")
        return votes[_Sign.QUOTED] >= against
    if votes[_Sign.BROKEN] or votes[_Sign.INSIDE]:
        return False
    if against:
        doubt = f"the quote on line {first[_Sign.SWALLOWS]} could open a cell that holds tabs"
        warn(path, f"{doubt}, but is read as text. {cure}")
        return False
    # A program that quotes without need does so in every row, the header perhaps aside.
    return not (votes[_Sign.NEEDLESS] and votes[_Sign.UNQUOTED] > 1)


def _sign(raw: list[str], cells: list[str] | None) -> _Sign:
    if cells is None:
        return _Sign.BROKEN
    if '"' not in raw[0]:
        return _Sign.UNQUOTED if len(cells) > 1 else _Sign.NONE
    if len(raw) > 1 or len(cells) == 1:
        tabs = max(1, len(cells) - 1)
        if raw[0].count("\t") >= tabs and raw[-1].count("\t") >= tabs:
            return _Sign.SWALLOWS
    pieces = [piece.lstrip(" ") for piece in raw[0].split("\t")]
    if len(raw) > 1 or len(pieces) != len(cells):
        return _Sign.QUOTED
    with_quotes = [piece for piece, cell in zip(pieces, cells, strict=True) if '"' in cell]
    if with_quotes:
        return _Sign.QUOTED if any(piece[0] == '"' for piece in with_quotes) else _Sign.INSIDE
    # Excel quotes a cell that holds a comma, even in a TSV.
    return _Sign.NONE if re.search("[,;]", raw[0]) else _Sign.NEEDLESS
