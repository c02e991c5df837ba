"""Several labels for a text: a list in one cell, or a column for each."""

import contextlib
import json
import re
from pathlib import Path

from keras_attn.data.reading.messages import Row, excerpt, refusal
from keras_attn.data.reading.request import Request

_YES = re.compile(r"1([.,]0+)?|true|yes|y|x|wahr|vrai|verdadero", re.IGNORECASE)
_NO = re.compile(r"|0([.,]0+)?|false|no|n|-|falsch|faux|falso", re.IGNORECASE)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_BRACKETED = re.compile(r"\[[^\[\]]*\]|\[\s*['\"].*['\"]\s*\]", re.DOTALL)
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")


def as_cell(labels: list[str]) -> str:
    """Return a list that a file holds as such, in a form that `label_lists` reads back."""
    return json.dumps(labels, ensure_ascii=False)


def label_lists(path: Path, rows: list[Row], request: Request) -> list[list[str]]:
    """Return each row's labels, from its cells in the label columns.

    Several columns either say whether the label in their header applies, or hold labels.
    """
    precedent = request.precedent
    if precedent.has_marks is None:
        filled = [cell for _, cells in rows for cell in cells if cell]
        marks = sum(any(x.fullmatch(cell) for x in (_YES, _NO, _FRACTION)) for cell in filled)
        precedent.has_marks = len(request.answers) > 1 and marks >= len(filled) / 2
    if precedent.has_marks:
        names = precedent.label_columns or [str(role.chosen) for role in request.answers]
        return [_marked(path, row, names) for row in rows]
    lists = (
        [x for cell in cells for x in _split(cell, request.label_separator)] for _, cells in rows
    )
    return [list(dict.fromkeys(filter(None, map(str.strip, labels)))) for labels in lists]


def _marked(path: Path, row: Row, names: list[str]) -> list[str]:
    place, cells = row
    for name, cell in zip(names, cells, strict=True):
        if not (_YES.fullmatch(cell) or _NO.fullmatch(cell)):
            problem = (
                f"the column {excerpt(name)} has {excerpt(cell)}, which is neither yes nor no."
            )
            raise refusal(path, place, f"{problem} Write 1 where a label applies, and otherwise 0.")
    return [name for name, cell in zip(names, cells, strict=True) if _YES.fullmatch(cell)]


def _split(cell: str, separator: str | None) -> list[str]:
    """A cell in brackets is a list as JSON, Python or NumPy prints it."""
    if separator is None:
        return [cell]
    if not _BRACKETED.fullmatch(cell):
        return cell.split(separator)
    with contextlib.suppress(ValueError):
        return [str(label) for label in json.loads(cell) if label is not None]
    if quoted := _QUOTED.findall(cell):
        return ["".join(groups) for groups in quoted]
    inside = cell[1:-1]
    return inside.split() if re.fullmatch(r"[\d\s]+", inside) else inside.split(separator)
