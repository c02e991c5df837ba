"""A file, gzipped or not and in any encoding, as bytes and as lines."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, cast

from keras_attn.data.reading import messages
from keras_attn.data.reading.messages import excerpt, refusal, warn

NAME_THE_ENCODING = "name the encoding with encoding= (--encoding)."
_MARKED = ["utf-8-sig", "utf-16", "utf-32"]
# With no list, chardet takes short files in these encodings for their rarer neighbours.
_UNMARKED = "ascii utf-8 utf-16-le utf-16-be cp1252 cp1251 gb18030 big5 cp932 cp949"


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


def read_bytes(path: Path) -> bytes:
    with open_bytes(path) as file:
        file.seek(messages.MAX_FILE_BYTES)  # In gzip too, and without holding what it passes.
        if file.read(1):
            raise refusal(path, None, messages.TOO_LARGE)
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
    if named or encoding in ("ascii", "utf-8") or _would_garble_utf8(raw, encoding):
        return named or "utf-8", False
    return encoding, True


def _would_garble_utf8(raw: bytes, encoding: str) -> bool:
    """One stray byte makes chardet rule UTF-8 out, though all the other words are in it."""
    words = re.findall(rb"[\x80-\xff]+", raw)
    valid = sum(word.decode(errors="ignore").encode() == word for word in words)
    # A short word of Chinese is often valid UTF-8 by chance, and a Western one hardly ever.
    is_too_many = encoding.startswith("windows") and valid > 1 + len(words) // 20
    return is_too_many or 2 * valid >= max(1, len(words))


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
    """As `decode`. A guess at the encoding is reported, with words to judge it by."""
    encoding, is_guess = find_encoding(raw, named)
    lines = decode(path, raw, encoding)
    if is_guess:
        words = (word for line in lines for word in line.split() if not word.isascii())
        example = excerpt(" ".join(islice(words, 4)) or "".join(first_lines(lines, 1)))
        reading = f"read as {encoding}, giving {example}"
        warn(path, f"not UTF-8, so {reading}. If wrong, {NAME_THE_ENCODING}")
    return lines


def first_lines(lines: Iterable[str], count: int) -> list[str]:
    """Return the first lines that are not blank, stripped."""
    return list(islice(filter(None, map(str.strip, lines)), count))
