"""Turning whatever holds texts in memory into a list of strings, or of pairs or lists of them."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np


def as_strings(values: Any, name: str = "texts") -> list[str]:
    """Return texts as a list of strings, in order.

    Args:
        values: A list, tuple, generator, NumPy array, pandas column, string tensor, or a
            `tf.data` dataset of strings, batched or not. A lone string is one text, and bytes
            are read as UTF-8.
        name: What error messages call `values`.
    """
    return _convert(values, name, _text)


def as_labels(values: Any) -> list[str]:
    """Return labels as a list of strings. As `as_strings`, but `3` gives `"3"`, `True` `"True"`."""
    return _convert(values, "labels", _label)


def as_texts(values: Any) -> list[Any]:
    """`as_pairs` if the first row holds several texts, and otherwise `as_strings`."""
    rows = list(_items(values, "texts"))
    return as_pairs(rows) if rows and _is_group(rows[0]) else as_strings(rows)


def as_pairs(values: Any) -> list[tuple[str, str]]:
    """Return `(first, second)` tuples, from rows of two texts or a table of two columns."""
    is_table = getattr(values, "shape", ())[1:] == (2,)
    rows = np.asarray(values).tolist() if is_table else _items(values, "texts")
    return _each(rows, "texts", _pair)


def as_answers(values: Any) -> list[Any]:
    """`as_label_lists` if any row is a list of labels, and otherwise `as_labels`."""
    rows = list(_items(values, "labels"))
    return as_label_lists(rows) if any(map(_is_group, rows)) else as_labels(rows)


def as_label_lists(values: Any) -> list[list[str]]:
    """Return the labels of each text. A row that is one label counts as a list of one."""
    rows = _each(_items(values, "labels"), "labels", _label_list)
    is_table = len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
    if is_table and {label for row in rows for label in row} <= {"0", "1", "False", "True"}:
        raise ValueError(
            'labels holds rows of zeros and ones. Give the names that apply, as in [["joy"], '
            '["anger", "fear"], []].'
        )
    return rows


def as_sample_weights(values: Any) -> np.ndarray:
    """Return one finite weight of 0 or more for each row."""
    wanted = "`sample_weight` must hold one number of 0 or more for each row."
    try:
        weights = np.array(list(_items(values, "sample_weight")), "float32")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{wanted} Received: {values!r:.60}") from error
    if weights.ndim != 1:
        raise ValueError(f"{wanted} Received: shape {weights.shape}")
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(f"{wanted} Received: {weights[bad[0]]} at row {bad[0]}")
    return weights


def _each(rows: Iterable[Any], name: str, convert: Callable[[Any], Any]) -> list[Any]:
    converted = []
    for index, row in enumerate(rows):
        try:
            converted.append(convert(row))
        except ValueError as error:
            raise ValueError(f"{name}[{index}] {error}") from None
    return converted


def _is_group(value: Any) -> bool:
    return isinstance(value, list | tuple | Set) or getattr(value, "ndim", 0) == 1


def _pair(value: Any) -> tuple[str, str]:
    if not _is_group(value) or isinstance(value, Set) or len(value) != 2:
        raise ValueError(
            "must be a pair (first, second), as from `zip(firsts, seconds)`, in a corpus of pairs "
            f"or for a model with `pairs=True`. Received {type(value).__name__}: {value!r:.60}"
        )
    first, second = map(_text, value)
    return first, second


def _label_list(value: Any) -> list[str]:
    return list(map(_label, value if _is_group(value) else [value]))


def _convert(values: Any, name: str, convert: Callable[[Any], str]) -> list[str]:
    return _each(_items(values, name), name, lambda x: x if type(x) is str else convert(x))


def _items(values: Any, name: str) -> Iterable[Any]:
    if isinstance(values, str | bytes | numbers.Number):
        return [values]
    if hasattr(values, "element_spec"):
        return _dataset_items(values, name)
    if hasattr(values, "columns") and len(values.columns) > 1:
        raise ValueError(f"{name} is a table with columns {list(values.columns)}. Pass one column.")
    if hasattr(values, "shape"):
        return _array_items(values, name)
    if isinstance(values, os.PathLike):
        raise ValueError(f"{name} is a path. Read it first, with read_labelled or read_pairs.")
    if isinstance(values, Mapping | Set) or not isinstance(values, Iterable):
        raise ValueError(
            f"{name} must be a list, array, column or dataset. Received: {type(values).__name__}"
        )
    return values


def _array_items(values: Any, name: str) -> list[Any]:
    array = np.asarray(values)
    if array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must have one entry for each row. Received shape {array.shape}")
    return array.reshape(-1).tolist()


def _dataset_items(dataset: Any, name: str) -> list[Any]:
    if isinstance(dataset.element_spec, tuple | dict):
        raise ValueError(
            f"{name} is a dataset whose elements have several parts. "
            "Choose one, as in dataset.map(lambda text, label: text)."
        )
    if dataset.cardinality() == -1:  # tf.data.INFINITE_CARDINALITY
        raise ValueError(f"{name} is a dataset that never ends. Remove its repeat().")
    if dataset.element_spec.shape.rank == 0:
        dataset = dataset.batch(4096)  # One element at a time is very slow.
    return [item for batch in dataset for item in _array_items(batch, name)]


def _text(value: Any) -> str:
    value = _scalar(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise ValueError("is bytes that are not UTF-8. Decode them first.") from None
    if _is_missing(value):
        raise ValueError(
            f"is missing ({value}). Drop or fill that row. pandas reads empty cells and words "
            "such as NA as missing, unless given keep_default_na=False."
        )
    raise ValueError(f"must be a string. Received {type(value).__name__}: {value!r:.60}")


def _label(value: Any) -> str:
    value = _scalar(value)
    if isinstance(value, int):
        return str(value)
    # pandas turns a column of integers into floats once it has held a missing value.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return _text(value)


def _scalar(value: Any) -> Any:
    """Unwrap a NumPy scalar or a tensor of rank 0."""
    return np.asarray(value).item() if getattr(value, "shape", None) == () else value


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float) and np.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")
