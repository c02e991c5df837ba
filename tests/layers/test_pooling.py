import numpy as np
import pytest
from harness import assert_close, assign, bits, built, floats, normal

from keras_attn import AttentionPooling

LN3 = np.log(3)
# The hidden unit is tanh of the first feature: 1 at the first step, 0 at the second.
STEPS, MASK = floats([[[40, 4], [0, 8], [99, 99]]]), bits("110")


@pytest.mark.parametrize(
    ("queries", "weights", "output"),
    [
        ([[LN3]], [3 / 4, 1 / 4, 0], [30, 5]),
        ([[LN3], [-LN3]], [[3 / 4, 1 / 4, 0], [1 / 4, 3 / 4, 0]], [30, 7]),
    ],
)
def test_each_group_weighs_its_own_features(queries, weights, output):
    layer = built(AttentionPooling(1, groups=len(queries)), STEPS)
    assign(layer, kernel=[[1], [0]], bias=0, queries=queries)
    results = layer(STEPS, mask=MASK, return_attention_scores=True)
    assert_close(results[0], [output])
    assert_close(results[1], [weights])


@pytest.mark.parametrize(("units", "hidden"), [(7, 7), (None, 5)])
def test_units_is_the_hidden_width_and_defaults_to_the_inputs(units, hidden):
    assert built(AttentionPooling(units), normal(2, 3, 5)).kernel.shape == (5, hidden)


def test_groups_must_divide_the_width():
    with pytest.raises(ValueError, match=r"`groups` must divide.*5.*groups=2"):
        AttentionPooling(groups=2)(normal(2, 3, 5))


def test_a_gate_of_one_half_halves_the_scores():
    layer = built(AttentionPooling(1, gated=True), STEPS)
    assign(layer, kernel=[[1], [0]], bias=0, gate_kernel=0, gate_bias=0, queries=2 * LN3)
    assert_close(layer(STEPS, mask=MASK), [[30, 5]])
