"""fastText's lines of `__label__name` and a text, and CoNLL's of a token and its tag."""

import re
from collections.abc import Iterator
from itertools import groupby, islice

from keras_attn.data.reading.label_lists import as_cell
from keras_attn.data.reading.messages import Row, refusal
from keras_attn.data.reading.request import LABEL_SEPARATOR_OPTION, Request
from keras_attn.data.reading.textfile import TextFile

# fastText's own scripts write ` , ` after the label.
_LABEL = re.compile(r"(?<!\S)__label__(\S*)(?: , )?")
_TAG = re.compile(r"[BIES]-[^,;]+|[^a-z,;]+|[,;]")


def is_fasttext(first_line: str) -> bool:
    return bool(_LABEL.search(first_line))


def read_fasttext(file: TextFile, request: Request) -> Iterator[Row]:
    """Yield each line's text and label."""
    for line, text in enumerate(file.lines(), start=1):
        labels = _LABEL.findall(text)
        if len(labels) > 1 and not (request.takes_lists or request.ignores_answers):
            cure = f"To allow that, give , as {LABEL_SEPARATOR_OPTION}."
            raise refusal(file.path, line, f"this line has several labels. {cure}")
        if labels and re.search("[,;]", labels[0]):
            problem = "a separator follows the label. Put a space there, or give the file a header."
            raise refusal(file.path, line, problem)
        if text.strip():
            yield (
                line,
                [_LABEL.sub("", text), as_cell(labels) if request.takes_lists else "".join(labels)],
            )


def is_conll(file: TextFile) -> bool:
    """Whether each line is one token and its tags, in sentences that blank lines part."""
    lines = (text[:200].split() for text in islice(file.lines(), 200) if text[:2] != "# ")
    blocks = [list(block) for is_filled, block in groupby(lines, bool) if is_filled]
    rows = [row for block in blocks for row in block][1:]  # The first may be a header.
    tags = {row[-1] for row in rows}
    if {len(row) for row in rows} not in ({2}, {3}, {4}):
        return False
    is_bio = "O" in tags and any(tag.startswith(("B-", "I-")) for tag in tags)
    sentences = sum(len({row[-1] for row in block}) > 1 for block in blocks)
    has_tags = all(map(_TAG.fullmatch, tags)) and any(map(str.isupper, tags))
    return is_bio or (has_tags and sentences >= 3)
