"""The losses and the metric that the text models train with."""

from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.ops import backend
from keras_attn.ops.tensors import Tensor, dtype_of
from keras_attn.text.tokenizer import PAD


class _SmoothedLoss(keras.losses.Loss):
    def __init__(self, label_smoothing: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.label_smoothing = checks.rate("label_smoothing", label_smoothing)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "label_smoothing": self.label_smoothing}


@register
class ClassCrossentropy(_SmoothedLoss):
    """Label-smoothed cross-entropy of probabilities against class numbers.

    Keras smooths only one-hot labels.
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        numbers = ops.reshape(ops.cast(y_true, "int32"), ops.shape(y_pred)[:-1])
        if backend.on("tensorflow"):  # `one_hot` would give zeros.
            import tensorflow as tf

            known = ops.all((numbers >= 0) & (numbers < y_pred.shape[-1]))
            tf.Assert(known, ["Targets are positions in `model.labels`, as `dataset` gives them."])
        return keras.losses.categorical_crossentropy(
            ops.one_hot(numbers, y_pred.shape[-1]), y_pred, label_smoothing=self.label_smoothing
        )


@register
class TokenCrossentropy(_SmoothedLoss):
    """Label-smoothed cross-entropy of `(batch, steps, vocabulary)` logits, over real tokens.

    The targets are `(batch, steps)` ids. Padding, id 0, is left out of both the sum and the count.
    A `sample_weight` has one value for each row, or one for each token.

    Args:
        label_smoothing: The share of each target that is spread over the whole vocabulary.

    Example:
        >>> loss = keras_attn.TokenCrossentropy(label_smoothing=0.1)
        >>> round(float(loss(np.array([[3, 0]]), np.zeros((1, 2, 4)))), 3)  # ln 4
        1.386
    """

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
        return super().__call__(y_true, y_pred, as_column(sample_weight))

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        ids = ops.cast(y_true, "int32")
        logits = ops.reshape(y_pred, (-1, y_pred.shape[-1]))
        losses = _smoothed_crossentropy(ops.reshape(ids, (-1,)), logits, self.label_smoothing)
        real = ops.cast(ids != PAD, dtype_of(losses))
        if self.reduction == "sum_over_batch_size":  # Keras will divide by all the steps.
            real = ops.divide_no_nan(real, ops.mean(real))
        return ops.reshape(losses, ops.shape(ids)) * real


def as_column(sample_weight: Any) -> Any:
    """`(batch,)` weights as `(batch, 1)`. Keras would lay them along the steps."""
    if sample_weight is None:
        return None
    weights = ops.convert_to_tensor(sample_weight)
    return weights[:, None] if len(weights.shape) == 1 else weights


def loss_terms(loss: Any, y_true: Tensor, sample_weight: Tensor | None) -> Tensor | None:
    """How many terms each row adds to the mean that `loss` takes, or None if it takes a sum.

    This is all that replicas need to join their own means into the mean of the whole batch.
    """
    reduction = getattr(loss, "reduction", "mean")
    if reduction in ("sum", "none", None):
        return None
    rows = ops.shape(y_true)[0]
    terms = ops.ones((rows, 1), "float32")
    ignored = PAD if isinstance(loss, TokenCrossentropy) else getattr(loss, "ignore_class", None)
    if ignored is not None:
        terms = ops.cast(ops.reshape(y_true, (rows, -1)) != ignored, "float32")
    if reduction == "mean_with_sample_weight" and sample_weight is not None:
        terms = terms * ops.cast(ops.reshape(sample_weight, (rows, -1)), "float32")
    return ops.sum(terms, axis=1)


def _smoothed_crossentropy(ids: Tensor, logits: Tensor, smoothing: float) -> Tensor:
    """One loss for each row of 2-D logits.

    The logits are the largest tensor of a training step. With its own gradient this takes one
    softmax and no dense targets, which on a CPU beats TensorFlow's fused op.
    """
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
    import tensorflow as tf

    # Keras's argmax makes several more passes over the logits to tell -0 from 0.
    return tf.argmax(logits, 1, tf.int32)


@register
class TokenAccuracy(keras.metrics.Mean):
    """The share of real tokens whose logit is the highest.

    It takes `(batch, steps)` target ids, in which 0 is padding, and `(batch, steps, vocabulary)`
    logits.

    Example:
        >>> logits = np.eye(3)[None]  # It predicts the ids 0, 1 and 2.
        >>> float(keras_attn.TokenAccuracy()(np.array([[0, 1, 1]]), logits))
        0.5
    """

    def __init__(self, name: str = "accuracy", dtype: str | None = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        ids = ops.cast(y_true, "int32")
        weights = ops.cast(ids != PAD, self.dtype)
        if sample_weight is not None:
            by_row = ops.reshape(sample_weight, (ops.shape(ids)[0], -1))
            weights = weights * ops.cast(by_row, self.dtype)
        likeliest = _likeliest(ops.reshape(y_pred, (-1, y_pred.shape[-1])))
        super().update_state(ops.equal(ids, ops.reshape(likeliest, ops.shape(ids))), weights)
