"""Reading users' files of texts, whose form is told by their content."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from keras_attn.data.reading.columns import wanted_cells
from keras_attn.data.reading.headers import header_rank
from keras_attn.data.reading.labels import collect
from keras_attn.data.reading.messages import Row
from keras_attn.data.reading.roles import SOURCE, TARGET, Columns, Request, labelled_roles
from keras_attn.data.reading.tables import Form, read_table, read_text
from keras_attn.data.reading.text_forms import read_folder, rows_of_no_table
from keras_attn.data.reading.textfile import TextFile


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

    Files may be gzipped. Cells are stripped and accents composed. Labels that differ only in
    case, spacing or a final `.` or `.0` are one class. Guesses and skipped rows give warnings.

    Args:
        path: A file, or a folder that holds a folder of `.txt` files for each class.
        text_column: A name, or a position from 0. By default it is found by its name or content.
        label_column: A name or position. With a list of columns, each text gets a list of labels:
            the names of the columns that hold a 1, or else the labels that those columns hold.
        pair_column: The column of a second text. Each text is then a `(first, second)` tuple.
            One named `text_pair` or the like is found, unless `text_column` is given.
        label_separator: The text between labels in one cell. Each text then gets a list of labels.
        encoding: By default it is detected.
        separator: The text between cells, such as `"|||"`. By default it is found.
        quote: The character around cells, or `"none"` if quotes are only text. By default `"`.

    Raises:
        ValueError: The file is empty, malformed or ambiguous. The message gives the fix.

    Example:
        >>> _ = Path("reviews.csv").write_text("text,label\\nHot and fresh,good\\nCold,bad")
        >>> keras_attn.read_labelled("reviews.csv")
        (['Hot and fresh', 'Cold'], ['good', 'bad'])
    """
    roles = labelled_roles(text_column, pair_column, label_column)
    request = Request(roles, Form(encoding, separator, quote), label_separator=label_separator)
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
    request, first = Request(roles, Form(encoding, separator, quote)), Path(path).expanduser()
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
    table = read_table(path, request.form, lambda top: header_rank(top, request))
    if table.file:
        rows = own_form(table.file) or rows_of_no_table(table.file, table.separator, request)
        if rows is not None:
            return rows
    return wanted_cells(path, table, request)


def read_aligned(source_path: Path, target_path: Path, request: Request) -> list[list[str]]:
    """Return the lines of two files in which line n of one translates line n of the other."""
    if any(role.chosen is not None for role in request.roles):
        raise ValueError(
            "Two aligned files have no columns to choose. Give one file, or no column."
        )
    files = [read_text(path, request.form) for path in (source_path, target_path)]
    sources, targets = ([line.strip() for line in file.lines()] for file in files)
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
