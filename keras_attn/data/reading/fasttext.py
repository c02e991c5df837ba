"""fastText's form: `__label__name` and the text on one line."""

import re
from collections.abc import Iterator

from keras_attn.data.reading.messages import refusal
from keras_attn.data.reading.roles import Row
from keras_attn.data.reading.textfile import TextFile

# fastText's own scripts write ` , ` after the label.
_LABEL = re.compile(r"(?<!\S)__label__(\S*)(?: , )?")


def is_fasttext(first_lines: list[str]) -> bool:
    return bool(_LABEL.search(first_lines[0]))


def read_fasttext(file: TextFile) -> Iterator[Row]:
    """Yield each line's text and label."""
    for line, text in enumerate(file.lines(), start=1):
        labels = _LABEL.findall(text)
        if len(labels) > 1:
            raise refusal(file.path, line, "this line has several labels. Keep one for each text.")
        if labels and re.search("[,;]", labels[0]):
            problem = "a separator follows the label. Put a space there, or give the file a header."
            raise refusal(file.path, line, problem)
        if text.strip():
            yield line, [_LABEL.sub("", text), "".join(labels)]
