import numpy as np
import pytest
from harness import assert_all_close, assert_close, assign, bits, built, floats, normal

from keras_attn import BahdanauAttention


def test_weighs_three_to_one_and_ignores_padding():
    # The query and the bias cancel, so the hidden units are tanh(k): 1/2 and 0. The scores
    # are then ln 3 and 0.
    query, key = floats([[[3]]]), floats([[[np.arctanh(0.5)], [0], [9]]])
    value = floats([[[4, 0], [0, 4], [9, 9]]])
    layer = built(BahdanauAttention(1), query, value, key)
    assign(layer.scorer, query_kernel=2, key_kernel=1, bias=-6, output_kernel=2 * np.log(3))

    results = layer(query, value, key, value_mask=bits("110"), return_attention_scores=True)
    assert_all_close(results, [floats([[[3, 1]]]), floats([[[3 / 4, 1 / 4, 0]]])])


@pytest.mark.parametrize(("units", "hidden"), [(11, 11), (None, 7)])
def test_units_is_the_hidden_width_and_defaults_to_the_keys(units, hidden):
    layer = built(BahdanauAttention(units), normal(1, 2, 3), normal(1, 2, 5), normal(1, 2, 7))
    assert [w.shape for w in layer.weights] == [(3, hidden), (7, hidden), (hidden,), (hidden, 1)]


def test_the_gate_scales_the_context_and_not_the_weights():
    # sigmoid(-ln 3) is 1/4.
    query, value = floats([[[np.log(3)]]]), floats([[[8]]])
    layer = built(BahdanauAttention(2, gate=True), query, value)
    assign(layer, gate_kernel=-1, gate_bias=0)
    context, weights = layer(query, value, return_attention_scores=True)
    assert_close(context, [[[2]]])
    assert_close(weights, [[[1]]])
