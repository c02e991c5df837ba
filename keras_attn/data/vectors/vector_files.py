"""Word vectors in the text form that GloVe, word2vec and fastText write."""

import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from keras_attn.data.reading.messages import excerpt, refusal, some, warn
from keras_attn.data.reading.textfile import find_encoding, open_bytes

# Only these two part the fields: published files have words that are other kinds of space.
_WORD = re.compile(r"[ \t]*([^ \t]+)")
_HEADER = re.compile(r"[ \t]*([0-9]+)[ \t]+([0-9]+)")
_FORM = "Each line must be a word and its numbers, not binary. Unpack it if it is an archive."


def read_vector_file(path: Path, wanted: Callable[[str, int], bool]) -> dict[str, np.ndarray]:
    """Return the vector of each word for which `wanted(word, rank)` holds, in the file's order.

    Only those lines are parsed, so a file of gigabytes takes little memory.
    """
    vectors: dict[str, np.ndarray] = {}
    promised, width, count, foreign = None, None, 0, 0
    damaged = []
    for number, line in _lines(path):
        if width is None and (header := _HEADER.fullmatch(line)):
            promised, width = map(int, header.groups())
            continue
        count += 1
        word = _WORD.match(line)[1]  # type: ignore[index]
        if width is None:
            width = len(_fields(line)) - 1
        foreign += not word.isascii()
        if "\ufffd" in word:
            damaged.append(number)
            continue
        if word not in vectors and wanted(word, count - 1):
            vector = _vector(path, number, line, width)
            if vector is not None:
                vectors[word] = vector

    if not count:
        raise refusal(path, None, f"there are no vectors in it. {_FORM}")
    if vectors and all(map(_is_number, vectors)):
        raise refusal(path, None, f"there are no words in it, only numbers. {_FORM}")
    if len(damaged) > foreign / 2:
        raise refusal(path, damaged[0], f"this is not UTF-8. Save it as UTF-8. {_FORM}")
    if damaged:  # word2vec cuts long words at a byte, even inside a character.
        warn(path, f"left out {len(damaged):,} words that are not UTF-8 (line {some(damaged)}).")
    if promised is not None and count < promised:
        problem = f"its first line promises {promised:,} words, but it has {count:,}."
        warn(path, f"{problem} Unless you shortened it, download it again.")
    return vectors


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    with open_bytes(path) as file:
        encoding, _ = find_encoding(file.read(4), "utf-8")  # To detect one would load gigabytes.
        file.seek(0)
        with io.TextIOWrapper(file, encoding, "replace") as lines:
            texts = (line.rstrip(" \t\n\0\x1a") for line in lines)
            yield from ((number, text) for number, text in enumerate(texts, start=1) if text)


def _fields(line: str) -> list[str]:
    return list(filter(None, line.replace("\t", " ").split(" ")))


def _vector(path: Path, number: int, line: str, width: int) -> np.ndarray | None:
    """A line's numbers, or None if its word is a space or has one in it, as a few of GloVe's do."""
    fields = _fields(line)
    is_space = len(fields) == width and line[0] == " " and _is_number(fields[0])
    is_phrase = len(fields) > width + 1 and not _is_number(fields[-width - 1])
    if width and (is_space or is_phrase):
        return None
    if not width or len(fields) != width + 1:
        expected = f", where {width:,} were expected" if width else ""
        problem = f"{excerpt(fields[0])} has {len(fields) - 1:,} numbers{expected}."
        raise refusal(path, number, f"{problem} {_FORM}")
    try:
        vector = np.array(fields[1:], "float32")
    except ValueError:
        wrong = next(field for field in fields[1:] if not _is_number(field))
        raise refusal(path, number, f"{excerpt(wrong)} is not a number. {_FORM}") from None
    if not np.isfinite(vector).all():
        raise refusal(path, number, f"{excerpt(fields[0])} has NaN or infinity. Delete this line.")
    return vector


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True
