"""What a model's outputs and targets mean, and so how it is trained and measured."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import metrics, ops

from keras_attn.layers.core import checks
from keras_attn.ops.tensors import Tensor, dtype_of
from keras_attn.text.batches import count_batches
from keras_attn.text.inputs import as_answers, as_labels
from keras_attn.text.tokenizer import PAD
from keras_attn.training.losses import ClassCrossentropy, TokenAccuracy, TokenCrossentropy

_BINS = 100
_FEWEST_TEXTS = 20  # With fewer, a label's own best threshold is mostly chance.
_ONE_HOT = (
    metrics.FBetaScore,
    metrics.CategoricalAccuracy,
    metrics.TopKCategoricalAccuracy,
    metrics.CategoricalCrossentropy,
)


class OneLabel:
    """Each text has one of a classifier's labels. Its target is that label's position."""

    activation, fewest_labels = "softmax", 2
    accuracy: Any = keras.metrics.SparseCategoricalAccuracy

    def __init__(self, model: Any) -> None:
        self.model, self.labels = model, model.labels

    def layer(self, **options: Any) -> keras.Layer:
        count, different = len(self.labels), len(set(self.labels))
        if count < self.fewest_labels or different < count:
            raise ValueError(
                f"`labels` must name {self.fewest_labels} or more classes, each once, as "
                f"`sorted(set(labels))` does. Received: {count:,} names, {different:,} different"
            )
        return keras.layers.Dense(count, self.activation, **options)

    def loss(self, given: Any = None) -> Any:
        return ClassCrossentropy(label_smoothing=0.1) if given is None else given

    def metric(self, given: Any) -> Any:
        """Taught to read class numbers. It stays Keras's own, and is saved as such."""
        if _needs_indicators(given):
            given = _named(given)
            vars(given)["update_state"] = functools.partial(_update, given)
        return given

    def targets(self, labels: Any) -> np.ndarray:
        if (names := as_answers(labels)) and isinstance(names[0], list):
            raise ValueError(
                "`labels` holds lists, but this model gives each text one label. Give `for_corpus` "
                "the lists too, or the constructor `multi_label=True`."
            )
        return self._positions(names)

    def answers(self, probabilities: np.ndarray) -> list[Any]:
        return [self.labels[number] for number in probabilities.argmax(axis=1)]

    def fit_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """The arguments of `fit` or `train_on_batch`, with `class_weight` by position."""
        if (given := options.get("class_weight")) is None:
            return options
        positions = range(len(self.labels))
        if isinstance(given, Mapping):
            values = [checks.non_negative("class_weight", float(x)) for x in given.values()]
            for keys, known in ((as_labels(list(given)), self.labels), (given, positions)):
                weights = dict(zip(keys, values, strict=True))
                if len(weights) == len(given) and weights.keys() <= set(known):
                    by_position = {i: weights.get(known[i], 1.0) for i in positions}
                    return {**options, "class_weight": by_position}
        raise ValueError(
            f"`class_weight` must be a dict whose keys are all labels, such as {self.labels[:3]}, "
            f"or all positions in `model.labels`, 0 to {positions[-1]}. Received: {given!r:.200}"
        )

    def _positions(self, names: list[str]) -> np.ndarray:
        positions = {name: number for number, name in enumerate(self.labels)}
        if unknown := sorted(set(names) - positions.keys()):
            raise ValueError(
                f"`labels` holds {len(unknown)} that the model lacks, such as {unknown[:3]}. Make "
                "the model with every label, or leave those rows out."
            )
        return np.array([positions[name] for name in names], "int32")


class SeveralLabels(OneLabel):
    """Each text has any number of the labels. Its target is 1 for those, and 0 for the others."""

    activation, fewest_labels, accuracy = "sigmoid", 1, keras.metrics.BinaryAccuracy

    def loss(self, given: Any = None) -> Any:
        name = given if isinstance(given, str) else getattr(given, "name", "")
        if "categorical" in name.lower():
            raise ValueError(f"`{name}` is for one label a text. Give a binary `loss`, or none.")
        return keras.losses.BinaryCrossentropy() if given is None else given

    def metric(self, given: Any) -> Any:
        # Keras would compare the likeliest label with the first true one.
        return self.accuracy(given) if given in ("accuracy", "acc") else given

    def targets(self, labels: Any) -> np.ndarray:
        lists = as_answers(labels, several=True)
        rows = np.repeat(np.arange(len(lists)), [len(names) for names in lists])
        targets = np.zeros((len(lists), len(self.labels)), "float32")
        targets[rows, self._positions([name for names in lists for name in names])] = 1
        return targets

    def answers(self, probabilities: np.ndarray) -> list[Any]:
        chosen = probabilities >= ops.convert_to_numpy(self.model.thresholds)
        return [[self.labels[number] for number in np.flatnonzero(row)] for row in chosen]

    def fit_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """A text gets the mean weight of its labels, where Keras would take that of the first."""
        options = super().fit_options(options)
        if "callbacks" in options:  # `train_on_batch` has none.
            first = keras.callbacks.LambdaCallback(on_test_end=self._choose_thresholds)
            options["callbacks"] = [first, *keras.tree.flatten(options["callbacks"] or [])]
        if (weights := options.pop("class_weight", None)) is None:
            return options

        def weigh(targets: Any) -> Any:
            targets = ops.cast(targets, "float32")
            extra = ops.sum(targets * (np.array([*weights.values()], "float32") - 1), axis=1)
            return 1 + extra / ops.maximum(ops.sum(targets, axis=1), 1)

        if options.get("y") is not None and options.get("sample_weight") is None:
            rows = np.array(ops.convert_to_numpy(weigh(options["y"])))
            if options.get("validation_data") is None:  # Keras validates on the last rows.
                rows[int(len(rows) * (1 - (options.get("validation_split") or 0))) :] = 1
            return {**options, "sample_weight": rows}
        if count_batches(options.get("x")) is not None and len(options["x"].element_spec) == 2:
            return {**options, "x": options["x"].map(lambda x, y: (x, y, weigh(y)))}
        raise ValueError(
            "With several labels, `class_weight` needs arrays or a `tf.data` dataset that have no "
            "`sample_weight`. Leave it out, and give `dataset` a `sample_weight` for each text."
        )

    def _choose_thresholds(self, logs: dict | None = None) -> None:
        # They are weights, so whatever keeps an epoch's weights keeps its thresholds too.
        self.model.thresholds.assign(self.model.label_counts.best_thresholds())


class NextToken:
    """Each step has logits for the next token. Its target is that token's id, or padding."""

    accuracy = TokenAccuracy

    def loss(self, given: Any = None) -> Any:
        sparse = isinstance(given, keras.losses.SparseCategoricalCrossentropy)
        takes_probabilities = sparse and not given.get_config()["from_logits"]
        if takes_probabilities or given == "sparse_categorical_crossentropy":
            raise ValueError(
                "A translator gives logits, which this loss would read as probabilities. Leave "
                "`loss` out, or give it `from_logits=True, ignore_class=0`."
            )
        return _without_padding(TokenCrossentropy(label_smoothing=0.1) if given is None else given)

    def metric(self, given: Any) -> Any:
        if _needs_indicators(given):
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


def _needs_indicators(metric: Any) -> bool:
    """Whether `metric` takes labels as zeros and ones, as `F1Score`, `AUC` and `Precision` do."""
    metric = _named(metric)
    return isinstance(metric, (*_ONE_HOT, metrics.BinaryAccuracy)) or hasattr(metric, "thresholds")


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
