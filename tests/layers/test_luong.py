import numpy as np
import pytest
from harness import assert_close, assign, bits, built, floats, normal, policy

from keras_attn import LuongAttention

LN3, HALF = np.log(3), np.arctanh(0.5)
HIDDEN_UNIT = {"query_kernel": 1, "key_kernel": 1, "output_kernel": 2 * LN3}


@pytest.mark.parametrize(
    ("score", "options", "query", "keys", "weights"),
    [
        # Each gives the scores ln 3 and 0.
        ("dot", {}, [LN3, 0], [[1, 0], [0, 4]], {}),
        ("scaled_dot", {}, [2 * LN3, 0, 0, 0], [[1, 0, 0, 0], [0, 4, 0, 0]], {}),
        ("general", {}, [1, 0], [[0, 1], [1, 0]], {"kernel": [[0, LN3], [5, 7]]}),
        ("concat", {"units": 1}, [2], [[HALF - 2], [-2]], HIDDEN_UNIT),
        ("location", {"max_length": 3}, [2], [[5], [7]], {"kernel": [LN3 / 2, 0, 9]}),
        # The sigmoids of ln 3 and -ln 3 are 3/4 and 1/4. A softmax over them would give 0.62.
        ("mlp", {}, [0], [[99], [0]], {**HIDDEN_UNIT, "bias": 0, "output_bias": -LN3}),
    ],
)
def test_each_score_weighs_three_to_one(score, options, query, keys, weights):
    query, key, value = floats([[query]]), floats([keys]), floats([[[4, 0], [0, 4]]])
    layer = built(LuongAttention(score, **options), query, value, key)
    assign(layer.scorer, **weights)
    assert_close(layer(query, value, key), [[[3, 1]]])


def test_location_counts_real_keys_and_hides_those_past_max_length():
    query, value = floats([[[1]]]), normal(1, 5, 2)
    layer = built(LuongAttention("location", max_length=2), query, value)
    assign(layer.scorer, kernel=[LN3, 0])
    _, weights = layer(query, value, value_mask=bits("01011"), return_attention_scores=True)
    assert_close(weights, [[[0, 3 / 4, 0, 1 / 4, 0]]])


@pytest.mark.parametrize("score", ["concat", "mlp"])
def test_units_is_the_hidden_width(score):
    layer = built(LuongAttention(score, units=7), normal(1, 2, 3), normal(1, 2, 5))
    assert layer.scorer.key_kernel.shape == (5, 7)


@pytest.mark.parametrize("score", ["dot", "scaled_dot"])
def test_dot_scores_refuse_unequal_widths(score):
    with pytest.raises(ValueError, match=r"3 and 5.*general"):
        LuongAttention(score)(normal(1, 2, 3), normal(1, 2, 5))


def test_scores_beyond_the_range_of_float16_still_choose_the_best_key():
    with policy("mixed_float16"):
        layer = LuongAttention("dot")
    assert_close(layer(floats([[[300]]]), floats([[[300], [400]]])), [[[400]]])
