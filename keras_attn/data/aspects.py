"""The place of an aspect in its text: the mark `$T$`, or else its first mention."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from keras_attn.data.reading.files import Row, excerpt, refusal, warn, where
from keras_attn.data.reading.labels import clean
from keras_attn.data.splits import ASPECT_MARK

_PUT_THE_MARK = f"Put {ASPECT_MARK} in the aspect's place."


def split_at_aspect(text: str, aspect: str) -> tuple[str, str, str]:
    """Return what stands before the aspect, the aspect, and what stands after it."""
    if ASPECT_MARK in text or not (text and aspect):
        before, _, after = text.partition(ASPECT_MARK)
        return before, aspect, after.replace(ASPECT_MARK, aspect)
    text, aspect = clean(text), clean(aspect)
    if not (places := _places(text, aspect)):
        problem = f"The text {excerpt(text)} does not hold its aspect, {excerpt(aspect)}."
        raise ValueError(f"{problem} {_PUT_THE_MARK}")
    return text[: places[0].start()], places[0].group(), text[places[0].end() :]


def with_marks(path: Path, rows: Iterable[Row]) -> Iterator[Row]:
    repeated = []
    for line, cells in rows:
        text, aspect = map(clean, cells[:2])
        if text and aspect and ASPECT_MARK not in text:
            if not (places := _places(text, aspect)):
                problem = f"the text does not hold its aspect, {excerpt(aspect)}."
                raise refusal(path, line, f"{problem} {_PUT_THE_MARK}")
            repeated += [line] * (len(places) > 1)
            cells[0] = text[: places[0].start()] + ASPECT_MARK + text[places[0].end() :]
        yield line, cells
    if repeated:
        doubt = f"{len(repeated):,} texts hold their aspect more than once ({where(repeated)})"
        warn(path, f"{doubt}, so the first is taken. {_PUT_THE_MARK}")


def _places(text: str, aspect: str) -> list[re.Match[str]]:
    """Find `rice` as a word rather than in `price`; but Chinese has no word boundaries."""
    as_word = list(re.finditer(rf"(?<!\w){re.escape(aspect)}(?!\w)", text, re.IGNORECASE))
    return as_word or list(re.finditer(re.escape(aspect), text, re.IGNORECASE))
