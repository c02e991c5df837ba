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

from keras_attn.data.reading import files
from keras_attn.data.reading.columns import Request
from keras_attn.data.reading.files import Row, excerpt, refusal, some, warn
from keras_attn.data.reading.tables import Several, as_cell
from keras_attn.data.splits import Split, labels_of

_SEPARATOR_OPTION = "label_separator= (--label-separator)"
_YES = re.compile(r"1([.,]0+)?|true|yes|y|x|wahr|vrai|verdadero", re.IGNORECASE)
_NO = re.compile(r"|0([.,]0+)?|false|no|n|-|falsch|faux|falso", re.IGNORECASE)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_BRACKETED = re.compile(r"\[[^\[\]]*\]|\[\s*['\"].*['\"]\s*\]", re.DOTALL)


def clean(cell: str) -> str:
    """Remove the differences that nobody can see."""
    if "\r" in cell:
        cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", cell.replace("\xa0", " ")).replace("\0", "").strip()


def collect(path: Path, raw_rows: Iterable[Row], request: Request) -> Split:
    """Return the inputs and the answers. Only a test file keeps its incomplete rows."""
    rows = [(place, _cleaned(path, place, raw, request)) for place, raw in raw_rows]
    count = len(request.inputs)
    # Where a text may have several labels it may also have none.
    needed = count if request.takes_lists or request.ignores_answers else None
    names = " or ".join(request.names[:needed])
    gaps = [row for row in rows if not all(row[1][:needed])]
    if gaps and not request.is_test:
        rows = [row for row in rows if all(row[1][:needed])]
    if not rows:
        problem = f"every row lacks a {names}" if gaps else "there are no rows"
        raise refusal(path, None, f"{problem}, so the data is empty. Export it again.")

    inputs = [tuple(cells[:count]) if count > 1 else cells[0] for _, cells in rows]
    answers = _label_lists(path, rows, request) if request.takes_lists else [x[-1] for _, x in rows]
    has_answers = any(answers)
    if places := [place for place, cells in gaps if has_answers or not all(cells[:count])]:
        which = "1 row that lacks" if len(places) == 1 else f"{len(places):,} rows that lack"
        outcome = "kept" if request.is_test else "skipped"
        warn(path, f"{outcome} {which} a {names} ({files.where(places)}).")
    if request.form.quote is None and all(re.fullmatch("(?s)'.*'", x[0]) for _, x in rows):
        warn(path, "every text is in single quotes. To remove them, give ' as quote= (--quote).")
    if not (request.is_test or has_answers):
        raise refusal(path, None, f"no row has a label. Check {request.answers[0].option}.")
    if not (request.is_parallel or request.ignores_answers or request.has_marks):
        answers = _spelled_alike(path, answers, request)
    return Split(inputs, answers)


def _cleaned(path: Path, place: files.Place, raw: list[str], request: Request) -> list[str]:
    if sum(map(len, raw)) > files.MAX_ROW_CHARACTERS:
        raise refusal(path, place, files.TOO_LONG)
    if Several in map(type, raw):
        name = request.roles[list(map(type, raw)).index(Several)].name
        if name != request.names[-1] or not (request.label_separator or request.ignores_answers):
            cure = f"give , as {_SEPARATOR_OPTION}" if name == "label" else "keep one"
            raise refusal(path, place, f"{name!r} holds several values. To read it, {cure}.")
    return list(map(clean, raw))


def _spelled_alike(path: Path, answers: list[Any], request: Request) -> list[Any]:
    """Give each class one spelling: the training file's, or else its commonest and plainest."""
    counts = Counter(filter(None, chain.from_iterable(map(labels_of, answers))))
    ranked = sorted(counts, key=lambda x: (counts[x], -len(x.encode(errors="replace")), x))
    best = {_label_key(label): label for label in [*ranked, *request.labels]}
    usual = {label: best[_label_key(label)] for label in counts}
    request.labels.update(usual.values())
    if changed := [f"{excerpt(x)} as {excerpt(usual[x])}" for x in counts if usual[x] != x]:
        warn(path, f"labels that look alike are one class, so read {some(changed)}.")

    # `joy,anger` is a list if its parts occur elsewhere too, and `Food, drink` may not be.
    parts = {x: {p.strip(" []'\"") for p in re.split("[,;|]", x)} for x in best.values()}
    uses = Counter(chain(*parts.values()))
    if lists := [excerpt(x) for x, group in parts.items() if sum(uses[p] > 1 for p in group) > 1]:
        cure = f"Each is one class, unless its separator is given as {_SEPARATOR_OPTION}."
        warn(path, f"these look like lists of labels: {some(lists)}. {cure}")
    if request.takes_lists:
        return [list(dict.fromkeys(usual[label] for label in labels)) for labels in answers]
    return [usual.get(label, "") for label in answers]


def _label_key(label: str) -> str:
    key = unicodedata.normalize("NFKC", label).casefold()
    key = " ".join(re.sub("[_\u200b\ufeff]", " ", key).split())
    key = re.sub(r"(?<!\d) | (?!\d)|(?<=\w)[.。]$", "", key)
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", key) or label


def _label_lists(path: Path, rows: list[Row], request: Request) -> list[Any]:
    """Several columns either say whether the label in their header applies, or hold labels."""
    rows = [(place, cells[len(request.inputs) :]) for place, cells in rows]
    if request.has_marks is None:
        given = [cell for _, cells in rows for cell in cells if cell]
        marks = sum(any(x.fullmatch(cell) for x in (_YES, _NO, _FRACTION)) for cell in given)
        request.has_marks = len(request.answers) > 1 and marks >= len(given) / 2
    if request.has_marks:
        names = request.label_columns or [str(role.chosen) for role in request.answers]
        return [_marked(path, row, names) for row in rows]
    lists = (chain(*(_split(x, request.label_separator) for x in cells)) for _, cells in rows)
    return [list(filter(None, map(str.strip, labels))) for labels in lists]


def _marked(path: Path, row: Row, names: list[str]) -> list[str]:
    for name, cell in zip(names, row[1], strict=True):
        if not (_YES.fullmatch(cell) or _NO.fullmatch(cell)):
            problem = f"the column {excerpt(name)} has {excerpt(cell)}, neither yes nor no."
            raise refusal(path, row[0], f"{problem} Write 1 where a label applies, and else 0.")
    return [name for name, cell in zip(names, row[1], strict=True) if _YES.fullmatch(cell)]


def _split(cell: str, separator: str | None) -> list[str]:
    """A cell in brackets is a list as JSON, Python or NumPy prints it."""
    if separator is None or not _BRACKETED.fullmatch(cell):
        return cell.split(separator) if separator else [cell]
    with contextlib.suppress(ValueError):
        return list(map(as_cell, json.loads(cell)))
    quoted = ["".join(groups) for groups in re.findall(r"'([^']*)'|\"([^\"]*)\"", cell)]
    return quoted or cell[1:-1].split(None if re.fullmatch(r"\[[\d\s]+\]", cell) else separator)
