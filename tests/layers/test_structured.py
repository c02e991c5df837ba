import keras
import numpy as np
import pytest
from harness import assert_close, assign, bits, built, floats, policy

from keras_attn import StructuredSelfAttention

# The first row's A is [[3/4, 1/4], [1/4, 3/4]], so A Aᵀ - I is ±3/8 throughout: 9/16 in all.
# The second row has one token, so A Aᵀ is all ones: 2 in all. The third is empty.
STEPS, MASK = floats([[[40], [0]]] * 3), bits("11", "01", "00")
MEAN_PENALTY = (9 / 16 + 2) / 2


def two_hops(**options):
    layer = built(StructuredSelfAttention(1, 2, **options), STEPS)
    assign(layer, kernel=1, queries=[[np.log(3)], [-np.log(3)]])
    return layer


def test_each_hop_is_a_weighted_mean_of_whole_vectors():
    assert_close(two_hops()(STEPS, mask=MASK), [[[30], [10]], [[0], [0]], [[0], [0]]])


@pytest.mark.parametrize(("penalty", "name"), [(0, "float32"), (0.5, "mixed_float16")])
def test_the_penalty_of_non_empty_rows_is_the_models_loss_and_is_trained(penalty, name):
    with policy(name):
        layer = two_hops(penalty=penalty)
    inputs = [keras.Input((None, 1)), keras.Input((None,), dtype=bool)]
    model = keras.Model(inputs, layer(inputs[0], mask=inputs[1]))
    model.compile(keras.optimizers.SGD(0.1), lambda _, y: 0 * y, run_eagerly=True)
    first, second = (model.train_on_batch([STEPS, MASK], np.zeros(3)) for _ in range(2))
    assert first == pytest.approx(penalty * MEAN_PENALTY, abs=1e-3)
    assert (second < first) == bool(penalty)


def test_a_batch_of_empty_rows_has_no_penalty():
    layer = two_hops()
    layer(STEPS, mask=bits("00", "00", "00"))
    assert_close(layer.losses, [0])
