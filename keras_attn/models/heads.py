"""What a classifier makes of a text's vector: all that depends on a text having one label."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attn.text.inputs import as_labels
from keras_attn.training.losses import ClassCrossentropy


class OneLabel(NamedTuple):
    """Each text has one of `labels`. Its target is that label's position."""

    labels: list[str]

    def layer(self, **options: Any) -> keras.Layer:
        """From a text's vector to its probabilities."""
        if len(self.labels) < 2 or len(set(self.labels)) < len(self.labels):
            raise ValueError(
                "`labels` must name two or more classes, each once, as `sorted(set(labels))` does. "
                f"Received: {len(self.labels):,} names, {len(set(self.labels)):,} of them different"
            )
        return keras.layers.Dense(len(self.labels), "softmax", **options)

    def loss(self) -> keras.Loss:
        return ClassCrossentropy(label_smoothing=0.1)

    def metrics(self) -> list[keras.Metric]:
        return [keras.metrics.SparseCategoricalAccuracy("accuracy")]

    def targets(self, labels: Any) -> np.ndarray:
        names = as_labels(labels)
        numbers = {name: number for number, name in enumerate(self.labels)}
        if unknown := sorted(set(names) - numbers.keys()):
            raise ValueError(
                f"`labels` holds {len(unknown)} that the model lacks, such as {unknown[:3]}. Make "
                "the model with every label, or leave those rows out."
            )
        return np.array([numbers[name] for name in names], "int32")

    def answers(self, probabilities: np.ndarray) -> list[str]:
        return [self.labels[number] for number in probabilities.argmax(axis=1)]

    def weight_by_position(self, class_weight: Any) -> dict[int, float]:
        """Keras's `class_weight`, from one whose keys are all labels or else all positions."""
        positions = range(len(self.labels))
        if isinstance(class_weight, Mapping):
            for keys, known in (
                (as_labels(list(class_weight)), self.labels),
                (class_weight, positions),
            ):
                weights = dict(zip(keys, class_weight.values(), strict=True))
                if len(weights) == len(class_weight) and weights.keys() <= set(known):
                    return {i: float(weights.get(known[i], 1)) for i in positions}
        raise ValueError(
            f"`class_weight` must be a dict whose keys are all labels, such as {self.labels[:3]}, "
            f"or all positions in `model.labels`, 0 to {positions[-1]}. "
            f"Received: {class_weight!r:.200}"
        )
