"""What a model's outputs and targets mean, and so how it is trained and measured."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_attn.text.batches import count_batches
from keras_attn.text.inputs import as_answers, as_label_lists, as_labels
from keras_attn.text.tokenizer import PAD
from keras_attn.text.training.metrics import for_class_numbers, needs_indicators
from keras_attn.text.training.thresholds import ChooseThresholds
from keras_attn.training.losses import ClassCrossentropy, TokenAccuracy, TokenCrossentropy


class OneLabel(NamedTuple):
    """Each text has one of `labels`. Its target is that label's position."""

    labels: list[str]

    def layer(self, **options: Any) -> keras.Layer:
        """From a text's vector to its probabilities."""
        _check_names(self.labels, fewest=2)
        return keras.layers.Dense(len(self.labels), "softmax", **options)

    def loss(self, given: Any = None) -> Any:
        return ClassCrossentropy(label_smoothing=0.1) if given is None else given

    def accuracy(self) -> keras.Metric:
        return keras.metrics.SparseCategoricalAccuracy("accuracy")

    def metric(self, given: Any) -> Any:
        return for_class_numbers(given)

    def targets(self, labels: Any) -> np.ndarray:
        names = as_answers(labels)
        if names and isinstance(names[0], list):
            raise ValueError(
                "`labels` holds lists, but this model gives each text one label. Give `for_corpus` "
                "the lists too, or the constructor `multi_label=True`."
            )
        return _numbers(self.labels, names)

    def answers(self, probabilities: np.ndarray) -> list[str]:
        return [self.labels[number] for number in probabilities.argmax(axis=1)]

    def fit_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """The arguments of `fit`, as Keras must get them."""
        return {**options, "class_weight": _by_position(self.labels, options.get("class_weight"))}


class SeveralLabels(NamedTuple):
    """Each text has any number of `labels`. Its target is 1 for those, and 0 for the others."""

    labels: list[str]
    thresholds: Any

    def layer(self, **options: Any) -> keras.Layer:
        _check_names(self.labels, fewest=1)
        return keras.layers.Dense(len(self.labels), "sigmoid", **options)

    def loss(self, given: Any = None) -> Any:
        name = given if isinstance(given, str) else getattr(given, "name", "")
        if "categorical" in name.lower():
            raise ValueError(
                f"`{name}` is for one label a text, and this model gives several. Leave `loss` "
                "out, or give a binary one."
            )
        return keras.losses.BinaryCrossentropy() if given is None else given

    def accuracy(self) -> keras.Metric:
        return keras.metrics.BinaryAccuracy("accuracy")

    def metric(self, given: Any) -> Any:
        # Keras would compare the likeliest label with the first true one.
        return keras.metrics.BinaryAccuracy(given) if given in ("accuracy", "acc") else given

    def targets(self, labels: Any) -> np.ndarray:
        lists = as_label_lists(labels)
        rows = np.repeat(np.arange(len(lists)), [len(names) for names in lists])
        targets = np.zeros((len(lists), len(self.labels)), "float32")
        targets[rows, _numbers(self.labels, [name for names in lists for name in names])] = 1
        return targets

    def answers(self, probabilities: np.ndarray) -> list[list[str]]:
        chosen = probabilities >= ops.convert_to_numpy(self.thresholds)
        return [[self.labels[number] for number in np.flatnonzero(row)] for row in chosen]

    def fit_options(self, options: dict[str, Any]) -> dict[str, Any]:
        callbacks = [ChooseThresholds(), *keras.tree.flatten(options.get("callbacks") or [])]
        weights = _by_position(self.labels, options.get("class_weight"))
        options = {**options, "callbacks": callbacks, "class_weight": None}
        return options if weights is None else _weighted(options, [*weights.values()])


def _weighted(options: dict[str, Any], class_weights: list[float]) -> dict[str, Any]:
    """Give each text the mean weight of its labels. Keras would take that of the first."""

    def weigh(targets: Any) -> Any:
        targets = ops.cast(targets, "float32")
        extra = ops.sum(targets * (np.array(class_weights, "float32") - 1), axis=1)
        return 1 + extra / ops.maximum(ops.sum(targets, axis=1), 1)

    data: Any = options.get("x")
    if options.get("y") is not None and options.get("sample_weight") is None:
        return {**options, "sample_weight": ops.convert_to_numpy(weigh(options["y"]))}
    if count_batches(data) is not None and len(data.element_spec) == 2:
        return {**options, "x": data.map(lambda x, y: (x, y, weigh(y)))}
    raise ValueError(
        "With several labels, `class_weight` needs arrays or a `tf.data` dataset that have no "
        "`sample_weight`. Leave it out, and give `dataset` a `sample_weight` for each text."
    )


def _check_names(labels: list[str], fewest: int) -> None:
    if len(labels) < fewest or len(set(labels)) < len(labels):
        raise ValueError(
            f"`labels` must name {'two' if fewest == 2 else 'one'} or more classes, each once, as "
            f"`sorted(set(labels))` does. Received: {len(labels):,} names, {len(set(labels)):,} of "
            "them different"
        )


def _numbers(labels: list[str], names: list[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(labels)}
    if unknown := sorted(set(names) - numbers.keys()):
        raise ValueError(
            f"`labels` holds {len(unknown)} that the model lacks, such as {unknown[:3]}. Make "
            "the model with every label, or leave those rows out."
        )
    return np.array([numbers[name] for name in names], "int32")


def _by_position(labels: list[str], class_weight: Any) -> dict[int, float] | None:
    """Keras's `class_weight`, from one whose keys are all labels or else all positions."""
    if class_weight is None:
        return None
    positions = range(len(labels))
    if isinstance(class_weight, Mapping):
        names = as_labels(list(class_weight))
        for keys, known in ((names, labels), (class_weight, positions)):
            weights = dict(zip(keys, class_weight.values(), strict=True))
            if len(weights) == len(class_weight) and weights.keys() <= set(known):
                return {i: float(weights.get(known[i], 1)) for i in positions}
    raise ValueError(
        f"`class_weight` must be a dict whose keys are all labels, such as {labels[:3]}, "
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
            raise ValueError(
                "A translator gives logits, which this loss would read as probabilities. Leave "
                "`loss` out, or give it `from_logits=True, ignore_class=0`."
            )
        return _without_padding(TokenCrossentropy(label_smoothing=0.1) if given is None else given)

    def accuracy(self) -> keras.Metric:
        return TokenAccuracy(ignore_class=PAD)

    def metric(self, given: Any) -> Any:
        if needs_indicators(given):
            raise ValueError(
                f"`{getattr(given, 'name', given)}` is for class labels, not tokens. Use "
                "`keras_attn.TokenAccuracy`, or score what `translate` gives, as with BLEU."
            )
        # Keras's accuracy would count the padding.
        return _without_padding(TokenAccuracy(given) if given in ("accuracy", "acc") else given)

    def fit_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if options.get("class_weight") is not None:
            raise ValueError(
                "A translator has no classes for `class_weight`. Give `dataset` a `sample_weight` "
                "for each row, or give each batch one for each token."
            )
        return options


def _without_padding(given: Any) -> Any:
    """A translator's logits have no mask, so our loss and metric are told which target pads."""
    if isinstance(given, TokenCrossentropy | TokenAccuracy) and given.ignore_class is None:
        return given.from_config({**given.get_config(), "ignore_class": PAD})
    return given
