"""Telling a file's encoding from its bytes."""

import codecs
import re
from collections.abc import Iterable
from pathlib import Path

from keras_attn.data.reading.messages import CURE_FOR_ENCODING, refusal

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # It begins with UTF-16's mark, so it comes first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# An open guess takes Windows-1252 for its neighbours, so there are only these.
_LEGACY = ("windows-1252", "gbk")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_SAMPLE_BYTES = 1 << 18


def marked_encoding(head: bytes) -> str | None:
    """Return the encoding that a byte-order mark declares."""
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)


def unmarked_utf16(head: bytes) -> str | None:
    """Recognise UTF-16 by the zero byte beside each ASCII character."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) < max(3, len(head) // 40, 4 * min(even, odd)):
        return None
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    text = head.decode(encoding, "replace")
    return (
        encoding if re.search("[\n\r\t,;]", text) and not _CONTROL.search(text.encode()) else None
    )


def is_binary(head: bytes) -> bool:
    """Many control bytes mean binary, unless the first line has none and the lines are UTF-8."""
    if head.startswith((b"%PDF-", b"PAR1", b"\xd0\xcf\x11\xe0")):  # PDF, Parquet, xls
        return True
    if len(_CONTROL.findall(head)) <= len(head) / 20:
        return False
    whole_lines = head.splitlines()[:-1] or [head]
    return bool(_CONTROL.search(whole_lines[0])) or not _decodes(b"\n".join(whole_lines), "utf-8")


def guess_encoding(path: Path, lines: Iterable[bytes]) -> str:
    """Return `utf-8` if every line is, or else the likelier of Windows-1252 and GBK."""
    sample = bytearray()
    good = bad = first_bad = 0
    for number, line in enumerate(lines, start=1):
        if line.isascii():
            continue
        if _decodes(line, "utf-8"):
            good += 1
            continue
        bad, first_bad = bad + 1, first_bad or number
        if len(sample) < _SAMPLE_BYTES:
            sample += line
    if not bad:
        return "utf-8"

    encoding = _legacy_encoding(bytes(sample))
    # A short line of GBK may be valid UTF-8 by chance; one of Windows-1252 hardly ever is.
    if good >= (bad if encoding == "gbk" else 1):
        problem = "this line is not UTF-8, though others are."
    elif encoding is None:
        problem = "this is not UTF-8, UTF-16, Windows-1252 or GBK."
    else:
        return encoding
    raise refusal(path, first_bad, f"{problem} {CURE_FOR_ENCODING}")


def _legacy_encoding(sample: bytes) -> str | None:
    possible = [encoding for encoding in _LEGACY if _decodes(sample, encoding)]
    if len(possible) < 2:
        return possible[0] if possible else None
    # Statistical detectors err both ways on a few rows, so they get only the unclear cases.
    share = _western_share(sample.decode("gbk"))
    if not 0.2 < share < 0.8:
        return "windows-1252" if share > 0.5 else "gbk"
    from charset_normalizer import from_bytes

    best = from_bytes(sample, cp_isolation=["cp1252", "gbk"]).best()
    is_chinese = best.encoding == "gbk" if best else share < 0.5
    return "gbk" if is_chinese else "windows-1252"


def _western_share(as_gbk: str) -> float:
    """Return the share of Chinese characters that look like accents misread.

    Read as GBK, an accent swallows the letter after it, or stands alone inside a Latin word.
    """
    runs = re.findall(r"([A-Za-z]?)([^\x00-\x7f]+)", as_gbk)
    suspects = [
        character.encode("gbk")[1:].isascii() or (bool(letter) and len(run) == 1)
        for letter, run in runs
        for character in run
    ]
    return sum(suspects) / len(suspects)


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True
