"""What someone who knows Keras's own layers tries first works, or is told the cure."""

import keras
import numpy as np
import pytest
from harness import assert_close, bits, built, floats, normal, randomise
from own_scores import Distance

import keras_attn as ka
from keras_attn.testing.keras_rules import reloaded

X = normal(2, 3, 4)


@pytest.mark.parametrize("call", [lambda f: f(X, X), lambda f: f(X, value=X)])
def test_self_attention_given_two_tensors_names_cross_attention(call):
    with pytest.raises(ValueError, match="MultiHeadCrossAttention"):
        call(ka.MultiHeadSelfAttention(2))


@pytest.mark.parametrize("kind", [ka.MultiHeadCrossAttention, ka.MultiHeadSelfAttention])
def test_the_second_argument_is_the_width_of_a_head(kind):
    assert built(kind(2, 5), X).output_kernel.shape == (2 * 5, 4)


@pytest.mark.parametrize("option", ["return_attention_scores", "use_causal_mask"])
def test_an_option_of_the_call_is_sent_there(option):
    with pytest.raises(ValueError, match=rf"LuongAttention\(\.\.\.\)\(x, {option}=True\)"):
        ka.LuongAttention(**{option: True})


def test_outside_a_graph_the_mask_of_time_distributed_names_hierarchical_attention():
    words = keras.layers.Embedding(5, 4, mask_zero=True)(np.ones((1, 2, 3), "int32"))
    sentences = keras.layers.TimeDistributed(ka.AttentionPooling())(words)
    with pytest.raises(ValueError, match="HierarchicalAttention"):
        ka.AttentionPooling()(sentences)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_block_over_one_feature_warns(norm_first):
    with pytest.warns(UserWarning, match="width 1.*Dense"):
        ka.TransformerBlock(2, 8, key_dim=4, norm_first=norm_first).build((3, 20, 1))


def test_the_gradient_of_the_weights_is_the_values():
    import tensorflow as tf

    value = tf.constant(floats([[[1, 2], [3, 5], [9, 9]]]))
    with tf.GradientTape() as tape:
        tape.watch(value)
        output, weights = ka.LuongAttention("dot")(
            value[:, 0], value, value_mask=bits("110"), return_attention_scores=True
        )
    assert_close(tape.gradient(output, weights), [[1 + 2, 3 + 5, 0]])


def test_a_policy_cannot_change_the_dtype_of_weights_that_exist():
    block = built(ka.TransformerBlock(2, 3), X)
    with pytest.raises(ValueError, match="float32 weights"):
        block.dtype_policy = "float64"
    assert block.self_attention.compute_dtype == block.compute_dtype == "float32"


def test_a_new_policy_reaches_every_sublayer():
    layer = built(ka.HierarchicalAttention(2), X[None])
    layer.dtype_policy = "mixed_bfloat16"
    assert layer.word_level.encoder.rnn.forward_layer.cell.compute_dtype == "bfloat16"


def test_a_shared_score_and_a_shared_cell_come_back_shared():
    x, score, cell = keras.Input((3, 4), 2), Distance(0.25), keras.layers.GRUCell(4)
    y = x
    for _ in range(2):
        y = ka.AttentionDecoder(cell, ka.LuongAttention(score), style="luong")(y, x)
    model = randomise(keras.Model(x, y))
    loaded = reloaded(model)
    first, second = loaded.layers[1:]
    assert first.cell is second.cell
    assert first.attention.score is second.attention.score
    assert_close(loaded(X), model(X))


def test_lora_on_a_sublayer_of_keras_comes_back():
    model = keras.Sequential([keras.Input((None, 4)), ka.LuongAttention(Distance(0.25))])
    model.layers[0].score.keys.enable_lora(2)
    loaded = reloaded(randomise(model))
    assert [x.trainable for x in loaded.weights] == [x.trainable for x in model.weights]
    np.testing.assert_allclose(loaded(X), model(X), atol=1e-5)


@pytest.mark.parametrize("sizes", [(2, 3), (1, 2, 3)], ids=["block", "stack"])
def test_a_clone_counts_a_grid_as_the_older_weights_did(sizes, tmp_path):
    def model(**options):
        kind = ka.TransformerBlock if len(sizes) == 2 else ka.TransformerStack
        return keras.Sequential([keras.Input((2, 3, 8), 1), kind(*sizes, rotary=True, **options)])

    old, loaded, grid = model(grid_positions="flat"), model(), normal(1, 2, 3, 8)
    old.save_weights(tmp_path / "old.weights.h5")
    loaded.load_weights(tmp_path / "old.weights.h5")
    clone = keras.models.clone_model(loaded)
    clone.set_weights(old.get_weights())
    assert_close(clone(grid), old(grid))


def test_a_model_clones_with_a_pattern_that_is_not_registered():
    class Alone(ka.patterns.Pattern):
        def visible(self, query, key):
            return keras.ops.equal(query, key)

    stack = ka.TransformerStack(2, 1, 3, pattern=[Alone(), None])
    clone = keras.models.clone_model(keras.Sequential([keras.Input((3, 4), 2), stack]))
    _, (first, second) = clone.layers[0](X, return_attention_scores=True)
    assert_close(first[0, 0], np.eye(3))
    assert np.all(second)
