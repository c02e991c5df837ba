import keras
import numpy as np
import pytest
import reference as ref
from harness import assert_all_close, assert_close, assign, bits, built, floats, normal, policy

from keras_attn import MultiHeadSelfAttention


def weights_of(layer, x, **options):
    return np.asarray(layer(x, return_attention_scores=True, **options)[1], "float32")


def test_a_token_weighs_itself_three_to_one():
    # Q = √2 ln 3 · I and K = I, so over √2 the scores are ln 3 on the diagonal and 0 off it.
    x, eye = floats([np.eye(2)]), np.eye(2)
    layer = built(MultiHeadSelfAttention(1), x)
    assign(layer, qkv_kernel=np.hstack([np.sqrt(2) * np.log(3) * eye, eye, 4 * eye]), qkv_bias=0)
    assign(layer, output_kernel=eye, output_bias=0)
    assert_close(layer(x), [[[3, 1], [1, 3]]])
    assert_close(layer(x, use_causal_mask=True), [[[4, 0], [1, 3]]])


def test_equals_the_grouped_query_layer_in_keras():
    x = normal(2, 7, 11)
    layer = built(MultiHeadSelfAttention(6, key_dim=5, num_key_value_heads=2), x)
    peer = built(keras.layers.GroupQueryAttention(5, 6, 2), x, x)
    kernel, bias, *output = layer.get_weights()
    pairs = zip(np.split(kernel, [30, 40], axis=1), np.split(bias, [30, 40]), strict=True)
    for theirs, ours in zip(peer.weights, keras.tree.flatten([*pairs, output]), strict=True):
        theirs.assign(ours.reshape(theirs.shape))
    options = {"use_causal_mask": True, "return_attention_scores": True}
    assert_all_close(layer(x, **options), peer(x, x, **options))


def test_the_window_is_a_half_width_in_real_tokens():
    weights = weights_of(MultiHeadSelfAttention(1, window=1), normal(1, 5, 2), mask=bits("10111"))
    assert np.array_equal(weights[0, 0] > 0, bits("10100", "00000", "10110", "00111", "00011"))


@pytest.mark.parametrize(("name", "tolerance"), [("float32", 1e-4), ("mixed_bfloat16", 0.03)])
def test_rotary_scores_depend_on_the_distance(name, tolerance):
    # Every query is (√2, 0) and every key (1, 0), turned by its position: a score is cos(i - j).
    x = np.ones((1, 300, 1), "float32")
    with policy(name):
        layer = built(MultiHeadSelfAttention(1, key_dim=2, rotary=True), x)
    assign(layer, qkv_kernel=[np.sqrt(2), 0, 1, 0, 0, 0], qkv_bias=0)
    expected = ref.softmax(np.cos(257.0 - np.arange(300)))
    assert_close(300 * weights_of(layer, x)[0, 0, 257], 300 * expected, tolerance)


def test_rotary_needs_heads_of_even_width():
    with pytest.raises(ValueError, match=r"`rotary`.*3 wide"):
        MultiHeadSelfAttention(2, rotary=True)(normal(1, 2, 6))


def test_an_attention_mask_joins_the_window_and_a_query_that_sees_nothing_gives_zero():
    x, allowed = normal(1, 4, 6), bits("1011", "0001", "1111", "1010")
    layer = built(MultiHeadSelfAttention(3, window=1), x)
    expected, _ = ref.self_attention(ref.Weights(layer), x[0], heads=3, window=1, allowed=allowed)
    output = layer(x, attention_mask=allowed[None])
    assert_close(output[0], expected)
    assert not np.any(output[0, 1])
