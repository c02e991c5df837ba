"""A file, gzipped or not and in any encoding, as a stream of lines."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple, cast

from keras_attn.data.reading.messages import MAX_ROW_CHARACTERS, TOO_LONG, refusal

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


class TextFile(NamedTuple):
    """A file whose encoding is settled."""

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
            lines = self.lines("replace") if errors == "strict" else ()
            place = next((n for n, line in enumerate(lines, 1) if "\ufffd" in line), None)
            problem = f"this is not {self.encoding.upper()}: the file is binary, or in another"
            cure = f"Save it as CSV, TSV or JSON in UTF-8, or {NAME_THE_ENCODING}"
            raise refusal(self.path, place, f"{problem} encoding. {cure}") from None

    def first_lines(self, count: int) -> list[str]:
        """Return the first lines that are not blank, stripped."""
        return list(islice(filter(None, map(str.strip, self.lines(in_pieces=True))), count))


def open_text(path: Path, named: str | None = None) -> TextFile:
    """Settle a file's encoding. Only a byte-order mark overrules one that is `named`."""
    import chardet

    with open_bytes(path) as file:
        raw = file.read(4 if named else -1)
    choices = _MARKED + _UNMARKED.split()
    found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=choices)["encoding"]
    found = (found or "ascii").lower()
    if found in _MARKED:
        return TextFile(path, found)
    is_guess = not named and found not in ("ascii", "utf-8")
    return TextFile(path, found if is_guess else named or "utf-8", is_guess)
