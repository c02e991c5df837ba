"""Adversarial training on embeddings (Miyato et al. 2017)."""

import contextvars
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.ops.masks import zero_masked
from keras_attn.ops.tensors import Tensor, dtype_of, widen
from keras_attn.text.graphs import tf
from keras_attn.text.models.base import real_tokens

_tap: contextvars.ContextVar[Callable | None] = contextvars.ContextVar("tap", default=None)


def tapped(embed: Callable[[], Tensor], ids: Tensor) -> Tensor:
    """`embed()`, or during an adversarial step what that puts in its place."""
    tap = _tap.get()
    return embed() if tap is None else tap(embed, ids)


def adversarial_step(model: Any, data: Any) -> dict[str, Tensor]:
    """Train on a batch as it is, which the logs report, and pushed towards a higher loss."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    weights, lookup = model.trainable_weights, tf.GradientTape()
    masks, embedded = [], []  # One for each time that `call` embeds.

    def look_up(embed: Callable[[], Tensor], ids: Tensor) -> Tensor:
        with lookup:
            embedded.append(embed())
        masks.append(real_tokens(ids))
        return embedded[-1]

    def learn(source: Callable) -> tuple[Tensor, Tensor, list[Tensor], list[Any]]:
        tape, given = tf.GradientTape(), []

        def tap(*request: Any) -> Tensor:
            with tape.stop_recording():
                given.append(source(*request))
            tape.watch(given[-1])
            return given[-1]

        token = _tap.set(tap)
        try:
            with tape:
                predicted = model(x, training=True)
                loss = model.compute_loss(x, y, predicted, sample_weight)
                half = model.optimizer.scale_loss(loss / 2)
        finally:
            _tap.reset(token)
        slopes, gradients = tape.gradient(half, [given, weights])
        return predicted, loss, list(map(tf.convert_to_tensor, slopes)), gradients

    predicted, loss, slopes, plain = learn(look_up)
    if not embedded:
        raise ValueError(
            "Adversarial training moves what `embed` returns, but this `call` uses neither that "
            "nor `super().call`. Use one, or make the model with `adversarial=0`."
        )
    uses = zip(embedded, slopes, masks, strict=True)
    pushed = (one + push(one, slope, mask, model.adversarial) for one, slope, mask in uses)
    *_, pushed_slopes, resisted = learn(lambda *_: next(pushed))
    looked_up = lookup.gradient(embedded, weights, list(map(_sum, slopes, pushed_slopes)))
    gradients = map(_sum, plain, resisted, looked_up)
    model.optimizer.apply_gradients(zip(gradients, weights, strict=True))

    # `compute_loss` gives this replica's share of the mean.
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    tracker = next(metric for metric in model.metrics if metric.name == "loss")
    tracker.update_state(loss * replicas, sample_weight=tf.shape(masks[0])[0])
    return model.compute_metrics(x, y, predicted, sample_weight)


def push(embedded: Tensor, slope: Tensor, mask: Tensor, size: float) -> Tensor:
    """`size · ‖embedded‖ · slope / ‖slope‖`, with each norm over the real tokens of one text."""

    def norm(x: Tensor) -> Tensor:
        return ops.sqrt(ops.sum(x * x, axis=tuple(range(1, len(x.shape))), keepdims=True))

    real, slope = zero_masked(widen(embedded), mask), widen(slope)
    return ops.cast(size * norm(real) * ops.divide_no_nan(slope, norm(slope)), dtype_of(embedded))


def _sum(*gradients: Any) -> Any:
    """A weight that a pass does not use has None from it."""
    found = [tf.convert_to_tensor(gradient) for gradient in gradients if gradient is not None]
    return sum(found[1:], found[0]) if found else None
