"""Reading aspect-sentiment files."""

from pathlib import Path

from keras_attn.text.splits import Split

_POLARITIES = {"-1": "negative", "0": "neutral", "1": "positive"}


def read_aspects(path: Path) -> Split:
    """Read SemEval's form: a text with `$T$`, its aspect and a polarity, on three lines."""
    lines = [line.strip() for line in path.read_text("utf-8").rstrip().split("\n")]
    inputs = list(zip(lines[0::3], lines[1::3], strict=True))
    return Split(inputs, [_POLARITIES.get(label, label) for label in lines[2::3]])
