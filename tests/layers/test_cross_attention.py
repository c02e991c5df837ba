import keras
import numpy as np
import pytest
from harness import assert_all_close, assert_close, assign, built, floats, normal

from keras_attn import MultiHeadCrossAttention


def test_two_heads_look_at_different_keys():
    # Each head is one feature wide, and scores its own key ln 3 and the other 0.
    query, value = floats([[[np.log(3)] * 2]]), floats([np.eye(2)])
    layer = built(MultiHeadCrossAttention(2), query, value)
    assign(layer, query_kernel=np.eye(2), key_kernel=np.eye(2), value_kernel=np.diag([4, 8]))
    assign(layer, output_kernel=np.eye(2), query_bias=0, key_bias=0, value_bias=0, output_bias=10)
    output, weights = layer(query, value, return_attention_scores=True)
    assert_close(weights, [[[[3 / 4, 1 / 4]], [[1 / 4, 3 / 4]]]])
    assert_close(output, [[[13, 16]]])


def test_equals_the_layer_in_keras():
    inputs = normal(2, 5, 11), normal(2, 7, 13), normal(2, 7, 17)
    layer = built(MultiHeadCrossAttention(3, key_dim=19), *inputs)
    peer = built(keras.layers.MultiHeadAttention(3, 19), *inputs)
    for theirs, ours in zip(peer.weights, layer.get_weights(), strict=True):
        theirs.assign(ours.reshape(theirs.shape))
    assert_all_close(*(x(*inputs, return_attention_scores=True) for x in (layer, peer)))


def test_key_dim_and_shared_heads_size_the_projections():
    layer = MultiHeadCrossAttention(6, key_dim=5, num_key_value_heads=2)
    built(layer, normal(1, 1, 7), normal(1, 1, 11))
    assert [w.shape for w in layer.weights[::2]] == [(7, 30), (11, 10), (11, 10), (30, 7)]


def test_heads_must_divide_the_width_unless_key_dim_is_given():
    with pytest.raises(ValueError, match=r"`num_heads` must divide.*7, unless `key_dim`"):
        MultiHeadCrossAttention(2)(normal(1, 3, 7), normal(1, 3, 4))
