"""Reading aspect-sentiment files: SemEval's three lines a record, or a table."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from keras_attn.data.readers import read_rows
from keras_attn.data.reading.labels import clean, collect
from keras_attn.data.reading.messages import Row, excerpt, refusal, warn, where
from keras_attn.data.reading.roles import ASPECT, LABEL, TEXT, Request
from keras_attn.data.reading.textfile import TextFile
from keras_attn.data.splits import ASPECT_MARK, Split

_POLARITIES = {"-1": "negative", "0": "neutral", "1": "positive", "": ""}


def read_aspects(path: Path, request: Request | None = None) -> Split:
    """Return `(text, aspect)` pairs, with `$T$` in the aspect's place, and their labels."""
    request = request or Request((TEXT, ASPECT, LABEL))
    rows = read_rows(path, request, own_form=_three_line_rows)
    texts, aspects, labels = collect(path, _marked(path, rows), request)
    return Split(list(zip(texts, aspects, strict=True)), labels)


def split_at_aspect(text: str, aspect: str) -> tuple[str, str, str]:
    """Return what stands before the aspect, the aspect, and what stands after it.

    The aspect's place is the mark, or else its first mention.
    """
    if ASPECT_MARK in text or not (text and aspect):
        before, _, after = text.partition(ASPECT_MARK)
        return before, aspect, after.replace(ASPECT_MARK, aspect)
    text, aspect = clean(text), clean(aspect)
    places = _places(text, aspect)
    if not places:
        raise ValueError(
            f"The text {excerpt(text)} does not hold its aspect, {excerpt(aspect)}. "
            f"Put {ASPECT_MARK} in the aspect's place."
        )
    return text[: places[0].start()], places[0].group(), text[places[0].end() :]


def _three_line_rows(file: TextFile) -> list[Row]:
    """Return the records of a file in SemEval's form, and none for a file in another."""
    if [ASPECT_MARK in line for line in file.first_lines(2)] != [True, False]:
        return []
    rows: list[Row] = []
    lines = enumerate(map(str.strip, file.lines()), start=1)
    for line, text in lines:
        if not text:
            continue
        aspect, label = (next(lines, (0, ""))[1] for _ in range(2))
        if ASPECT_MARK not in text or ASPECT_MARK in aspect + label:
            raise refusal(
                file.path,
                line,
                f"this record is out of step. Give each three lines: the text with {ASPECT_MARK} "
                "in the aspect's place, the aspect, and the polarity (blank if unknown).",
            )
        rows.append((line, [text, aspect, label]))
    if all(cells[2] in _POLARITIES for _, cells in rows):
        return [(line, [text, aspect, _POLARITIES[label]]) for line, (text, aspect, label) in rows]
    return rows


def _marked(path: Path, rows: Iterable[Row]) -> Iterator[Row]:
    """Put the mark in the aspect's place, in texts that still hold the aspect itself."""
    repeated = []
    for line, cells in rows:
        text, aspect, label = map(clean, cells)
        if text and aspect and ASPECT_MARK not in text:
            places = _places(text, aspect)
            if not places:
                problem = f"the text does not hold its aspect, {excerpt(aspect)}."
                raise refusal(path, line, f"{problem} Put {ASPECT_MARK} in the aspect's place.")
            if len(places) > 1:
                repeated.append(line)
            text = text[: places[0].start()] + ASPECT_MARK + text[places[0].end() :]
        yield line, [text, aspect, label]
    if repeated:
        warn(
            path,
            f"{len(repeated):,} texts hold their aspect more than once ({where(repeated)}). "
            f"The first is taken; put {ASPECT_MARK} in the place of the one that is meant.",
        )


def _places(text: str, aspect: str) -> list[re.Match[str]]:
    """Find `rice` as a word rather than in `price`; but Chinese has no word boundaries."""
    anywhere = re.escape(aspect)
    as_word = list(re.finditer(rf"(?<!\w){anywhere}(?!\w)", text, re.IGNORECASE))
    return as_word or list(re.finditer(anywhere, text, re.IGNORECASE))
