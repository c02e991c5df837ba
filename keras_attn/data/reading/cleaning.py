"""What every form's rows go through: cleaning cells, and reporting gaps and doubtful labels."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from keras_attn.data.reading import messages
from keras_attn.data.reading.label_lists import label_lists
from keras_attn.data.reading.messages import Place, Row, counted, excerpt, refusal, some, warn
from keras_attn.data.reading.request import LABEL_SEPARATOR_OPTION, QUOTE_OPTION, Request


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
    columns: list[list[Any]] = [[] for _ in range(count + 1)]
    gaps: list[tuple[Place, bool]] = []
    for place, raw in rows:
        if sum(map(len, raw)) > messages.MAX_ROW_CHARACTERS:
            raise refusal(path, place, messages.TOO_LONG)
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
        columns[-1] = label_lists(path, columns[-1], request)
    has_answers = any(columns[-1])
    if places := [place for place, has_input in gaps if has_answers or not has_input]:
        outcome = f"{'kept' if request.is_test else 'skipped'} {counted(places)}"
        verb = "lacks" if len(places) == 1 else "lack"
        warn(path, f"{outcome} that {verb} a {names} ({messages.where(places)}).")
    if request.quote is None and all(re.fullmatch("'.*'", text, re.S) for text in columns[0]):
        warn(path, f"every text is in single quotes. To remove them, give ' as {QUOTE_OPTION}.")
    if not (request.is_parallel or request.ignores_answers):
        _report_labels(path, columns[-1], request)
    return columns


def _report_labels(path: Path, answers: list[Any], request: Request) -> None:
    if request.takes_lists and not (request.is_test or any(answers)):
        raise refusal(path, None, f"no row has a label. Check {request.roles[-1].option}.")
    labels = Counter(chain(*answers) if request.takes_lists else filter(None, answers))
    request.precedent.labels.update(labels)
    _report_lookalikes(path, labels)
    _report_lists(path, labels)


def _report_lookalikes(path: Path, labels: Counter[str]) -> None:
    groups = defaultdict(list)
    for label, count in labels.items():
        key = re.sub(r"[\s_\u200b\ufeff]+", "", unicodedata.normalize("NFKC", label).casefold())
        key = re.sub(r"^(-?\d+)[.,]0+$", r"\1", key.rstrip(".。"))
        groups[key].append(f"{excerpt(label)} ({count:,})")
    if alike := [" and ".join(group) for group in groups.values() if len(group) > 1]:
        cure = "They count as separate classes until they are spelled the same."
        warn(path, f"these labels look alike: {some(alike)}. {cure}")


def _report_lists(path: Path, labels: Iterable[str]) -> None:
    """`joy,anger` is a list if its parts occur elsewhere too, and `Food, drink` may not be."""
    parts = {label: {p.strip(" []'\"") for p in re.split("[,;|]", label)} for label in labels}
    uses = Counter(part for group in parts.values() for part in group)
    lists = [label for label, group in parts.items() if sum(uses[p] > 1 for p in group) > 1]
    if lists:
        cure = (
            f"Each counts as one class, unless its separator is given as {LABEL_SEPARATOR_OPTION}."
        )
        warn(path, f"these look like lists of labels: {some([*map(excerpt, lists)])}. {cure}")
