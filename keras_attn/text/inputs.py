"""Turning whatever holds a corpus in memory into lists of strings, pairs, labels and weights."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Set, Sized
from typing import Any

import numpy as np


def as_strings(values: Any, name: str = "texts") -> list[str]:
    """From a list, generator, array, column, tensor or dataset. A lone string is one text."""
    return _each(values, name, _text)


def as_labels(values: Any) -> list[str]:
    """As `as_strings`, but `3` gives `"3"`, and `True` gives `"True"`."""
    return _each(values, "labels", _label)


def as_texts(values: Any, pairs: bool = False) -> list[Any]:
    """Strings, or tuples if the first row has two. With `pairs`, two columns of a table do too."""
    is_table = pairs and getattr(values, "shape", ())[1:] == (2,)
    rows = np.asarray(values).tolist() if is_table else _items(values, "texts")
    return _each(rows, "texts", _pair if pairs or any(map(_is_group, rows[:1])) else _text)


def as_answers(values: Any, several: bool = False) -> list[Any]:
    """A label for each row; or a list for each, with `several` or if any row is a list."""
    rows = _items(values, "labels")
    if not (several or any(map(_is_group, rows))):
        return as_labels(rows)
    rows = _each(rows, "labels", lambda row: list(map(_label, row if _is_group(row) else [row])))
    is_table = len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
    if is_table and {label for row in rows for label in row} <= {"0", "1", "False", "True"}:
        raise ValueError(
            'labels holds rows of zeros and ones. Give the names that apply, as in [["joy"], '
            '["anger", "fear"], []].'
        )
    return rows


def weights_part(sample_weight: Any, rows: Sized) -> tuple[np.ndarray, ...]:
    """What follows the targets in a dataset of `rows`: their weights, or nothing."""
    if sample_weight is None:
        return ()
    weights = np.array(_each(sample_weight, "sample_weight", _weight), "float32")
    check_rows(texts=rows, sample_weight=weights)
    return (weights,)


def check_rows(*, may_be_empty: bool = False, **columns: Sized) -> None:
    lengths = {len(column) for column in columns.values()}
    if len(lengths) > 1:
        counts = " and ".join(f"{len(column):,} {name}" for name, column in columns.items())
        raise ValueError(f"Each row needs one of each, but there are {counts}.")
    if 0 in lengths and not may_be_empty:
        raise ValueError(f"`{next(iter(columns))}` is empty. A dataset needs at least one row.")


def _each(values: Any, name: str, convert: Callable[[Any], Any]) -> list[Any]:
    converted: list[Any] = []
    for row in _items(values, name):
        try:
            converted.append(convert(row))
        except ValueError as error:
            raise ValueError(f"{name}[{len(converted)}] {error}") from None
    return converted


def _items(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | bytes | numbers.Number):
        return [values]
    if hasattr(values, "element_spec"):
        return _dataset_items(values, name)
    if hasattr(values, "columns") and len(values.columns) > 1:
        raise ValueError(f"{name} is a table with columns {list(values.columns)}. Pass one column.")
    if hasattr(values, "shape"):
        if (array := np.asarray(values)).shape[1:] not in ((), (1,)):
            raise ValueError(f"{name} must have one entry a row. Received shape {array.shape}")
        return array.reshape(-1).tolist()
    if isinstance(values, os.PathLike):
        raise ValueError(f"{name} is a path. Read it first, with read_labelled or read_pairs.")
    if isinstance(values, Mapping | Set) or not isinstance(values, Iterable):
        kind = type(values).__name__
        raise ValueError(f"{name} must be a list, array, column or dataset. Received: {kind}")
    return list(values)


def _dataset_items(dataset: Any, name: str) -> list[Any]:
    if isinstance(dataset.element_spec, tuple | dict):
        cure = "Choose one, as in dataset.map(lambda text, label: text)."
        raise ValueError(f"{name} is a dataset whose elements have several parts. {cure}")
    if dataset.cardinality() == -1:  # tf.data.INFINITE_CARDINALITY
        raise ValueError(f"{name} is a dataset that never ends. Remove its repeat().")
    if dataset.element_spec.shape.rank == 0:
        dataset = dataset.batch(4096)  # One element at a time is very slow.
    return [item for batch in dataset for item in _items(batch, name)]


def _is_group(value: Any) -> bool:
    return isinstance(value, list | tuple | Set) or getattr(value, "ndim", 0) == 1


def _pair(value: Any) -> tuple[str, ...]:
    if not _is_group(value) or isinstance(value, Set) or len(value) != 2:
        raise ValueError(
            "must be a pair (first, second), as from `zip(firsts, seconds)`, in a corpus of pairs "
            f"or for a model with `pairs=True`. Received {type(value).__name__}: {value!r:.60}"
        )
    return tuple(map(_text, value))


def _text(value: Any) -> str:
    if isinstance(value, str) or isinstance(value := _scalar(value), str):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise ValueError("is bytes that are not UTF-8. Decode them first.") from None
    if repr(value) in ("None", "nan", "<NA>", "NaT"):
        raise ValueError(
            f"is missing ({value}). Drop or fill that row. pandas reads empty cells and words "
            "such as NA as missing, unless given keep_default_na=False."
        )
    raise ValueError(f"must be a string. Received {type(value).__name__}: {value!r:.60}")


def _label(value: Any) -> str:
    # pandas turns a column of integers into floats once it has held a missing value.
    if isinstance(value := _scalar(value), float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int) else _text(value)


def _weight(value: Any) -> float:
    if not (hasattr(value := _scalar(value), "__float__") and 0 <= float(value) < 3e38):
        raise ValueError(f"must be one number of 0 or more. Received: {value!r:.60}")
    return float(value)


def _scalar(value: Any) -> Any:
    return np.asarray(value).item() if getattr(value, "shape", None) == () else value
