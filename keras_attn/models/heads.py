"""What a model's outputs and targets mean, and so how it is trained and measured."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attn.text.inputs import as_labels
from keras_attn.training.losses import ClassCrossentropy, TokenAccuracy, TokenCrossentropy
from keras_attn.training.metrics import for_class_numbers, needs_indicators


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

    def loss(self, given: Any = None) -> Any:
        return ClassCrossentropy(label_smoothing=0.1) if given is None else given

    def accuracy(self) -> keras.Metric:
        return keras.metrics.SparseCategoricalAccuracy("accuracy")

    def metric(self, given: Any) -> Any:
        return for_class_numbers(given)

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

    def class_weight(self, class_weight: Any) -> dict[int, float] | None:
        """Keras's `class_weight`, from one whose keys are all labels or else all positions."""
        if class_weight is None:
            return None
        positions = range(len(self.labels))
        if isinstance(class_weight, Mapping):
            names = as_labels(list(class_weight))
            for keys, known in ((names, self.labels), (class_weight, positions)):
                weights = dict(zip(keys, class_weight.values(), strict=True))
                if len(weights) == len(class_weight) and weights.keys() <= set(known):
                    return {i: float(weights.get(known[i], 1)) for i in positions}
        raise ValueError(
            f"`class_weight` must be a dict whose keys are all labels, such as {self.labels[:3]}, "
            f"or all positions in `model.labels`, 0 to {positions[-1]}. "
            f"Received: {class_weight!r:.200}"
        )


class NextToken:
    """Each step has logits for the next token. Its target is that token's id, or padding."""

    def loss(self, given: Any = None) -> Any:
        sparse = isinstance(given, keras.losses.SparseCategoricalCrossentropy)
        if given == "sparse_categorical_crossentropy" or (
            sparse and not given.get_config()["from_logits"]
        ):
            warnings.warn(
                "A translator gives logits, which this loss would read as probabilities. Leave "
                "`loss` out, or give it `from_logits=True, ignore_class=0`.",
                stacklevel=3,
            )
        return TokenCrossentropy(label_smoothing=0.1) if given is None else given

    def accuracy(self) -> keras.Metric:
        return TokenAccuracy()

    def metric(self, given: Any) -> Any:
        if needs_indicators(given):
            raise ValueError(
                f"`{getattr(given, 'name', given)}` is for class labels, not tokens. Use "
                "`keras_attn.TokenAccuracy`, or score what `translate` gives, as with BLEU."
            )
        # Keras's accuracy would count the padding.
        return TokenAccuracy(given) if given in ("accuracy", "acc") else given

    def class_weight(self, class_weight: Any) -> None:
        if class_weight is not None:
            raise ValueError(
                "A translator has no classes for `class_weight`. Give each batch a "
                "`sample_weight`, for each row or for each token."
            )
