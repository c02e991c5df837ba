"""What an example prints and writes when it has finished."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_attn.atomic_files import replacing
from keras_attn.data.splits import ASPECT_MARK

# Everything that `str.splitlines` breaks at, so that every reader counts the same lines.
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_SAMPLES = 5
_SAMPLE_WIDTH = 160


def write_predictions(path: str | os.PathLike[str], predictions: Sequence[Any]) -> None:
    """Write one UTF-8 line for each prediction. A line break inside one becomes a space."""
    with replacing(Path(path)) as file:
        for prediction in predictions:
            file.write(f"{_LINE_BREAK.sub(' ', as_line(prediction))}\n".encode(errors="replace"))


def as_line(answer: str | list[str]) -> str:
    """Return an answer as one string, with commas between several labels."""
    return ", ".join(answer) if isinstance(answer, list) else answer


def write_plot(path: Path, figure: Any) -> None:
    """Write a matplotlib figure as a PNG file, whole or not at all."""
    with replacing(path) as file:
        figure.savefig(file, format="png")


def accuracy(predictions: Sequence[str], labels: Sequence[str]) -> float | None:
    """Return the share of labelled records predicted right, or None if none has a label."""
    pairs = _answered(predictions, labels)
    return sum(predicted == label for predicted, label in pairs) / len(pairs) if pairs else None


def bleu(predictions: Sequence[str], references: Sequence[str], tokenizer: str) -> float | None:
    """Return sacrebleu's score over the records with a reference, or None if none has one."""
    # `force` stops the complaint about tokenised text, which some corpora are by design.
    return _sacrebleu("BLEU", _answered(predictions, references), tokenize=tokenizer, force=True)


def chrf(predictions: Sequence[str], references: Sequence[str]) -> float | None:
    """As `bleu`, for chrF, which compares characters and so needs no tokenizer."""
    return _sacrebleu("CHRF", _answered(predictions, references))


def _sacrebleu(metric: str, pairs: list[tuple[str, str]], **options: Any) -> float | None:
    if not pairs:
        return None
    from sacrebleu import metrics

    hypotheses, targets = zip(*pairs, strict=True)
    return getattr(metrics, metric)(**options).corpus_score(hypotheses, [targets]).score


def samples(items: Sequence[Any]) -> list[Any]:
    """Return a few items, evenly spread, since test files are often sorted by label."""
    count = min(_SAMPLES, len(items))
    return [items[sample * len(items) // count] for sample in range(count)]


def show_samples(
    inputs: Sequence[Any], predictions: Sequence[Any], expected: Sequence[Any]
) -> None:
    """Print the predictions for the `samples` of the inputs."""
    for index in samples(range(len(inputs))):
        item = inputs[index]
        if isinstance(item, str):
            _show("input", item)
        elif ASPECT_MARK in item[0]:
            _show("input", item[0].replace(ASPECT_MARK, f"[{item[1]}]"))
        else:
            _show("first", item[0])
            _show("second", item[1])
        _show("predicted", as_line(predictions[index]))
        if expected[index]:
            _show("expected", as_line(expected[index]))
        print()


def _answered(predictions: Sequence[str], expected: Sequence[str]) -> list[tuple[str, str]]:
    if len(predictions) != len(expected):
        raise ValueError(f"There are {len(predictions)} predictions for {len(expected)} records.")
    return [pair for pair in zip(predictions, expected, strict=True) if pair[1]]


def printable(text: str, width: int = _SAMPLE_WIDTH) -> str:
    """Return the start of a user's text on one line, in characters that the terminal can show."""
    text = "".join(filter(str.isprintable, " ".join(text.split())))
    if len(text) > width:
        text = text[: width - 3] + "..."
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _show(title: str, text: str) -> None:
    print(f"{title:>9}: {printable(text)}")
