"""The loss and the metric of token tasks, on every backend."""

import keras
import numpy as np
import pytest

from keras_attn import TokenAccuracy, TokenCrossentropy

# Every step gives class 0 a quarter, and class 1 three quarters.
LOGITS = np.tile(np.log([1.0, 3.0]), (2, 3, 1)).astype("float32")
COST = {0: -np.log(1 / 4), 1: -np.log(3 / 4)}


def scores(targets, sample_weight=None, **options):
    both = TokenCrossentropy(0.0, **options), TokenAccuracy(**options)
    return [float(score(np.array(targets), LOGITS, sample_weight)) for score in both]


def test_smoothing_spreads_a_share_of_the_target():
    loss = TokenCrossentropy(0.2)(np.ones((2, 3), int), LOGITS)
    assert float(loss) == pytest.approx(0.1 * COST[0] + 0.9 * COST[1], rel=1e-5)


def test_class_zero_counts_unless_it_is_ignored_and_a_negative_one_never():
    targets = [[1, 0, -100], [0, -100, -1]]
    assert scores(targets) == pytest.approx([(COST[1] + 2 * COST[0]) / 3, 1 / 3], rel=1e-5)
    assert scores(targets, ignore_class=0) == pytest.approx([COST[1], 1], rel=1e-5)
    assert scores(targets, np.array([1.0, 0.0]))[1] == pytest.approx(1 / 2)
    assert scores(np.full((2, 3), -100)) == [0, 0]


def test_fit_and_evaluate_follow_the_mask_of_a_tagger():
    model = keras.Sequential([keras.layers.Embedding(2, 2, mask_zero=True, weights=LOGITS[0, :2])])
    model.compile(keras.optimizers.SGD(0.0), TokenCrossentropy(0.0), metrics=[TokenAccuracy()])
    ids, tags = np.array([[1, 1, 1, 0], [1, 0, 0, 0]]), np.array([[1, 0, -100, 0], [0, 0, 0, 0]])
    expected = {"loss": (COST[1] + 2 * COST[0]) / 3, "accuracy": 1 / 3}
    for step in (model.train_on_batch, model.test_on_batch):
        model.reset_metrics()
        assert step(ids, tags, return_dict=True) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", [TokenCrossentropy, TokenAccuracy])
def test_a_config_from_before_ignore_class_leaves_out_zero(kind):
    config = kind().get_config()
    assert kind.from_config(config).ignore_class is None
    del config["ignore_class"]
    assert kind.from_config(config).ignore_class == 0
