"""Reading users' files, whose form is told by their content."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from keras_attn.data.reading import json_and_parquet, messages
from keras_attn.data.reading.cleaning import collect
from keras_attn.data.reading.delimited import read_delimited
from keras_attn.data.reading.fasttext_and_conll import is_conll, is_fasttext, read_fasttext
from keras_attn.data.reading.folders import read_folder
from keras_attn.data.reading.messages import Row, refusal
from keras_attn.data.reading.request import SOURCE, TARGET, Columns, Request, labelled_roles
from keras_attn.data.reading.textfile import TextFile, open_bytes, open_text
from keras_attn.data.reading.workbooks import read_workbook

__all__ = ["read_labelled", "read_pairs"]


def read_labelled(
    path: str | os.PathLike[str],
    *,
    text_column: str | int | None = None,
    label_column: Columns | None = None,
    pair_column: str | int | None = None,
    label_separator: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    quote: str | None = None,
) -> tuple[list[Any], list[Any]]:
    """Read `(texts, labels)` from CSV, TSV, JSON, xlsx, Parquet, fastText or class folders.

    Files may be gzipped. Cells are stripped and their accents composed. Guesses, and rows
    skipped for lack of a text or label, are reported as warnings.

    Args:
        path: A file, or a folder that holds a folder of `.txt` files for each class.
        text_column: A name, or a position from 0. By default it is found by its name or content.
        label_column: A name or position. With a list of columns, each text gets a list of labels:
            the names of the columns that hold a 1, or else the labels that those columns hold.
        pair_column: The column of a second text. Each text is then a `(first, second)` tuple.
        label_separator: The text between labels in one cell. Each text then gets a list of labels.
        encoding: By default UTF-8, or else a guess.
        separator: The text between cells, such as `"|||"`. By default a comma, semicolon or tab.
        quote: The character around cells, or `"none"` if quotes are only text. By default `"`.

    Raises:
        ValueError: The file is empty, malformed or ambiguous. The message gives the fix.

    Example:
        >>> _ = Path("reviews.csv").write_text("text,label\\nHot and fresh,good\\nCold,bad")
        >>> keras_attn.read_labelled("reviews.csv")
        (['Hot and fresh', 'Cold'], ['good', 'bad'])
    """
    roles = labelled_roles(text_column, pair_column, label_column)
    request = Request(roles, encoding, separator, quote, label_separator=label_separator)
    texts, labels = read_columns(Path(path).expanduser(), request)
    return texts, labels


def read_pairs(
    path: str | os.PathLike[str],
    target_path: str | os.PathLike[str] | None = None,
    *,
    source_column: str | int | None = None,
    target_column: str | int | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    quote: str | None = None,
) -> tuple[list[str], list[str]]:
    """Read `(sources, targets)` from CSV, TSV, JSON, xlsx, Parquet, or two line-aligned files.

    Cells, warnings and errors are as in `read_labelled`.

    Args:
        path: A table of pairs; or, with `target_path`, the sources, one to a line.
        target_path: The targets, one to a line.
        source_column: A name, or a position from 0. By default it is found by its name or order.
        target_column: The same, for the targets.
        encoding, separator, quote: As in `read_labelled`.

    Example:
        >>> _ = Path("pairs.csv").write_text("source,target\\nA dog,Ein Hund")
        >>> keras_attn.read_pairs("pairs.csv")
        (['A dog'], ['Ein Hund'])
    """
    roles = (SOURCE.at(source_column), TARGET.at(target_column))
    request, first = Request(roles, encoding, separator, quote), Path(path).expanduser()
    if target_path is None:
        sources, targets = read_columns(first, request)
    else:
        sources, targets = read_aligned(first, Path(target_path).expanduser(), request)
    return sources, targets


def read_columns(path: Path, request: Request) -> tuple[list[Any], list[Any]]:
    """Return the inputs, as tuples if each has two parts, and the answers."""
    is_folder = path.is_dir() and request.is_text_and_label
    rows = (read_folder if is_folder else read_rows)(path, request)
    *inputs, answers = collect(path, rows, request)
    return list(zip(*inputs, strict=True)) if inputs[1:] else inputs[0], answers


def read_rows(
    path: Path, request: Request, own_form: Callable[[TextFile], Iterable[Row]] = lambda _: []
) -> Iterable[Row]:
    """Return a file's records, with a raw cell for each role. `own_form` gets the first try."""
    signature = _checked_signature(path)
    if signature.startswith(b"PK\x03\x04"):
        return read_workbook(path, request)
    if signature == b"PAR1\x15":
        return json_and_parquet.read_records(path, json_and_parquet.parquet_records(path), request)
    file = open_text(path, request.encoding)
    if not (first_lines := file.first_lines(1)):
        raise refusal(path, None, "the file is empty. Export it again.")
    file.report_guess()
    if json_and_parquet.is_json(file):
        return json_and_parquet.read_records(path, json_and_parquet.json_records(file), request)
    if rows := own_form(file):
        return rows
    if request.separator and request.separator in first_lines[0]:
        return read_delimited(file, request)
    if is_fasttext(first_lines[0]) and request.is_text_and_label:
        return read_fasttext(file, request)
    if all(role.chosen is None for role in request.roles) and is_conll(file):
        problem = "this is token tagging, with a token and its tag on each line, as in CoNLL."
        cure = "Give whole texts, or choose the columns if each word is a text."
        raise refusal(path, None, f"{problem} {cure}")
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
    _checked_signature(path)
    file = open_text(path, request.encoding)
    file.report_guess()
    return [line.strip() for line in file.lines()]


def _checked_signature(path: Path) -> bytes:
    """Return a file's first bytes, unless it is too large."""
    with open_bytes(path) as file:
        signature = file.read(5)
        file.seek(messages.MAX_FILE_BYTES)  # In gzip too, and without holding what it passes.
        if file.read(1):
            raise refusal(path, None, messages.TOO_LARGE)
    return signature
