"""A user's file as bytes and as lines, its limits, and messages that say where the trouble is."""

import gzip
import inspect
import io
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import IO, cast

MAX_FILE_BYTES = 2_000_000_000
MAX_ROW_CHARACTERS = 5_000_000
MAX_COLUMNS = 20_000
TOP_ROWS = 200  # These show the separator and the sheet.
SAMPLE_ROWS = 1000  # These show what each column holds.

_MARKED = ["utf-8-sig", "utf-16", "utf-32"]
# With no list, chardet takes short files in these encodings for their rarer neighbours.
_UNMARKED = "ascii utf-8 utf-16-le utf-16-be cp1252 cp1251 gb18030 big5 cp932 cp949"

NAME_THE_ENCODING = "name the encoding with encoding= (--encoding)."
GIVE_SEPARATOR = "If no comma, semicolon or tab parts the columns, give separator= (--separator)."
TOO_LARGE = f"it holds more than the limit of {MAX_FILE_BYTES:,} bytes. Give a part of it."
TOO_LONG = (
    f"a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
    "Put each record on a line of its own, close any open quote, or split the text."
)
TOO_WIDE = f"there are more columns than the limit of {MAX_COLUMNS:,}. Keep those that you need."
TOO_MANY_FIELDS = (
    "too many fields: {} where the table has {} columns. Put double quotes around a cell that "
    "holds the separator, or name every column in a header. If the file has another separator or "
    "quote, give separator= (--separator) or quote= (--quote)."
)

# A line's number, or words such as "record 3" where there are no lines. A row has cells there.
Place = int | str
Row = tuple[Place, list[str]]
# How well a table's first rows suit a reader: nothing, or a level from 1 and what breaks ties.
Rank = Callable[[list[Row]], tuple[int, ...]]


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such file or folder. Check the path.")
    if not path.is_file():
        raise refusal(path, None, "this is a folder, pipe or device. Give an ordinary file.")
    with path.open("rb") as file:
        is_gzip = file.peek(2).startswith(b"\x1f\x8b")
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            problem = f"the compressed data is damaged ({error}). Copy or compress it again."
            raise refusal(path, None, problem) from None


def read_bytes(path: Path) -> bytes:
    with open_bytes(path) as file:
        file.seek(MAX_FILE_BYTES)  # In gzip too, and without holding what it passes.
        if file.read(1):
            raise refusal(path, None, TOO_LARGE)
        file.seek(0)
        return file.read()


def find_encoding(raw: bytes, named: str | None) -> tuple[str, bool]:
    """Return the encoding, and whether it is a guess. Only a byte-order mark beats `named`."""
    import chardet

    choices = _MARKED + _UNMARKED.split()
    found = chardet.detect(raw, max_bytes=4 if named else len(raw) + 1, include_encodings=choices)
    encoding = (found["encoding"] or "ascii").lower()
    if encoding in _MARKED:
        return encoding, False
    if named or encoding in ("ascii", "utf-8"):
        return named or "utf-8", False
    # One stray byte makes chardet rule UTF-8 out, and its guess would garble all the other words.
    words = re.findall(rb"[\x80-\xff]+", raw)
    valid = sum(word.decode(errors="ignore").encode() == word for word in words)
    # A short word of Chinese is often valid UTF-8 by chance, and a Western one hardly ever.
    is_utf8 = encoding.startswith("windows") and valid > 1 + len(words) // 20
    return ("utf-8", False) if is_utf8 or 2 * valid >= max(1, len(words)) else (encoding, True)


def decode(path: Path, raw: bytes, encoding: str) -> list[str]:
    """Return the lines, with their ends."""
    try:
        with io.TextIOWrapper(io.BytesIO(raw), encoding) as file:
            # Joined files have a byte-order mark inside; fixed-width exports pad with NUL.
            return [line.removeprefix("\ufeff").replace("\0", "") for line in file]
    except UnicodeError:
        before = raw.decode(encoding, "replace").partition("\ufffd")[0]
        problem = f"this is not {encoding.upper()}: the file is binary, damaged here, or in another"
        cure = f"Correct it, save it as CSV, TSV or JSON in UTF-8, or {NAME_THE_ENCODING}"
        raise refusal(path, before.count("\n") + 1, f"{problem} encoding. {cure}") from None


def read_lines(path: Path, raw: bytes, named: str | None) -> list[str]:
    encoding, is_guess = find_encoding(raw, named)
    lines = decode(path, raw, encoding)
    if is_guess:
        words = (word for line in lines for word in line.split() if not word.isascii())
        example = excerpt(" ".join(islice(words, 4)) or "".join(first_lines(lines, 1)))
        reading = f"read as {encoding}, giving {example}"
        warn(path, f"not UTF-8, so {reading}. If wrong, {NAME_THE_ENCODING}")
    return lines


def first_lines(lines: Iterable[str], count: int) -> list[str]:
    return list(islice(filter(None, map(str.strip, lines)), count))


def need(library: str, extra: str, job: str) -> None:
    if not find_spec(library):
        raise ImportError(f"{job} needs {library}: pip install 'keras-attn[{extra}]'")


def refusal(path: Path, place: Place | None, problem: str) -> ValueError:
    """Return the error to raise. `problem` ends with the cure."""
    return ValueError(f"{path}, {where([place])}: {problem}" if place else f"{path}: {problem}")


def warn(path: Path, message: str) -> None:
    """Warn from the caller's own line, however deep in the readers this is."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(f"{Path(__file__).parents[1]}{os.sep}"):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"{path}: {message}", stacklevel=level)


def where(places: Sequence[Place]) -> str:
    return some(places) if isinstance(places[0], str) else f"line {some(places)}"


def some(items: Sequence[object], most: int = 5) -> str:
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listing(names: Sequence[str], positions: Sequence[int] | None = None) -> str:
    return some([f"{i}: {excerpt(names[i])}" for i in positions or range(len(names))], most=12)
