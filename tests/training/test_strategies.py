import keras
import pytest
import tensorflow as tf

import keras_attn
from keras_attn.text.training.workers import choose_strategy
from keras_attn.training.losses import loss_terms


@pytest.mark.parametrize(("count", "expected"), [(1, None), (2, ["/GPU:0", "/GPU:1"])])
def test_several_visible_gpus_are_mirrored(monkeypatch, count, expected):
    gpus = [tf.config.LogicalDevice(f"/GPU:{index}", "GPU") for index in range(count)]
    monkeypatch.setattr(tf.config, "list_logical_devices", {"GPU": gpus}.get)
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", list)
    assert choose_strategy.__wrapped__() == (expected or tf.distribute.get_strategy())


def test_each_kind_of_loss_counts_its_own_terms():
    def terms(loss):
        found = loss_terms(loss, tf.constant([[5, 6, 0], [7, 0, 0]]), tf.constant([3.0, 0.5]))
        return None if found is None else found.numpy().tolist()

    sparse = keras.losses.SparseCategoricalCrossentropy
    for kind in (keras_attn.TokenCrossentropy, sparse):
        assert terms(kind(ignore_class=0)) == [2, 1]
    assert terms(sparse()) == terms("mse") == [1, 1]
    assert terms(sparse(reduction="mean_with_sample_weight")) == [3, 0.5]
    assert terms(sparse(reduction="sum")) is None
