import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax

from keras_attn import HardAttention, Reinforce, TokenCrossentropy
from keras_attn.ops import backend

QUERIES = np.array([[1.0, -0.5], [0.3, 0.8]])
VALUES = np.array([[1.0, 0.0], [0.0, 2.0], [-1.0, 0.5]])
TARGETS = np.array([[0.5, 0.5], [-1.0, 1.0]])
KERNEL = np.array([[0.4, -0.3], [0.2, 0.6]])
CHOICES = list(itertools.product(range(3), repeat=2))


def probabilities(kernel):
    return softmax(QUERIES @ kernel @ VALUES.T, axis=-1)


def chance(choice, kernel=KERNEL):
    return probabilities(kernel)[[0, 1], choice].prod()


def loss_of(choice):
    return np.mean((VALUES[list(choice)] - TARGETS) ** 2)


def slope(function):
    """The gradient of a function of the kernel, by central differences."""
    nudges = 1e-6 * np.eye(4).reshape(4, 2, 2)
    return np.reshape([function(KERNEL + h) - function(KERNEL - h) for h in nudges], (2, 2)) / 2e-6


EXACT = slope(lambda kernel: sum(chance(choice, kernel) * loss_of(choice) for choice in CHOICES))


def make_trainer(entropy=0.0, loss="mse", estimator="reinforce"):
    query, value = keras.Input((2, 2)), keras.Input((3, 2))
    attention = HardAttention(estimator=estimator, seed=0)
    model = keras.Model((query, value), attention(query, value))
    attention.set_weights([KERNEL[None]])
    trainer = Reinforce(model, entropy=entropy)
    trainer.compile(keras.optimizers.SGD(1.0), loss, run_eagerly=True)
    return trainer


def gradient_of_one_step(trainer, rows=1, sample_weight=None):
    """With plain SGD at rate 1, what the step takes off the kernel is the gradient."""
    query, value, target = (np.tile(x, (rows, 1, 1)) for x in (QUERIES, VALUES, TARGETS))
    loss = trainer.train_on_batch((query, value), target, sample_weight)
    return KERNEL - trainer.model.get_weights()[0][0], loss


def force(monkeypatch, choice):
    """Noise so extreme that the sample is `choice`."""
    noise = np.where(np.eye(3)[list(choice)], 1 - 1e-7, 1e-9).astype("float32")
    monkeypatch.setattr(backend, "uniform", lambda shape, seed: tf.broadcast_to(noise, shape))


def test_the_mean_gradient_over_every_choice_is_the_exact_one_under_a_baseline(monkeypatch):
    mean, baseline, trainer = 0, 5.0, make_trainer()
    for choice in CHOICES:
        force(monkeypatch, choice)
        trainer.model.set_weights([KERNEL[None]])
        trainer.reset_metrics()
        trainer.baseline.assign(baseline)
        gradient, loss = gradient_of_one_step(trainer)
        assert loss == pytest.approx(loss_of(choice), rel=1e-5)
        assert float(trainer.baseline.value) == pytest.approx(0.9 * baseline + 0.1 * loss, rel=1e-5)
        mean += chance(choice) * gradient
    np.testing.assert_allclose(mean, EXACT, atol=1e-5)


@pytest.mark.parametrize(
    ("loss", "weight", "factor"),
    [
        ("mse", None, 1),
        (keras.losses.MeanSquaredError(), 3.0, 3),
        (keras.losses.MeanSquaredError(reduction="sum"), None, 2 * 100_000),
    ],
)
def test_real_samples_average_to_the_exact_gradient(loss, weight, factor):
    weights = weight and np.full((100_000, 2), weight)
    gradient, _ = gradient_of_one_step(make_trainer(loss=loss), 100_000, weights)
    np.testing.assert_allclose(gradient / factor, EXACT, atol=0.015)
    assert np.abs(EXACT).max() > 0.15


@pytest.mark.parametrize(
    "loss",
    [TokenCrossentropy(0.0), keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-100)],
)
def test_an_ignored_target_earns_no_reward(monkeypatch, loss):
    force(monkeypatch, (0, 1))
    trainer = make_trainer(loss=loss)
    trainer.train_on_batch((QUERIES[None], VALUES[None]), np.array([[1, -100]]))
    cost = np.log(1 + np.e)  # Of class 1, under the logits (1, 0).
    assert float(trainer.baseline.value) == pytest.approx(0.1 * cost, rel=1e-5)


def test_the_bonus_pushes_the_entropy_up(monkeypatch):
    force(monkeypatch, (0, 1))
    plain, with_bonus = (gradient_of_one_step(make_trainer(entropy))[0] for entropy in (0.0, 0.5))
    entropy_slope = slope(lambda k: -(probabilities(k) * np.log(probabilities(k))).sum())
    np.testing.assert_allclose(with_bonus - plain, -0.5 * entropy_slope, atol=1e-5)


def test_a_model_with_nothing_to_reinforce_is_refused():
    with pytest.raises(ValueError, match="found no `HardAttention"):
        gradient_of_one_step(make_trainer(estimator="straight_through"))
