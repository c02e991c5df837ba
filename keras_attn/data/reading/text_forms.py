"""Texts that are not in a table: fastText's lines, bare sentences, and a folder for each class."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path

from keras_attn.data.reading import delimited
from keras_attn.data.reading.headers import find_header
from keras_attn.data.reading.messages import SEPARATOR_OPTION, Row, refusal, some, warn
from keras_attn.data.reading.records import as_cell
from keras_attn.data.reading.roles import Request
from keras_attn.data.reading.textfile import NAME_THE_ENCODING, TextFile, open_text

# fastText's own scripts write ` , ` after the label.
_LABEL = re.compile(r"(?<!\S)__label__(\S*)(?: , )?")
_TAG = re.compile(r"[BIES]-[^,;]+|[^a-z,;]+|[,;]")
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}


def rows_of_no_table(file: TextFile, separator: str, request: Request) -> Iterable[Row] | None:
    """Return the records of a text file, or None if `separator` does make a table of it."""
    lines, given = file.first_lines(200), request.form.separator
    if not (given and given in lines[0]):
        if request.is_text_and_label and _LABEL.search(lines[0]):
            return _fasttext(file)
        if all(role.chosen is None for role in request.roles) and _is_conll(file):
            problem = "this is token tagging, with a token and its tag on each line, as in CoNLL."
            cure = "Give whole texts, or choose the columns if each word is a text."
            raise refusal(file.path, None, f"{problem} {cure}")

    top, precedent = delimited.sample(file, separator, request.form.quote), request.precedent
    share, is_guess = delimited.evenness(top), not given and separator != "\t"
    is_prose = not any(re.search(r"\D[,;]\S|[,;][^\s\d]", line) for line in lines[1:] or lines)
    if not request.is_test:
        precedent.is_spaced = is_prose and separator in ",;"
    if find_header(top, request) is not None:
        return None
    if request.is_test and request.input_count == 1:  # Many bare sentences hold a comma.
        has_labels = any(x.strip() in precedent.labels for _, cells in top for x in cells)
        is_table = request.is_guided or (precedent.is_spaced if request.is_parallel else has_labels)
        if share < (0.9 if is_guess else 0.3) or (is_guess and is_prose and not is_table):
            if share >= 0.5:
                cure = f"If it is a table, give {SEPARATOR_OPTION}."
                warn(file.path, f"found no header, so each whole line is one text. {cure}")
            texts = "".join(file.lines()).rstrip().split("\n")  # Blank lines keep their place.
            return [(n, [x] + [""] * len(request.answers)) for n, x in enumerate(texts, start=1)]
    if not given and share < 1 and {line.count("@") for line in lines} == {1}:
        problem = "every line has one @. If it separates the columns, give it as"
        raise refusal(file.path, None, f"{problem} {SEPARATOR_OPTION}.")
    by_comma = delimited.evenness(delimited.sample(file, ",", request.form.quote))
    if is_guess and separator == ";" and share == by_comma:
        problem = "the separator could be a comma or a semicolon. Add a first line sep=, or sep=;"
        raise refusal(file.path, 1, f"{problem} or give {SEPARATOR_OPTION}.")
    return None


def _fasttext(file: TextFile) -> Iterator[Row]:
    for line, text in enumerate(file.lines(), start=1):
        labels = _LABEL.findall(text)
        if labels and re.search("[,;]", labels[0]):
            problem = "a separator follows the label. Put a space there, or give the file a header."
            raise refusal(file.path, line, problem)
        if text.strip():
            yield line, [_LABEL.sub("", text), as_cell(labels) if labels[1:] else "".join(labels)]


def _is_conll(file: TextFile) -> bool:
    """Whether each line is one token and its tags, in sentences that blank lines part."""
    lines = (text[:200].split() for text in islice(file.lines(), 200) if text[:2] != "# ")
    blocks = [list(block) for is_filled, block in groupby(lines, bool) if is_filled]
    rows = [row for block in blocks for row in block][1:]  # The first may be a header.
    tags = {row[-1] for row in rows}
    is_bio = "O" in tags and any(tag.startswith(("B-", "I-")) for tag in tags)
    sentences = sum(len({row[-1] for row in block}) > 1 for block in blocks)
    has_tags = all(map(_TAG.fullmatch, tags)) and any(map(str.isupper, tags))
    is_even = {len(row) for row in rows} in ({2}, {3}, {4})
    return is_even and (is_bio or (has_tags and sentences >= 3))


def read_folder(folder: Path, request: Request) -> Iterator[Row]:
    """Yield each file's name, with its text and label, in the order of the names."""
    guessed = []
    for name in _text_files(folder, request):
        file = open_text(folder / name, request.form.encoding)
        guessed += [f"{name} as {file.encoding}"] * file.guessed
        yield str(name), ["".join(file.lines()), name.parts[0] if name.parts[1:] else ""]
    if guessed:
        doubt = f"{len(guessed):,} files are not UTF-8. Read {some(guessed)}."
        warn(folder, f"{doubt} If wrong, {NAME_THE_ENCODING}")


def _text_files(folder: Path, request: Request) -> list[Path]:
    """Return the texts' paths within the folder."""
    # Each class is listed on its own because `rglob` does not enter linked folders.
    paths = (path for x in folder.iterdir() for path in (x.rglob("*") if x.is_dir() else [x]))
    names = sorted(path.relative_to(folder) for path in paths if path.is_file())
    names = [name for name in names if not re.search(r"/(\.|__MACOSX/)", f"/{name.as_posix()}")]
    inside = [name for name in names if len(name.parts) > 1]
    classes = {name.parts[0].lower() for name in inside}
    if "train" in classes and classes <= _SPLIT_NAMES:
        problem = f"this holds splits, not classes. Give one of them, such as {folder / 'train'}."
        raise refusal(folder, None, problem)

    # Beside class folders, a loose file is a README. Without them, it is an unlabelled text.
    texts = [name for name in inside or names if name.suffix.lower() == ".txt"]
    if not inside and not (request.is_test and texts):
        problem = "found no class folders. Lay texts out as class_name/text.txt, or give a file."
        raise refusal(folder, None, problem)
    if others := [name for name in inside if texts and name.suffix.lower() != ".txt"]:
        warn(folder, f"skipped {len(others):,} files that do not end in .txt: {some(others)}.")
    return texts or inside
