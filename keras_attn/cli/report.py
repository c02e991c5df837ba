"""What an example prints and writes when it has finished."""

import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import chain, product
from pathlib import Path
from statistics import fmean
from typing import Any

from keras_attn.atomic_files import replacing
from keras_attn.data.splits import ASPECT_MARK, labels_of

# Everything that `str.splitlines` breaks at, so that every reader counts the same lines.
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def write_predictions(path: str | os.PathLike[str], predictions: Sequence[Any]) -> None:
    """Write one UTF-8 line for each prediction. A line break inside one becomes a space."""
    with replacing(Path(path)) as file:
        for prediction in predictions:
            file.write(f"{_LINE_BREAK.sub(' ', as_line(prediction))}\n".encode(errors="replace"))


def as_line(answer: str | list[str]) -> str:
    return ", ".join(answer) if isinstance(answer, list) else answer


def write_plot(path: Path, figure: Any) -> None:
    """Write a matplotlib figure as a PNG file, whole or not at all."""
    with replacing(path) as file:
        figure.savefig(file, format="png")


def accuracy(predictions: Sequence[Any], labels: Sequence[Any]) -> float | None:
    """Return the share of labelled records predicted right, or None if none has a label."""
    rows = _label_sets(predictions, labels)
    return fmean(found == true for found, true in rows) if rows else None


def bleu(predictions: Sequence[str], references: Sequence[str], tokenizer: str) -> float | None:
    """Return sacrebleu's score over the records with a reference, or None if none has one."""
    # `force` stops the complaint about tokenised text, which some corpora are by design.
    return _sacrebleu("BLEU", _answered(predictions, references), tokenize=tokenizer, force=True)


def chrf(predictions: Sequence[str], references: Sequence[str]) -> float | None:
    """As `bleu`, for chrF, which compares characters and so needs no tokenizer."""
    return _sacrebleu("CHRF", _answered(predictions, references))


def _sacrebleu(metric: str, pairs: list[tuple[str, str]], **options: Any) -> float | None:
    from sacrebleu import metrics

    found, true = [x for x, _ in pairs], [x for _, x in pairs]
    return getattr(metrics, metric)(**options).corpus_score(found, [true]).score if pairs else None


def samples(items: Sequence[Any]) -> list[Any]:
    """Return five items, evenly spread, since test files are often sorted by label."""
    count = min(5, len(items))
    return [items[sample * len(items) // count] for sample in range(count)]


def show_samples(
    inputs: Sequence[Any], predictions: Sequence[Any], expected: Sequence[Any]
) -> None:
    """Print the predictions for the `samples` of the inputs."""
    for item, found, true in samples(list(zip(inputs, predictions, expected, strict=True))):
        if not isinstance(item, str) and ASPECT_MARK in item[0]:
            item = item[0].replace(ASPECT_MARK, f"[{item[1]}]")
        lines = {"input": item} if isinstance(item, str) else {"first": item[0], "second": item[1]}
        lines |= {"predicted": found, "expected": true} if true else {"predicted": found}
        for title, text in lines.items():
            print(f"{title:>9}: {_printable(as_line(text), 160)}")
        print()


def show_classes(predictions: Sequence[Any], expected: Sequence[Any]) -> None:
    """Print precision, recall and F1 for each class, the commonest confusions, and mean F1s."""
    rows = _label_sets(predictions, expected)
    given, wanted = (Counter(chain(*side)) for side in zip(*rows, strict=True))
    right = Counter(name for found, true in rows for name in found & true)
    f1 = {name: 2 * right[name] / count for name, count in sorted((given + wanted).items())}
    print("precision  recall     F1   texts  class")
    for name, score in f1.items():
        precision, recall = (right[name] / max(side[name], 1) for side in (given, wanted))
        print(f"{precision:9.3f} {recall:7.3f} {score:6.3f} {wanted[name]:7,}  {_printable(name)}")
    mistakes = (product(sorted(true - found), sorted(found - true)) for found, true in rows)
    if confusions := Counter(chain(*mistakes)).most_common(10):
        print("\ncommonest confusions")
    for (missed, wrong), count in confusions:
        print(f"{count:9,}  {_printable(missed)} taken for {_printable(wrong)}")
    print(f"\nmacro F1 {fmean(f1.values() or [0]):.3f}")
    if isinstance(expected[0], list):
        print(f"micro F1 {2 * right.total() / max((given + wanted).total(), 1):.3f}")


def show_accuracy(predictions: Sequence[Any], expected: Sequence[Any]) -> None:
    """Print the share of texts whose label, or whole list of labels, is right."""
    name = "exactly right" if isinstance(expected[0], list) else "accuracy"
    print(f"{name} {accuracy(predictions, expected):.3f}")


def _answered(predictions: Sequence[Any], expected: Sequence[Any]) -> list[tuple[Any, Any]]:
    """An empty string is an unknown answer, but an empty list is the answer that none applies."""
    if len(predictions) != len(expected):
        raise ValueError(f"There are {len(predictions)} predictions for {len(expected)} records.")
    return [pair for pair in zip(predictions, expected, strict=True) if pair[1] not in ("", None)]


def _label_sets(predictions: Sequence[Any], expected: Sequence[Any]) -> list[tuple[set, set]]:
    return [(set(labels_of(x)), set(labels_of(y))) for x, y in _answered(predictions, expected)]


def _printable(text: str, width: int = 50) -> str:
    text = "".join(filter(str.isprintable, " ".join(text.split())))
    text = text if len(text) <= width else text[: width - 3] + "..."
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
