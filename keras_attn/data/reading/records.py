"""What every form's rows go through: cleaning cells, and reporting gaps and look-alike labels."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from keras_attn.data.reading.messages import excerpt, refusal, some, warn
from keras_attn.data.reading.roles import Request


def clean(cell: str) -> str:
    """Remove the differences that nobody can see."""
    if "\r" in cell:
        cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.replace("\xa0", " "))
    return cell.strip()


def collect(
    path: Path, rows: Iterable[tuple[int | Path, list[str]]], request: Request
) -> list[list[str]]:
    """Return a list for each role. Incomplete rows are dropped, unless this is a test file."""
    columns: list[list[str]] = [[] for _ in request.roles]
    no_input: list[int | Path] = []
    no_answer: list[int | Path] = []
    for place, raw in rows:
        cells = list(map(clean, raw))
        if not all(cells):
            (no_answer if all(cells[:-1]) else no_input).append(place)
            if not request.is_test:
                continue
        for column, cell in zip(columns, cells, strict=True):
            column.append(cell)

    names = " or ".join(request.names)
    if not columns[0]:
        problem = f"every row lacks a {names}" if no_input or no_answer else "there are no rows"
        raise refusal(
            path, None, f"{problem}, so the data is empty. Fill it in, or export it again."
        )
    is_unlabelled = not any(columns[-1])
    if gaps := sorted(no_input if is_unlabelled else no_input + no_answer):
        outcome = "kept" if request.is_test else "skipped"
        where = f"line {some(gaps)}" if isinstance(gaps[0], int) else some(gaps)
        count = "1 row that lacks" if len(gaps) == 1 else f"{len(gaps):,} rows that lack"
        warn(path, f"{outcome} {count} a {names} ({where}).")
    if not request.is_parallel:
        _report_lookalikes(path, columns[-1])
    return columns


def _report_lookalikes(path: Path, labels: list[str]) -> None:
    groups = defaultdict(list)
    for label, count in Counter(filter(None, labels)).items():
        key = re.sub(r"[\s_\u200b\ufeff]+", "", unicodedata.normalize("NFKC", label).casefold())
        groups[key.rstrip(".。")].append(f"{excerpt(label)} ({count:,})")
    if alike := [" and ".join(group) for group in groups.values() if len(group) > 1]:
        warn(
            path,
            f"these labels differ only in case, spacing or punctuation: {some(alike)}. "
            "They count as separate classes until they are spelled alike.",
        )
