"""Choosing the probability from which a text has a label, where it can have several."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.ops.tensors import Tensor

_BINS = 100
_FEWEST_TEXTS = 20  # With fewer, a label's own best threshold is mostly chance.


class LabelCounts(keras.metrics.Metric):
    """How many texts without and with each label got each hundredth of probability.

    It reports nothing, and is read by `best_thresholds`.
    """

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
    """Sets a model's thresholds after each validation.

    They are weights, so whatever keeps an epoch's weights keeps the thresholds that go with them.
    """

    def on_test_end(self, logs: dict | None = None) -> None:
        self.model.thresholds.assign(self.model.label_counts.best_thresholds())
