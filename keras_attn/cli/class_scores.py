"""How a classifier did on each class, and which classes it confuses."""

from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from keras_attn.cli.report import accuracy, printable
from keras_attn.data.splits import labels_of

_CONFUSIONS = 10
_NAME_WIDTH = 50


def show_classes(predictions: Sequence[Any], expected: Sequence[Any]) -> None:
    """Print precision, recall and F1 for each class, the commonest confusions, and mean F1s."""
    if not find_spec("sklearn"):
        print("The scores of each class need scikit-learn: pip install 'keras-attn[examples]'")
        return
    from sklearn.metrics import precision_recall_fscore_support
    from sklearn.preprocessing import MultiLabelBinarizer

    rows = _scored(predictions, expected)
    names = sorted({name for row in rows for side in row for name in side})
    as_columns = MultiLabelBinarizer(classes=names).fit([]).transform
    found, true = (as_columns(side) for side in zip(*rows, strict=True))
    if len(names) == 1:  # scikit-learn would read one column as two classes.
        found, true = (np.pad(side, ((0, 0), (0, 1))) for side in (found, true))

    def scores(average: str | None) -> Any:
        options = {"labels": range(len(names)), "average": average, "zero_division": 0}
        return precision_recall_fscore_support(true, found, **options)

    print("precision  recall     F1   texts  class")
    for name, precision, recall, f1, texts in zip(names, *scores(None), strict=True):
        print(f"{precision:9.3f} {recall:7.3f} {f1:6.3f} {int(texts):7,}  {_name(name)}")
    if common := confusions(predictions, expected).most_common(_CONFUSIONS):
        print("\ncommonest confusions")
    for (right, wrong), count in common:
        print(f"{count:9,}  {_name(right)} taken for {_name(wrong)}")
    print(f"\nmacro F1 {scores('macro')[2]:.3f}")
    if isinstance(expected[0], list):
        print(f"micro F1 {scores('micro')[2]:.3f}")


def show_accuracy(predictions: Sequence[Any], expected: Sequence[Any]) -> None:
    """Print the share of texts whose label, or whole list of labels, is right."""
    if isinstance(expected[0], list):
        right = [found == true for found, true in _scored(predictions, expected)]
        print(f"exactly right {np.mean(right):.3f}")
    else:
        print(f"accuracy {accuracy(predictions, expected):.3f}")


def confusions(predictions: Sequence[Any], expected: Sequence[Any]) -> Counter[tuple[str, str]]:
    """Count each `(label that was missed, label that was wrongly given)` of one text."""
    return Counter(
        (missed, given)
        for found, true in _scored(predictions, expected)
        for missed in sorted(true - found)
        for given in sorted(found - true)
    )


def _scored(predictions: Sequence[Any], expected: Sequence[Any]) -> list[tuple[set, set]]:
    """An empty string is an unknown answer, but an empty list is the answer that none applies."""
    rows = zip(predictions, expected, strict=True)
    return [(set(labels_of(found)), set(labels_of(true))) for found, true in rows if true != ""]


def _name(label: str) -> str:
    return printable(label, _NAME_WIDTH)
