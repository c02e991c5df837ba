"""Letting Keras's metrics for one-hot or binary labels read a classifier's class numbers."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import metrics, ops

from keras_attn.ops.tensors import Tensor, dtype_of

_ONE_HOT = (
    metrics.FBetaScore,
    metrics.CategoricalAccuracy,
    metrics.TopKCategoricalAccuracy,
    metrics.CategoricalCrossentropy,
)


def needs_indicators(metric: Any) -> bool:
    """Whether `metric` takes labels as zeros and ones, as `F1Score`, `AUC` and `Precision` do."""
    metric = _named(metric)
    return isinstance(metric, (*_ONE_HOT, metrics.BinaryAccuracy)) or hasattr(metric, "thresholds")


def for_class_numbers(metric: Any) -> Any:
    """`metric`, taught to read class numbers. It stays Keras's own, and is saved as such."""
    if not needs_indicators(metric):
        return metric
    found = _named(metric)
    vars(found)["update_state"] = functools.partial(_update, type(found).update_state, found)
    return found


def _named(metric: Any) -> Any:
    # `compile` also knows "acc", "ce" and others that `get` does not.
    with contextlib.suppress(ValueError):
        return metrics.get(metric)
    return metric


def _update(
    update: Callable,
    metric: keras.Metric,
    y_true: Tensor,
    y_pred: Tensor,
    sample_weight: Any = None,
) -> None:
    y_true, y_pred = map(ops.convert_to_tensor, (y_true, y_pred))
    classes = y_pred.shape[-1] if len(y_pred.shape) == 2 else 1
    if classes > 1 and tuple(y_true.shape[1:]) != (classes,):
        numbers = ops.reshape(ops.cast(y_true, "int32"), (-1,))
        y_true = ops.one_hot(numbers, classes, dtype=dtype_of(y_pred))
        by_class = getattr(metric, "multi_label", False) or any(
            getattr(metric, name, None) is not None for name in ("class_id", "top_k")
        )
        # Over both of two classes, precision and recall would only repeat the accuracy.
        if classes == 2 and not by_class and not isinstance(metric, _ONE_HOT):
            y_true, y_pred = y_true[:, 1:], y_pred[:, 1:]
    update(metric, y_true, y_pred, sample_weight=sample_weight)
