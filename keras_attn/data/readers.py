"""Reading users' texts: from a table, fastText, SemEval, bare or aligned lines, or folders."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from keras_attn.data.aspects import with_marks
from keras_attn.data.reading import files
from keras_attn.data.reading.columns import Request, wanted_cells
from keras_attn.data.reading.files import TOP_ROWS, Row, read_bytes, refusal, some, warn
from keras_attn.data.reading.labels import collect
from keras_attn.data.reading.tables import Form, Table, as_cell, evenness, read_table, sample
from keras_attn.data.splits import ASPECT_MARK, Split

# fastText's own scripts write ` , ` after the label.
_LABEL = re.compile(r"(?<!\S)__label__(\S*)(?: , )?")
_TAG = re.compile(r"[BIES]-[^,;]+|[^a-z,;]+|[,;]")
_POLARITIES = {"-1": "negative", "0": "neutral", "1": "positive", "": ""}
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
_OPTION = "separator= (--separator)"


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
        rows: Iterable[Row] = _aligned_rows(paths, request)
    elif path.is_dir() and request.is_text_and_label:
        rows = _folder_rows(path, request)
    else:
        table = read_table(path, request.form, request.rank)
        rows = _rows_of_no_table(path, table, request) if table.lines else []
        rows = rows or wanted_cells(path, table, request)
    return collect(path, with_marks(path, rows) if "aspect" in request.names else rows, request)


def _rows_of_no_table(path: Path, table: Table, request: Request) -> list[Row]:
    """Return the records of a text file, or none if its separator does make a table of it."""
    lines, form = files.first_lines(table.lines, TOP_ROWS), request.form
    if "aspect" in request.names and [ASPECT_MARK in x for x in lines[:2]] == [True, False]:
        return _semeval(path, table.lines)
    if not (form.separator and form.separator in lines[0]):
        if request.is_text_and_label and _LABEL.search(lines[0]):
            return list(_fasttext(path, table.lines))
        if all(role.chosen is None for role in request.roles) and _is_conll(table.lines):
            problem = "this is token tagging, with a token and its tag on each line, as in CoNLL."
            cure = "Give whole texts, or choose the columns if each word is a text."
            raise refusal(path, None, f"{problem} {cure}")

    top = sample(table.lines, table.separator, form.quote)
    share, is_guess = evenness(top), not form.separator and table.separator != "\t"
    is_prose = not any(re.search(r"\D[,;]\S|[,;][^\s\d]", line) for line in lines[1:] or lines)
    if not request.is_test:
        request.is_spaced = is_prose and table.separator in ",;"
    if request.find_header(top) is not None:
        return []
    if request.is_test and len(request.inputs) == 1:  # Many bare sentences hold a comma.
        has_labels = any(x.strip() in request.labels for _, cells in top for x in cells)
        is_table = request.is_guided or (request.is_spaced if request.is_parallel else has_labels)
        if share < (0.9 if is_guess else 0.3) or (is_guess and is_prose and not is_table):
            if share >= 0.5:
                doubt = "found no header, so each whole line is one text."
                warn(path, f"{doubt} If it is a table, give {_OPTION}.")
            texts = "".join(table.lines).rstrip().split("\n")  # Blank lines keep their place.
            return [(n, [x] + [""] * len(request.answers)) for n, x in enumerate(texts, start=1)]
    if not form.separator and share < 1 and {line.count("@") for line in lines} == {1}:
        raise refusal(path, None, f"every line has one @. If it parts columns, give {_OPTION}.")
    by_comma = evenness(sample(table.lines, ",", form.quote))
    if is_guess and table.separator == ";" and share == by_comma:
        problem = "the separator could be a comma or a semicolon."
        raise refusal(path, 1, f"{problem} Add a first line sep=, or sep=; or give {_OPTION}.")
    return []


def _fasttext(path: Path, lines: Sequence[str]) -> Iterator[Row]:
    for line, text in enumerate(lines, start=1):
        labels = _LABEL.findall(text)
        if labels and re.search("[,;]", labels[0]):
            problem = "a separator follows the label. Put a space there, or give the file a header."
            raise refusal(path, line, problem)
        if text.strip():
            yield line, [_LABEL.sub("", text), as_cell(labels) if labels[1:] else "".join(labels)]


def _semeval(path: Path, lines: Sequence[str]) -> list[Row]:
    rows: list[Row] = []
    numbered = enumerate(map(str.strip, lines), start=1)
    for line, text in ((line, text) for line, text in numbered if text):
        aspect, label = (next(numbered, (0, ""))[1] for _ in range(2))
        if ASPECT_MARK not in text or ASPECT_MARK in aspect + label:
            cure = f"the text with {ASPECT_MARK}, the aspect, and the polarity (blank if unknown)."
            raise refusal(path, line, f"this record is out of step. Give each three lines: {cure}")
        rows.append((line, [text, aspect, label]))
    if all(cells[2] in _POLARITIES for _, cells in rows):
        return [(line, [text, aspect, _POLARITIES[label]]) for line, (text, aspect, label) in rows]
    return rows


def _is_conll(lines: Sequence[str]) -> bool:
    """Whether each line is one token and its tags, in sentences that blank lines part."""
    words = (text[:200].split() for text in lines[:TOP_ROWS] if text[:2] != "# ")
    blocks = [list(block) for is_filled, block in groupby(words, bool) if is_filled]
    rows = [row for block in blocks for row in block][1:]  # The first may be a header.
    tags = {row[-1] for row in rows}
    is_bio = "O" in tags and any(tag.startswith(("B-", "I-")) for tag in tags)
    sentences = sum(len({row[-1] for row in block}) > 1 for block in blocks)
    has_tags = all(map(_TAG.fullmatch, tags)) and any(map(str.isupper, tags))
    is_even = {len(row) for row in rows} in ({2}, {3}, {4})
    return is_even and (is_bio or (has_tags and sentences >= 3))


def _aligned_rows(paths: list[Path], request: Request) -> list[Row]:
    if any(role.chosen is not None for role in request.roles):
        raise ValueError("Two aligned files have no columns. Give one file, or choose no column.")
    both = (files.read_lines(x, read_bytes(x), request.form.encoding) for x in paths)
    sources, targets = (list(map(str.strip, lines)) for lines in both)
    # Blank lines at the end may be an editor's, or an empty last record.
    if any(sources[len(targets) :] + targets[len(sources) :]):
        problem = f"{paths[0]} has {len(sources):,} lines but {paths[1]} has {len(targets):,}."
        raise ValueError(f"{problem} Each pair needs a line in both: find the one lost or split.")
    pairs = [list(pair) for pair in zip(sources, targets, strict=False)]
    while pairs and not any(pairs[-1]):
        pairs.pop()
    return [(n, pair) for n, pair in enumerate(pairs, start=1) if request.is_test or any(pair)]


def _folder_rows(folder: Path, request: Request) -> Iterator[Row]:
    # Each class is listed on its own because `rglob` does not enter linked folders.
    paths = (path for x in folder.iterdir() for path in (x.rglob("*") if x.is_dir() else [x]))
    names = sorted(path.relative_to(folder) for path in paths if path.is_file())
    names = [name for name in names if not re.search(r"/(\.|__MACOSX/)", f"/{name.as_posix()}")]
    inside = [name for name in names if len(name.parts) > 1]
    if {"train"} <= {name.parts[0].lower() for name in inside} <= _SPLIT_NAMES:
        problem = f"this holds splits, not classes. Give one of them, such as {folder / 'train'}."
        raise refusal(folder, None, problem)
    # Beside class folders, a loose file is a README. Without them, it is an unlabelled text.
    texts = [name for name in inside or names if name.suffix.lower() == ".txt"]
    if not inside and not (request.is_test and texts):
        problem = "found no class folders. Lay texts out as class_name/text.txt, or give a file."
        raise refusal(folder, None, problem)
    if others := [name for name in inside if texts and name.suffix.lower() != ".txt"]:
        warn(folder, f"skipped {len(others):,} files that do not end in .txt: {some(others)}.")

    guessed = []
    for name in texts or inside:
        raw = read_bytes(folder / name)
        encoding, is_guess = files.find_encoding(raw, request.form.encoding)
        guessed += [f"{name} as {encoding}"] * is_guess
        text = "".join(files.decode(folder / name, raw, encoding))
        yield str(name), [text, name.parts[0] if inside else ""]
    if guessed:
        doubt = f"{len(guessed):,} files are not UTF-8. Read {some(guessed)}."
        warn(folder, f"{doubt} If wrong, {files.NAME_THE_ENCODING}")
