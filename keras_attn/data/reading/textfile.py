"""A file, gzipped or not and in any encoding, as a stream of lines."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple, cast

from keras_attn.data.reading.messages import MAX_ROW_CHARACTERS, TOO_LONG, excerpt, refusal, warn

NAME_THE_ENCODING = "name the encoding with encoding= (--encoding)."

_CURE_FOR_BINARY = f"Save it as CSV, TSV, JSON, xlsx or Parquet, or {NAME_THE_ENCODING}"
_MARKED = ["utf-8-sig", "utf-16", "utf-32"]
# With no list, chardet takes short files in these encodings for their rarer neighbours.
_UNMARKED = "ascii utf-8 utf-16-le utf-16-be cp1252 cp1251 gb18030 big5 cp932 cp949"
_CHUNK_BYTES, _SAMPLE_BYTES = 1 << 20, 8_000_000


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, and decompress it if it is gzip."""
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


class TextFile(NamedTuple):
    """A file whose encoding is settled. It is never held in memory whole."""

    path: Path
    encoding: str
    guessed: bool = False

    def lines(self, errors: str = "strict", *, in_pieces: bool = False) -> Iterator[str]:
        r"""Yield each line, ended by `\n`. One past the limit is refused, or comes `in_pieces`."""
        try:
            with open_bytes(self.path) as raw, io.TextIOWrapper(raw, self.encoding, errors) as file:
                for n, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")):
                    if len(line) > MAX_ROW_CHARACTERS and line[-1] != "\n" and not in_pieces:
                        raise refusal(self.path, n + 1, TOO_LONG)
                    # Joined files have a byte-order mark inside; fixed-width exports pad with NUL.
                    yield line.removeprefix("\ufeff").replace("\0", "")
        except UnicodeError:
            # UTF-16 refuses a file with no mark whatever `errors` says.
            place = self.first_undecodable_line() if errors == "strict" else None
            problem = f"this line is not {self.encoding.upper()}. Save the file as UTF-8, or"
            raise refusal(self.path, place, f"{problem} {NAME_THE_ENCODING}") from None

    def first_lines(self, count: int) -> list[str]:
        """Return the first lines that are not blank, stripped."""
        return list(islice(filter(None, map(str.strip, self.lines(in_pieces=True))), count))

    def first_undecodable_line(self) -> int:
        return next((n for n, line in enumerate(self.lines("replace"), 1) if "\ufffd" in line), 1)

    def report_guess(self) -> None:
        """Warn of a guessed encoding, with words by which the user can judge it."""
        if self.guessed:
            words = (word for line in self.lines(in_pieces=True) for word in line.split())
            example = " ".join(islice((word for word in words if not word.isascii()), 4))
            reading = f"{self.encoding}, giving {excerpt(example)}" if example else self.encoding
            warn(self.path, f"not UTF-8, so read as {reading}. If wrong, {NAME_THE_ENCODING}")


def open_text(path: Path, named: str | None = None, cure: str = _CURE_FOR_BINARY) -> TextFile:
    """Settle a file's encoding, and refuse it if it is not text."""
    import chardet

    with open_bytes(path) as file:
        # chardet judges by the start, so lines that are the same in most encodings are left out.
        sample = bytearray(file.readline(_CHUNK_BYTES))
        while len(sample) <= _SAMPLE_BYTES and (chunk := file.read(_CHUNK_BYTES)):
            if _is_telling(chunk := chunk + file.readline(_CHUNK_BYTES)):
                sample += b"".join(line for line in io.BytesIO(chunk) if _is_telling(line))
    found = chardet.detect(
        sample,
        max_bytes=_SAMPLE_BYTES,
        include_encodings=_MARKED + _UNMARKED.split(),
        # A few rows of French or Italian pass for Russian, which has whole words of such bytes.
        exclude_encodings=None if re.search(rb"[\xc0-\xff]{3}", sample) else ["cp1251"],
        no_match_encoding=None,
        prefer_superset=False,
    )
    guess = (found["encoding"] or "").lower()
    if guess in _MARKED:  # Under another encoding, the mark would become part of the first cell.
        return TextFile(path, guess)
    if guess or found["mime_type"] in (None, "application/octet-stream"):
        if named or _is_meant_as_utf8(sample, guess):
            return TextFile(path, named or "utf-8")
        if guess:
            return TextFile(path, guess, guessed=True)
    raise refusal(path, None, f"this is a binary file, or text in a rare encoding. {cure}")


def _is_telling(data: bytes) -> bool:
    return not data.isascii() or b"\0" in data


def _is_meant_as_utf8(sample: bytearray, guess: str) -> bool:
    """One stray byte in UTF-8 must be refused, as any guess would garble all the other lines."""
    if guess.startswith("utf"):
        return guess == "utf-8"
    lines = [line for line in sample.splitlines() if not line.isascii()]
    bad = sum(line.decode(errors="ignore").encode() != line for line in lines)
    # A short line of Chinese is often valid UTF-8 by chance, and a Western one hardly ever.
    by_chance = 1 + bad // 20 if guess.startswith("windows") else bad
    return len(lines) - bad > min(by_chance, bad - 1)
