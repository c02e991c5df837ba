"""Measuring a classifier: Keras's metrics on class numbers, and the best threshold of a label."""

import contextlib
import functools
from typing import Any

import keras
import numpy as np
from keras import metrics, ops

from keras_attn.ops.tensors import Tensor, dtype_of

_BINS = 100
_FEWEST_TEXTS = 20  # With fewer, a label's own best threshold is mostly chance.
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
    vars(found)["update_state"] = functools.partial(_update, found)
    return found


def _named(metric: Any) -> Any:
    # `compile` also knows "acc", "ce" and others that `get` does not.
    with contextlib.suppress(ValueError):
        return metrics.get(metric)
    return metric


def _update(metric: Any, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
    y_true, y_pred = map(ops.convert_to_tensor, (y_true, y_pred))
    classes = y_pred.shape[-1] if len(y_pred.shape) == 2 else 1
    if classes > 1 and tuple(y_true.shape[1:]) != (classes,):
        numbers = ops.reshape(ops.cast(y_true, "int32"), (-1,))
        y_true = ops.one_hot(numbers, classes, dtype=dtype_of(y_pred))
        picks = any(getattr(metric, name, None) is not None for name in ("class_id", "top_k"))
        by_class = picks or getattr(metric, "multi_label", False) or isinstance(metric, _ONE_HOT)
        # Over both of two classes, precision and recall would only repeat the accuracy.
        if classes == 2 and not by_class:
            y_true, y_pred = y_true[:, 1:], y_pred[:, 1:]
    type(metric).update_state(metric, y_true, y_pred, sample_weight=sample_weight)


class LabelCounts(keras.metrics.Metric):
    """How many texts without and with each label got each hundredth of probability."""

    def __init__(self, labels: int, name: str = "label_counts", dtype: Any = "float32") -> None:
        super().__init__(name=name, dtype=dtype)
        self.counts = self.add_variable((2, labels, _BINS), "zeros", name="counts")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        bins = ops.minimum(ops.cast(ops.cast(y_pred, "float32") * _BINS, "int32"), _BINS - 1)
        labels = ops.arange(self.counts.shape[1], dtype="int32")
        sides = ops.cast(ops.cast(y_true, "float32") > 0.5, "int32")
        places = ops.reshape((sides * self.counts.shape[1] + labels) * _BINS + bins, (-1,))
        weights = ops.ones(ops.shape(y_pred), self.dtype)
        if sample_weight is not None:
            weights = weights * ops.reshape(ops.cast(sample_weight, self.dtype), (-1, 1))
        found = ops.segment_sum(ops.reshape(weights, (-1,)), places, np.prod(self.counts.shape))
        self.counts.assign_add(ops.reshape(found, self.counts.shape))

    def result(self) -> dict[str, Tensor]:
        return {}

    def best_thresholds(self) -> np.ndarray:
        """For each label the threshold with the highest F1. Rare labels take the best for all."""
        counts = np.asarray(ops.convert_to_numpy(self.counts), "float64")
        wrong, right = np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]  # From each bin upwards.
        texts = right[:, :1]
        f1 = (2 * right / np.maximum(right + wrong + texts, 1e-9))[:, 1:]
        own = np.array([_best(row) for row in f1])
        return np.where(texts[:, 0] >= _FEWEST_TEXTS, own, _best(f1.mean(axis=0))).astype("float32")


def _best(f1: np.ndarray) -> float:
    """Of the thresholds that tie, the middle one is the furthest from a mistake."""
    tied = np.flatnonzero(f1 >= f1.max() - 1e-9)
    return (tied[len(tied) // 2] + 1) / _BINS


class ChooseThresholds(keras.callbacks.Callback):
    """Thresholds are weights, so whatever keeps an epoch's weights keeps its thresholds too."""

    def on_test_end(self, logs: dict | None = None) -> None:
        self.model.thresholds.assign(self.model.label_counts.best_thresholds())
