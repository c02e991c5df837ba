"""Reading users' files of texts, whose form is told by their content."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from keras_attn.data.aspects import with_marks
from keras_attn.data.reading.columns import Request, wanted_cells
from keras_attn.data.reading.files import Row
from keras_attn.data.reading.labels import collect
from keras_attn.data.reading.tables import Form, read_table
from keras_attn.data.reading.text_forms import aligned_rows, folder_rows, rows_of_no_table
from keras_attn.data.splits import Split


def read_labelled(
    path: str | os.PathLike[str],
    *,
    text_column: str | int | None = None,
    label_column: str | int | Sequence[str | int] | None = None,
    pair_column: str | int | None = None,
    label_separator: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    quote: str | None = None,
) -> tuple[list[Any], list[Any]]:
    """Read `(texts, labels)` from CSV, TSV, JSON, xlsx, Parquet, fastText or class folders.

    Cells are stripped and accents composed. Labels that differ only in case, spacing or a final
    `.` or `.0` are one class. A guess or a skipped row gives a warning, and a file that is empty,
    malformed or ambiguous a `ValueError` with the fix.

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

    Example:
        >>> _ = Path("reviews.csv").write_text("text,label\\nHot and fresh,good\\nCold,bad")
        >>> keras_attn.read_labelled("reviews.csv")
        (['Hot and fresh', 'Cold'], ['good', 'bad'])
    """
    pair = {} if pair_column is None else {"pair": pair_column}
    columns = {"text": text_column, **pair, "label": label_column}
    request = Request(Form(encoding, separator, quote), columns, label_separator)
    texts, labels = read_split([Path(path).expanduser()], request)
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

    Args:
        path: A table of pairs; or, with `target_path`, the sources, one to a line.
        target_path: The targets, one to a line.
        source_column, target_column: Names, or positions from 0. By default they are found.
        encoding, separator, quote: As in `read_labelled`, whose cleaning and errors apply too.

    Example:
        >>> _ = Path("pairs.csv").write_text("source,target\\nA dog,Ein Hund")
        >>> keras_attn.read_pairs("pairs.csv")
        (['A dog'], ['Ein Hund'])
    """
    columns = {"source": source_column, "target": target_column}
    paths = [Path(x).expanduser() for x in (path, target_path) if x is not None]
    sources, targets = read_split(paths, Request(Form(encoding, separator, quote), columns))
    return sources, targets


def read_split(paths: list[Path], request: Request, *, is_test: bool = False) -> Split:
    """Read one file or folder, or two aligned files. A test file keeps every record."""
    path, request.is_test = paths[0], is_test
    if paths[1:]:
        rows: Iterable[Row] = aligned_rows(paths, request)
    elif path.is_dir() and request.is_text_and_label:
        rows = folder_rows(path, request)
    else:
        table = read_table(path, request.form, request.rank)
        rows = rows_of_no_table(path, table, request) if table.lines else []
        rows = rows or wanted_cells(path, table, request)
    return collect(path, with_marks(path, rows) if "aspect" in request.names else rows, request)
