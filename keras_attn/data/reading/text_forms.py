"""Texts that are in no table: fastText, SemEval, bare sentences, aligned files, class folders."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from keras_attn.data.reading import files
from keras_attn.data.reading.columns import Request
from keras_attn.data.reading.files import TOP_ROWS, Row, read_bytes, refusal, some, warn
from keras_attn.data.reading.tables import Table, as_cell, evenness, sample
from keras_attn.data.splits import ASPECT_MARK

# fastText's own scripts write ` , ` after the label.
_LABEL = re.compile(r"(?<!\S)__label__(\S*)(?: , )?")
_TAG = re.compile(r"[BIES]-[^,;]+|[^a-z,;]+|[,;]")
_POLARITIES = {"-1": "negative", "0": "neutral", "1": "positive", "": ""}
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
_OPTION = "separator= (--separator)"


def rows_of_no_table(path: Path, table: Table, request: Request) -> list[Row]:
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


def aligned_rows(paths: list[Path], request: Request) -> list[Row]:
    """Return the lines of two files in which line n of one translates line n of the other."""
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


def folder_rows(folder: Path, request: Request) -> Iterator[Row]:
    """Yield each file's name, with its text and label, in the order of the names."""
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
