import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, bits, policy
from numpy import cos, sin

from keras_attn import PositionalEncoding


def test_sines_and_cosines_alternate_and_slow_down():
    expected = [[0, 1, 0, 1], [sin(1), cos(1), sin(0.01), cos(0.01)]]
    assert_close(PositionalEncoding()(np.full((1, 2, 4), 10.0)), 10 + np.array([expected]))


def test_start_is_the_first_real_tokens_position_for_all_rows_or_for_each():
    layer, x, mask = PositionalEncoding(), np.zeros((2, 3, 1)), bits("011", "101")
    assert_close(layer(x, mask=mask, start=4)[..., 0], sin([[0, 4, 5], [4, 0, 5]]))
    assert_close(layer(x, mask=mask, start=np.array([2, 7]))[..., 0], sin([[0, 2, 3], [7, 0, 8]]))


def test_positions_stay_exact_in_bfloat16():
    with policy("mixed_bfloat16"):
        layer = PositionalEncoding()
    assert_close(layer(np.zeros((1, 300, 1)))[0, :, 0], sin(np.arange(300)), 0.005)


def test_a_learnt_table_refuses_a_longer_text_but_not_longer_padding():
    layer, x = PositionalEncoding(learned=True, max_length=2), np.zeros((1, 4, 3), "float32")
    assert_close(layer(x, mask=bits("0101"))[0, 1::2], layer.table)
    with pytest.raises(ValueError, match="`max_length=2` positions, but a text needs more"):
        layer(x, mask=bits("1101"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="a text needs more"):
        tf.function(lambda x: layer(x), [tf.TensorSpec((None, None, 3))], autograph=False)(x)
    with pytest.raises(ValueError, match="both or neither"):
        PositionalEncoding(learned=True)
