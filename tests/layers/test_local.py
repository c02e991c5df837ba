import keras
import numpy as np
import pytest
from harness import assert_close, assign, bits, built, floats, normal, policy

from keras_attn import LocalAttention


def seen(layer, queries, keys, batch=1, **options):
    zeros = [np.zeros((batch, steps, 1), "float32") for steps in (queries, keys)]
    return np.asarray(layer(*zeros, return_attention_scores=True, **options)[1], "float32") > 0


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (1, ["1100", "1110", "0111", "0011", "0011", "0011"]),
        (2, ["1110", "1111", "1111", "0111", "0111", "0111"]),
    ],
)
def test_the_monotonic_window_moves_on_and_stops_at_the_last_key(window, expected):
    assert np.array_equal(seen(LocalAttention(window), 6, 4)[0], bits(*expected))


def test_the_window_counts_real_tokens():
    masks = {"query_mask": bits("0101"), "value_mask": bits("0100111")}
    expected = bits("0000000", "0100100", "0000000", "0100110")
    assert np.array_equal(seen(LocalAttention(1), 4, 7, **masks)[0], expected)


def test_position_is_the_first_querys_index_for_all_rows_or_for_each():
    layer = LocalAttention(1)
    assert np.array_equal(seen(layer, 2, 5, position=2)[0], bits("01110", "00111"))
    by_row = seen(layer, 1, 5, batch=2, position=np.array([0, 3]))
    assert np.array_equal(by_row[:, 0], bits("11000", "00111"))


def test_position_may_be_an_input_of_a_model():
    inputs = [keras.Input((1,)), keras.Input((None, 1)), keras.Input((), dtype="int32")]
    model = keras.Model(inputs, LocalAttention(1, "dot")(*inputs[:2], position=inputs[2]))
    value = floats([[[1], [2], [3], [7]]] * 2)
    assert_close(model([np.zeros((2, 1)), value, np.array([1, 3])]), [[2], [5]])


@pytest.mark.parametrize("position", [-1, 0.5, np.array([1, 2, 3]), np.ones(2)])
def test_a_wrong_position_is_refused(position):
    with pytest.raises(ValueError, match="`position` must be an integer"):
        seen(LocalAttention(1), 1, 5, batch=2, position=position)


def test_positions_stay_exact_in_bfloat16():
    with policy("mixed_bfloat16"):
        layer = LocalAttention(1)
    assert list(np.flatnonzero(seen(layer, 1, 300, position=257))) == [256, 257, 258]


def test_the_predictive_window_is_a_bell_that_is_not_normalised_again():
    # Five real keys and sigmoid(0) put p at 2.5, so keys 1 to 4 are in reach, and σ is 1.
    query, value = floats([[[0]]]), np.zeros((1, 7, 1), "float32")
    layer = built(LocalAttention(2, mode="predictive"), query, value)
    _, weights = layer(query, value, value_mask=bits("1111100"), return_attention_scores=True)
    near, far = np.exp(-(0.5**2) / 2) / 4, np.exp(-(1.5**2) / 2) / 4
    assert_close(weights, [[[0, far, near, near, far, 0, 0]]])


def test_the_predictor_keeps_float32_under_mixed_precision():
    # p = 1000 sigmoid(1.003) = 731.65. In bfloat16, 1.003 is 1 and p would be 731.06.
    query, value = floats([[[99]]]), np.zeros((1, 1000, 1), "float32")
    with policy("mixed_bfloat16"):
        layer = built(LocalAttention(1, mode="predictive"), query, value)
    assign(layer, predictor_kernel=1, predictor_output=1.003)
    _, weights = layer(query, value, return_attention_scores=True)
    assert np.asarray(weights, "float32").argmax() == 732


def test_units_sizes_the_predictor_also_for_a_score_with_no_hidden_layer():
    layer = built(LocalAttention(2, mode="predictive", units=7), normal(1, 2, 3), normal(1, 2, 5))
    assert [w.shape for w in layer.weights] == [(3, 7), (7, 1), (1, 3, 5)]


def test_max_length_cuts_the_window_of_a_location_score():
    layer = LocalAttention(1, "location", max_length=3)
    assert np.array_equal(seen(layer, 3, 5, position=2)[0], bits("01100", "00100", "00000"))
