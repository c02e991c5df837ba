"""Reading users' files, whose form is told by their content."""

import os
from collections.abc import Iterator
from pathlib import Path

from keras_attn.data.reading.delimited import read_delimited
from keras_attn.data.reading.fasttext import is_fasttext, read_fasttext
from keras_attn.data.reading.folders import read_folder
from keras_attn.data.reading.jsonlines import is_json, read_json_lines
from keras_attn.data.reading.messages import refusal
from keras_attn.data.reading.records import collect
from keras_attn.data.reading.roles import LABEL, SOURCE, TARGET, TEXT, Request, Row
from keras_attn.data.reading.textfile import first_bytes, open_text
from keras_attn.data.reading.workbooks import ZIP_SIGNATURE, read_workbook

__all__ = ["read_labelled", "read_pairs"]


def read_labelled(
    path: str | os.PathLike[str],
    *,
    text_column: str | int | None = None,
    label_column: str | int | None = None,
    encoding: str | None = None,
) -> tuple[list[str], list[str]]:
    """Read `(texts, labels)` from CSV, TSV, JSON Lines, xlsx, fastText or class folders.

    Files may be gzipped. Cells are stripped and their accents composed. Guesses, and rows
    skipped for lack of a text or label, are reported as warnings.

    Args:
        path: A file, or a folder that holds a folder of `.txt` files for each class.
        text_column: A name, or a position from 0. By default it is found by its name or content.
        label_column: Likewise.
        encoding: By default UTF-8, UTF-16, Windows-1252 or GBK, whichever fits.

    Raises:
        ValueError: The file is empty, malformed or ambiguous. The message gives the cure.
    """
    request = Request((TEXT.at(text_column), LABEL.at(label_column)), encoding)
    texts, labels = read_columns(Path(path).expanduser(), request)
    return texts, labels


def read_pairs(
    path: str | os.PathLike[str],
    target_path: str | os.PathLike[str] | None = None,
    *,
    source_column: str | int | None = None,
    target_column: str | int | None = None,
    encoding: str | None = None,
) -> tuple[list[str], list[str]]:
    """Read `(sources, targets)` from CSV, TSV, JSON Lines, xlsx, or two line-aligned files.

    Cells, warnings and errors are as in `read_labelled`.

    Args:
        path: A table of pairs; or, with `target_path`, the sources, one to a line.
        target_path: The targets, one to a line.
        source_column: A name, or a position from 0. By default it is found by its name or order.
        target_column: Likewise.
        encoding: By default UTF-8, UTF-16, Windows-1252 or GBK, whichever fits.
    """
    request = Request((SOURCE.at(source_column), TARGET.at(target_column)), encoding)
    first = Path(path).expanduser()
    if target_path is None:
        sources, targets = read_columns(first, request)
    else:
        sources, targets = read_aligned(first, Path(target_path).expanduser(), request)
    return sources, targets


def read_columns(path: Path, request: Request) -> list[list[str]]:
    """Return a list of cells for each role in `request`."""
    if path.is_dir() and _is_classification(request):
        return collect(path, read_folder(path, request), request)
    return collect(path, read_rows(path, request), request)


def read_rows(path: Path, request: Request) -> Iterator[Row]:
    """Return a file's records, each with its line number and a raw cell for each role."""
    if first_bytes(path).startswith(ZIP_SIGNATURE):
        return read_workbook(path, request)
    file = open_text(path, request.encoding)
    first_lines = file.first_lines(5)
    if not first_lines:
        raise refusal(path, None, "the file is empty. Export it again.")
    file.report_guess()
    if is_json(first_lines):
        return read_json_lines(file, request)
    if is_fasttext(first_lines) and _is_classification(request):
        return read_fasttext(file)
    return read_delimited(file, request)


def read_aligned(source_path: Path, target_path: Path, request: Request) -> list[list[str]]:
    """Return the lines of two files in which line n of one translates line n of the other."""
    if any(role.chosen is not None for role in request.roles):
        raise ValueError(
            "Two aligned files have no columns to choose. Give one file, or no column."
        )
    sources, targets = (_aligned_lines(path, request) for path in (source_path, target_path))
    # Blank lines at the end may be an editor's, or an empty last record.
    shorter, longer = sorted((sources, targets), key=len)
    if any(longer[len(shorter) :]):
        raise ValueError(
            f"{source_path} has {len(sources):,} lines but {target_path} has {len(targets):,}. "
            "Aligned files need one line each for every pair: find the line that is lost or split."
        )
    pairs = [list(pair) for pair in zip(sources, targets, strict=False)]
    while pairs and not any(pairs[-1]):
        pairs.pop()
    rows = (row for row in enumerate(pairs, start=1) if request.is_test or any(row[1]))
    return collect(source_path, rows, request)


def _aligned_lines(path: Path, request: Request) -> list[str]:
    file = open_text(path, request.encoding)
    file.report_guess()
    return [line.strip() for line in file.lines()]


def _is_classification(request: Request) -> bool:
    return request.names == ["text", "label"]
