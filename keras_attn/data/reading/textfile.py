"""A file, compressed or not and in any encoding, as a stream of lines."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, cast

from keras_attn.data.reading import charsets
from keras_attn.data.reading.messages import (
    CURE_FOR_ENCODING,
    CURE_FOR_GUESS,
    MAX_ROW_CHARACTERS,
    excerpt,
    refusal,
    row_too_long,
    warn,
)

_HEAD_BYTES = 4096
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, and decompress it if it is gzip."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such file or folder. Check the path.")
    if not path.is_file():
        raise refusal(path, None, "this is a folder, pipe or device. Give an ordinary file.")
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            problem = f"the compressed data is damaged ({error}). Copy or compress it again."
            raise refusal(path, None, problem) from None


def first_bytes(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(_HEAD_BYTES)


@dataclass(frozen=True)
class TextFile:
    """A file whose encoding is settled. It is never held in memory whole."""

    path: Path
    encoding: str
    guessed: bool = False

    def lines(self) -> Iterator[str]:
        r"""Yield each line, ended by `\n` where the file has LF, CRLF or CR."""
        try:
            for line in _lines(self.path, self.encoding, MAX_ROW_CHARACTERS):
                # Joined files have a byte-order mark inside; fixed-width exports pad with NUL.
                yield line.removeprefix("\ufeff").replace("\0", "")
        except UnicodeError:
            problem = f"this is not valid {self.encoding}. {CURE_FOR_ENCODING}"
            raise refusal(self.path, self._first_undecodable_line(), problem) from None

    def first_lines(self, count: int) -> list[str]:
        """Return the first lines that are not blank, stripped."""
        return list(islice(filter(None, map(str.strip, self.lines())), count))

    def report_guess(self) -> None:
        """Warn of a guessed encoding, with words by which the user can judge it."""
        if not self.guessed:
            return
        words = (word for line in self.lines() for word in line.split() if not word.isascii())
        example = " ".join(islice(words, 4))
        giving = f", giving {excerpt(example)}" if example else ""
        warn(self.path, f"not UTF-8, so read as {self.encoding}{giving}. {CURE_FOR_GUESS}")

    def _first_undecodable_line(self) -> int:
        lines = _lines(self.path, self.encoding, MAX_ROW_CHARACTERS, errors="replace")
        try:
            return next((n for n, line in enumerate(lines, start=1) if "\ufffd" in line), 1)
        except UnicodeError:  # UTF-16 refuses a file with no mark, whatever `errors` says.
            return 1


def open_text(path: Path, encoding: str | None) -> TextFile:
    """Settle a file's encoding, and refuse it if it is not text."""
    head = first_bytes(path)
    marked = charsets.marked_encoding(head)
    wide = None if marked else charsets.unmarked_utf16(head)
    if not (marked or wide) and charsets.is_binary(head):
        problem = "this is a binary file, not text. Save it as CSV, TSV, JSON Lines or xlsx."
        raise refusal(path, None, problem)
    if encoding is not None:
        _check_encoding(encoding)
    # A mark is no guess, and under another encoding it would become part of the first cell.
    if known := marked or encoding:
        return TextFile(path, known)
    # Latin-1 maps bytes to characters one to one, so this splits lines without decoding them.
    raw_lines = (line.encode("latin-1") for line in _lines(path, "latin-1", _MAX_ROW_BYTES))
    guess = wide or charsets.guess_encoding(path, raw_lines)
    return TextFile(path, guess, guessed=guess != "utf-8")


def _check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(
            f"encoding must be a name such as 'utf-8', 'cp1252' or 'gbk'. Received: {encoding!r}"
        ) from None


def _lines(path: Path, encoding: str, limit: int, errors: str = "strict") -> Iterator[str]:
    with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, errors) as file:
        for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), start=1):
            if len(line) > limit and not line.endswith("\n"):
                raise row_too_long(path, number)
            yield line
