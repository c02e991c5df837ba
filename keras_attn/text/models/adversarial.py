"""Adversarial training on embeddings (Miyato et al. 2017)."""

from typing import Any

import keras
from keras import ops

from keras_attn.ops.masks import zero_masked
from keras_attn.ops.tensors import Tensor, dtype_of, widen
from keras_attn.text.models.base import real_tokens


def adversarial_step(model: Any, data: Any) -> dict[str, Tensor]:
    """Train a classifier on a batch as it is, and on the batch pushed towards a higher loss.

    The reported loss and metrics are those of the batch as it is.
    """
    import tensorflow as tf

    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    ids = model.ids_and_aspect(x)[0]
    weights = model.trainable_weights

    def learn(embedded: Tensor) -> tuple[Tensor, Tensor, list[Any]]:
        with tf.GradientTape() as tape:
            tape.watch(embedded)
            predicted = model.from_embedded(x, embedded, True)
            loss = model.compute_loss(x, y, predicted, sample_weight)
            half = model.optimizer.scale_loss(loss / 2)
        return predicted, loss, tape.gradient(half, [embedded, *weights])

    with tf.GradientTape() as lookup:
        embedded = model.embed(ids, True)
    predicted, loss, (slope, *plain) = learn(embedded)
    slope = tf.convert_to_tensor(slope)
    pushed = embedded + push(embedded, slope, real_tokens(ids), model.adversarial)
    _, _, (pushed_slope, *resisted) = learn(pushed)
    looked_up = lookup.gradient(embedded, weights, slope + pushed_slope)
    gradients = map(_sum, plain, resisted, looked_up)
    model.optimizer.apply_gradients(zip(gradients, weights, strict=True))

    # `compute_loss` gives this replica's share of the mean.
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    tracker = next(metric for metric in model.metrics if metric.name == "loss")
    tracker.update_state(loss * replicas, sample_weight=tf.shape(ids)[0])
    return model.compute_metrics(x, y, predicted, sample_weight)


def push(embedded: Tensor, slope: Tensor, mask: Tensor, size: float) -> Tensor:
    """`size · ‖embedded‖ · slope / ‖slope‖`, with each norm over the real tokens of one text."""

    def norm(x: Tensor) -> Tensor:
        return ops.sqrt(ops.sum(x * x, axis=tuple(range(1, len(x.shape))), keepdims=True))

    real, slope = zero_masked(widen(embedded), mask), widen(slope)
    return ops.cast(size * norm(real) * ops.divide_no_nan(slope, norm(slope)), dtype_of(embedded))


def _sum(*gradients: Any) -> Any:
    """A weight that a pass does not use has None from it."""
    import tensorflow as tf

    found = [tf.convert_to_tensor(gradient) for gradient in gradients if gradient is not None]
    return sum(found[1:], found[0]) if found else None
