"""What every form's rows go through: cleaning cells, skipping gaps, and settling the labels."""

import contextlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from keras_attn.data.reading import messages
from keras_attn.data.reading.messages import Place, Row, counted, excerpt, refusal, some, warn
from keras_attn.data.reading.records import Several, as_cell
from keras_attn.data.reading.roles import LABEL_SEPARATOR_OPTION, Request

_YES = re.compile(r"1([.,]0+)?|true|yes|y|x|wahr|vrai|verdadero", re.IGNORECASE)
_NO = re.compile(r"|0([.,]0+)?|false|no|n|-|falsch|faux|falso", re.IGNORECASE)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_BRACKETED = re.compile(r"\[[^\[\]]*\]|\[\s*['\"].*['\"]\s*\]", re.DOTALL)
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")


def clean(cell: str) -> str:
    """Remove the differences that nobody can see."""
    if "\r" in cell:
        cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.replace("\xa0", " "))
    return cell.replace("\0", "").strip()


def collect(path: Path, rows: Iterable[Row], request: Request) -> list[list[Any]]:
    """Return a list for each input, then the answers.

    Incomplete rows are dropped, unless this is a test file. Where a text may have several labels
    it may also have none.
    """
    count, takes_lists = request.input_count, request.takes_lists
    needed = count if takes_lists or request.ignores_answers else None
    plain = count if request.label_separator or request.ignores_answers else None
    columns: list[list[Any]] = [[] for _ in range(count + 1)]
    gaps: list[tuple[Place, bool]] = []
    for place, raw in rows:
        if sum(map(len, raw)) > messages.MAX_ROW_CHARACTERS:
            raise refusal(path, place, messages.TOO_LONG)
        if Several in (kinds := list(map(type, raw[:plain]))):
            name = request.roles[kinds.index(Several)].name
            cure = f"give , as {LABEL_SEPARATOR_OPTION}" if name == "label" else "keep one"
            raise refusal(path, place, f"{name!r} holds several values. To read it, {cure}.")
        cells = list(map(clean, raw))
        if not all(cells[:needed]):
            gaps.append((place, all(cells[:count])))
            if not request.is_test:
                continue
        kept = [*cells[:count], (place, cells[count:])] if takes_lists else cells
        for column, cell in zip(columns, kept, strict=True):
            column.append(cell)

    names = " or ".join(request.names[:needed])
    if not columns[0]:
        problem = f"every row lacks a {names}" if gaps else "there are no rows"
        raise refusal(path, None, f"{problem}, so the data is empty. Export it again.")
    if takes_lists:
        columns[-1] = _label_lists(path, columns[-1], request)
    has_answers = any(columns[-1])
    if places := [place for place, has_input in gaps if has_answers or not has_input]:
        outcome = f"{'kept' if request.is_test else 'skipped'} {counted(places)}"
        verb = "lacks" if len(places) == 1 else "lack"
        warn(path, f"{outcome} that {verb} a {names} ({messages.where(places)}).")
    if request.form.quote is None and all(re.fullmatch("'.*'", x, re.S) for x in columns[0]):
        cure = f"To remove them, give ' as {messages.QUOTE_OPTION}."
        warn(path, f"every text is in single quotes. {cure}")
    if takes_lists and not (request.is_test or has_answers):
        raise refusal(path, None, f"no row has a label. Check {request.roles[-1].option}.")
    if not (request.is_parallel or request.ignores_answers or request.precedent.has_marks):
        columns[-1] = _spelled_alike(path, columns[-1], request)
    return columns


def _spelled_alike(path: Path, answers: list[Any], request: Request) -> list[Any]:
    """Give each class one spelling: the training file's, or else its commonest and plainest."""
    counts = Counter(chain(*answers) if request.takes_lists else filter(None, answers))
    ranked = sorted(counts, key=lambda x: (counts[x], -len(x.encode(errors="replace")), x))
    best = {_label_key(label): label for label in [*ranked, *request.precedent.labels]}
    usual = {label: best[_label_key(label)] for label in counts} | {"": ""}
    request.precedent.labels.update(filter(None, usual.values()))
    if changed := [f"{excerpt(x)} as {excerpt(usual[x])}" for x in counts if usual[x] != x]:
        warn(path, f"labels that look alike are one class, so read {some(changed)}.")

    # `joy,anger` is a list if its parts occur elsewhere too, and `Food, drink` may not be.
    parts = {x: {p.strip(" []'\"") for p in re.split("[,;|]", x)} for x in best.values()}
    uses = Counter(chain(*parts.values()))
    if lists := [excerpt(x) for x, group in parts.items() if sum(uses[p] > 1 for p in group) > 1]:
        cure = f"Each is one class, unless its separator is given as {LABEL_SEPARATOR_OPTION}."
        warn(path, f"these look like lists of labels: {some(lists)}. {cure}")
    if request.takes_lists:
        return [list(dict.fromkeys(usual[label] for label in labels)) for labels in answers]
    return [usual[label] for label in answers]


def _label_key(label: str) -> str:
    """What is left of a label without case, spacing, a final full stop or a final `.0`."""
    key = unicodedata.normalize("NFKC", label).casefold()
    key = " ".join(re.sub("[_\u200b\ufeff]", " ", key).split())
    key = re.sub(r"(?<!\d) | (?!\d)|(?<=\w)[.。]$", "", key)
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", key) or label


def _label_lists(path: Path, rows: list[Row], request: Request) -> list[list[str]]:
    """Several columns either say whether the label in their header applies, or hold labels."""
    precedent = request.precedent
    if precedent.has_marks is None:
        filled = [cell for _, cells in rows for cell in cells if cell]
        marks = sum(any(x.fullmatch(cell) for x in (_YES, _NO, _FRACTION)) for cell in filled)
        precedent.has_marks = len(request.answers) > 1 and marks >= len(filled) / 2
    if precedent.has_marks:
        names = precedent.label_columns or [str(role.chosen) for role in request.answers]
        return [_marked(path, row, names) for row in rows]
    lists = (chain(*(_split(x, request.label_separator) for x in cells)) for _, cells in rows)
    return [list(filter(None, map(str.strip, labels))) for labels in lists]


def _marked(path: Path, row: Row, names: list[str]) -> list[str]:
    place, cells = row
    for name, cell in zip(names, cells, strict=True):
        if not (_YES.fullmatch(cell) or _NO.fullmatch(cell)):
            problem = f"the column {excerpt(name)} has {excerpt(cell)}, neither yes nor no."
            raise refusal(path, place, f"{problem} Write 1 where a label applies, and otherwise 0.")
    return [name for name, cell in zip(names, cells, strict=True) if _YES.fullmatch(cell)]


def _split(cell: str, separator: str | None) -> list[str]:
    """A cell in brackets is a list as JSON, Python or NumPy prints it."""
    if separator is None:
        return [cell]
    if not _BRACKETED.fullmatch(cell):
        return cell.split(separator)
    with contextlib.suppress(ValueError):
        return list(map(as_cell, json.loads(cell)))
    if quoted := _QUOTED.findall(cell):
        return ["".join(groups) for groups in quoted]
    inside = cell[1:-1]
    return inside.split() if re.fullmatch(r"[\d\s]+", inside) else inside.split(separator)
