import types
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.core.masking import mask_of
from keras_attn.layers.hard import collect_samples
from keras_attn.ops.tensors import Tensor, dtype_of, widen
from keras_attn.training.whole_model import WholeModel

BASELINE_DECAY = 0.9


class _Mean(keras.losses.Loss):
    """Keras's own mean over a batch, which knows of replicas."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


@register
class Reinforce(WholeModel):
    """Trains a model that holds `HardAttention(estimator="reinforce")` (Xu et al. 2015, 4.1).

    Compile and fit the wrapper in the model's place; the two share their weights. The gradient
    gains that of `(loss_i - baseline) log a_chosen - entropy * H(a)` for each example i, with
    the bracket held constant. The baseline is a moving mean of the loss, with decay 0.9. The loss
    that `fit` reports is the model's own.

    Args:
        model: A Keras model with one output, to train with one loss.
        entropy: The weight of the bonus that keeps the attention exploring.

    Example:
        >>> query, value = keras.Input((8,)), keras.Input((7, 8))
        >>> glimpse = keras_attn.HardAttention(estimator="reinforce")(query, value)
        >>> trainer = keras_attn.Reinforce(keras.Model((query, value), glimpse))
        >>> trainer.compile("adam", "mse")
        >>> _ = trainer.fit((np.ones((4, 8)), np.ones((4, 7, 8))), np.ones((4, 8)), verbose=0)
    """

    def __init__(self, model: keras.Model, *, entropy: float = 0.01, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        if not isinstance(model, keras.Model):
            raise ValueError(f"`model` must be a `keras.Model`. Received: model={model!r}")
        self.model = model
        self.entropy = checks.non_negative("entropy", entropy)
        self.baseline = self.add_weight(
            name="baseline",
            shape=(),
            initializer="zeros",
            trainable=False,
            autocast=False,
            aggregation="mean",
        )
        self.supports_masking = True
        # It takes a step's samples from `call` to `compute_loss`, unseen by Keras's tracking.
        self._handover = types.SimpleNamespace(statistics=None)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        with collect_samples() as samples:
            outputs = self.model(inputs, training=training)
        if training and not samples:
            raise ValueError(
                '`Reinforce` found no `HardAttention(estimator="reinforce")` in the model. '
                "Give its hard attention that estimator, or train the model itself."
            )
        self._handover.statistics = sum(samples) if samples else None
        return outputs

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        return None  # The output keeps whatever mask the model gave it.

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        statistics, self._handover.statistics = self._handover.statistics, None
        if statistics is None:
            return loss
        losses = ops.stop_gradient(self._example_losses(y, y_pred, sample_weight))
        checks.same_axes("attention", statistics.shape[:1], "y", losses.shape, "batch size")
        log_chosen, entropy = ops.unstack(ops.cast(statistics, dtype_of(losses)), axis=1)
        baseline = ops.cast(self.baseline, dtype_of(losses))
        terms = (losses - baseline) * log_chosen - self.entropy * entropy
        self.baseline.assign(BASELINE_DECAY * baseline + (1 - BASELINE_DECAY) * ops.mean(losses))
        surrogate = ops.cast(_Mean("mean", dtype=dtype_of(terms))(terms, terms), dtype_of(loss))
        return loss + (surrogate - ops.stop_gradient(surrogate))

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        return {**super().get_config(), "model": model, "entropy": self.entropy}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Reinforce":
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        return cls(**{**config, "model": model})

    def _example_losses(self, y: Tensor, y_pred: Tensor, sample_weight: Any) -> Tensor:
        """`(batch,)` losses, whose mean is the compiled loss."""
        if keras.tree.is_nested(y_pred) or keras.tree.is_nested(self.loss):
            raise ValueError("`Reinforce` needs a model with one output, compiled with one loss.")
        loss = keras.losses.get(self.loss)
        unreduced = loss.call if isinstance(loss, keras.losses.Loss) else loss
        predicted = widen(y_pred)
        expected = ops.cast(y, dtype_of(predicted))
        if len(expected.shape) == len(predicted.shape) - 1 and predicted.shape[-1] == 1:
            expected = expected[..., None]
        parts = unreduced(expected, predicted)

        def like_parts(factor: Tensor | None) -> Tensor:
            factor = ops.cast(1 if factor is None else factor, dtype_of(parts))
            rank = len(parts.shape)  # Trailing axes of size 1 are added or dropped to suit it.
            factor = ops.reshape(factor, (*ops.shape(factor), *(1,) * rank)[:rank])
            return ops.broadcast_to(factor, ops.shape(parts))

        # A loss hides its ignored targets behind a mask of its own.
        counted = like_parts(mask_of(y_pred)) * like_parts(mask_of(parts))
        weights, batch = counted * like_parts(sample_weight), ops.shape(parts)[0]
        divisors = {"sum": 1.0, "mean_with_sample_weight": ops.sum(weights)}
        divisor = divisors.get(getattr(loss, "reduction", "mean"), ops.sum(counted))
        scale = ops.divide_no_nan(ops.cast(batch, dtype_of(parts)), divisor)
        return ops.sum(ops.reshape(parts * weights, (batch, -1)), axis=1) * scale
