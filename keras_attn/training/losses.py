"""Label-smoothed losses of class numbers, and the accuracy over real tokens."""

from typing import Any, Self

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.ops.tensors import Tensor

# What a file without that option was saved with.
_BEFORE_IGNORE_CLASS: dict[str, Any] = {"ignore_class": 0}


class _SmoothedLoss(keras.losses.Loss):
    def __init__(self, label_smoothing: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.label_smoothing = checks.rate("label_smoothing", label_smoothing)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "label_smoothing": self.label_smoothing}


@register
class ClassCrossentropy(_SmoothedLoss):
    """Label-smoothed cross-entropy of probabilities against class numbers, which Keras lacks."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        numbers = ops.reshape(ops.cast(y_true, "int32"), ops.shape(y_pred)[:-1])
        if keras.backend.backend() == "tensorflow":  # `one_hot` would give zeros.
            import tensorflow as tf

            known = ops.all((numbers >= 0) & (numbers < y_pred.shape[-1]))
            tf.Assert(known, ["Targets are positions in `model.labels`, as `dataset` gives them."])
        return keras.losses.categorical_crossentropy(
            ops.one_hot(numbers, y_pred.shape[-1]), y_pred, label_smoothing=self.label_smoothing
        )


@register
class TokenCrossentropy(_SmoothedLoss):
    """Label-smoothed cross-entropy of `(batch, steps, classes)` logits, over real tokens.

    The targets are `(batch, steps)` class numbers. A step is left out of both the sum and the count
    if the logits' mask hides it, or if its target is negative, such as -100. A `sample_weight` has
    one value for each row, or one for each token.

    Args:
        label_smoothing: The share of each target that is spread over all the classes.
        ignore_class: One more target to leave out, such as 0 where that id pads.

    Example:
        >>> loss = keras_attn.TokenCrossentropy(label_smoothing=0.1)
        >>> round(float(loss(np.array([[3, -100]]), np.zeros((1, 2, 4)))), 3)  # ln 4
        1.386
    """

    def __init__(
        self, label_smoothing: float = 0.1, *, ignore_class: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(label_smoothing, **kwargs)
        self.ignore_class = ignore_class

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
        if keras.backend.backend() == "jax" and "Tracer" in type(y_true).__name__:
            # JAX's training step drops the logits' mask before the metrics, but keeps the targets'.
            with_mask(y_true, mask_of(y_pred))
        if sample_weight is not None:  # On PyTorch, Keras masks the weights in place.
            steps = ops.ones(ops.shape(y_pred)[:-1], self.dtype)
            sample_weight = steps * ops.cast(as_column(sample_weight), self.dtype)
        return super().__call__(y_true, y_pred, sample_weight)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        ids = _as_ids(y_true, y_pred)
        counted = _counted(ids, self.ignore_class)
        logits = ops.reshape(y_pred, (-1, y_pred.shape[-1]))
        known = ops.reshape(ops.where(counted, ids, 0), (-1,))
        losses = _smoothed_crossentropy(known, logits, self.label_smoothing)
        return with_mask(ops.reshape(losses, ops.shape(ids)), counted)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "ignore_class": self.ignore_class}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**_BEFORE_IGNORE_CLASS | config)


def _as_ids(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Targets may have a last axis of one, as for Keras's sparse losses."""
    ids = ops.cast(y_true, "int32")
    return ops.squeeze(ids, -1) if len(ids.shape) == len(y_pred.shape) else ids


def _counted(ids: Tensor, ignore_class: int | None) -> Tensor:
    return ids >= 0 if ignore_class is None else (ids >= 0) & (ids != ignore_class)


def as_column(sample_weight: Any) -> Any:
    """`(batch,)` weights as `(batch, 1)`. Keras would lay them along the steps."""
    if sample_weight is None:
        return None
    weights = ops.convert_to_tensor(sample_weight)
    return weights[:, None] if len(weights.shape) == 1 else weights


def loss_terms(loss: Any, y_true: Tensor, sample_weight: Tensor | None) -> Tensor | None:
    """How many terms each row adds to the mean that `loss` takes, or None if it takes a sum."""
    reduction = getattr(loss, "reduction", "mean")
    if reduction in ("sum", "none", None):
        return None
    rows = ops.shape(y_true)[0]
    terms = ops.ones((rows, 1), "float32")
    if (ignored := getattr(loss, "ignore_class", None)) is not None:
        terms = ops.cast(_counted(ops.reshape(y_true, (rows, -1)), ignored), "float32")
    if reduction == "mean_with_sample_weight" and sample_weight is not None:
        terms = terms * ops.cast(ops.reshape(sample_weight, (rows, -1)), "float32")
    return ops.sum(terms, axis=1)


def _smoothed_crossentropy(ids: Tensor, logits: Tensor, smoothing: float) -> Tensor:
    """One loss for each row of 2-D logits.

    The logits are the largest tensor of a training step. With its own gradient this takes one
    softmax and no dense targets, which on a CPU beats TensorFlow's fused op.
    """
    if keras.backend.backend() != "tensorflow":
        logs = ops.log_softmax(logits)
        right = ops.take_along_axis(logs, ids[:, None], axis=1)[:, 0]
        return -(1 - smoothing) * right - smoothing * ops.mean(logs, axis=1)
    import tensorflow as tf

    rows = tf.range(tf.shape(ids)[0])
    places, tops = tf.stack([rows, ids], axis=1), tf.stack([rows, _likeliest(logits)], axis=1)

    @tf.custom_gradient
    def losses(logits: Tensor) -> tuple[Tensor, Any]:
        probabilities = tf.nn.softmax(logits)
        # The top probability is at least 1 / vocabulary, so its logarithm is safe.
        log_total = tf.gather_nd(logits, tops) - tf.math.log(tf.gather_nd(probabilities, tops))
        right, mean = tf.gather_nd(logits, places), tf.reduce_mean(logits, 1)

        def gradient(upstream: Tensor) -> Tensor:
            spread = (probabilities - smoothing / logits.shape[-1]) * upstream[:, None]
            return tf.tensor_scatter_nd_sub(spread, places, (1 - smoothing) * upstream)

        return log_total - (1 - smoothing) * right - smoothing * mean, gradient

    return losses(logits)


def _likeliest(logits: Tensor) -> Tensor:
    """The same ops for the loss and the metric, which a graph then runs once."""
    if keras.backend.backend() != "tensorflow":
        return ops.argmax(logits, axis=1)
    import tensorflow as tf

    # Keras's argmax makes several more passes over the logits to tell -0 from 0.
    return tf.argmax(logits, 1, tf.int32)


@register
class TokenAccuracy(keras.metrics.Mean):
    """The share of real tokens whose logit is the highest.

    It takes `(batch, steps)` class numbers and `(batch, steps, classes)` logits. A step is left out
    if the logits' mask hides it, or if its target is negative, such as -100.

    Args:
        ignore_class: One more target to leave out, such as 0 where that id pads.

    Example:
        >>> logits = np.eye(3)[None]  # It predicts the classes 0, 1 and 2.
        >>> float(keras_attn.TokenAccuracy()(np.array([[0, 2, -100]]), logits))
        0.5
    """

    def __init__(
        self, name: str = "accuracy", dtype: str | None = None, *, ignore_class: int | None = None
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.ignore_class = ignore_class

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        ids = _as_ids(y_true, y_pred)
        weights = ops.cast(_counted(ids, self.ignore_class), self.dtype)
        for factor in (mask_of(y_true, mask_of(y_pred)), as_column(sample_weight)):
            if factor is not None:
                weights = weights * ops.cast(factor, self.dtype)
        likeliest = _likeliest(ops.reshape(y_pred, (-1, y_pred.shape[-1])))
        right = ops.equal(ops.reshape(ids, (-1,)), likeliest)
        super().update_state(right, ops.reshape(weights, (-1,)))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "ignore_class": self.ignore_class}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**_BEFORE_IGNORE_CLASS | config)
