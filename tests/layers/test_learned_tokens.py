import keras
import numpy as np
from harness import MaskProbe, assert_close, assign, bits, floats

import keras_attn as ka
from keras_attn.testing.keras_rules import reloaded

GRID = floats([[[[1], [2], [np.nan]], [[4], [5], [6]]]])
MASK = bits("110", "111")[None]


def test_tokens_stand_before_a_grid_that_is_read_row_by_row():
    layer = ka.LearnedTokens(2)
    layer.build(GRID.shape)
    assign(layer, tokens=[[8], [9]])
    output = layer(GRID, mask=MASK)
    assert_close(output[..., 0], [[8, 9, 1, 2, 0, 4, 5, 6]])
    assert_close(MaskProbe()(output), bits("11110111"))
    assert layer(keras.Input((2, 3, 1))).shape == layer.compute_output_shape((None, 2, 3, 1))
    assert layer(keras.Input((2, 3, 1))).shape == (None, 8, 1)


def test_the_longer_mask_reaches_the_next_layer_of_a_saved_model_of_any_size():
    x, mask = keras.Input((None, None, 1)), keras.Input((None, None), dtype=bool)
    pooling = ka.AttentionPooling(kernel_initializer="zeros")
    weights = pooling(ka.LearnedTokens()(x, mask=mask), return_attention_scores=True)[1]
    assert_close(reloaded(keras.Model([x, mask], weights))([GRID, MASK]), bits("1110111") / 6)
