import keras
import numpy as np
import pytest
import reference as ref
from harness import assert_all_close, assert_close, assign, bits, built, floats, normal, randomise

from keras_attn import TransformerBlock, TransformerStack
from keras_attn.ops.fast import packing
from keras_attn.patterns import Prefix


def silent_block(x, **options):
    """A block whose branches give 0 and whose norms only standardise."""
    block = built(TransformerBlock(1, 3, **options), x)
    for variable in block.trainable_weights:
        variable.assign(np.full(variable.shape, variable.name == "gamma", "float32"))
    return block


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [-1, 1]),
        ({"norm_first": True}, [1, 5]),
        # ±2 / √(4 + 12) is ±1/2, and the second norm divides that by √(1/4 + 12).
        ({"epsilon": 12}, [-1 / 7, 1 / 7]),
    ],
)
def test_where_the_norms_stand_and_their_epsilon(options, expected):
    x = floats([[[1, 5]]])
    assert_close(silent_block(x, **options)(x), [[expected]])


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("relu", 0), ("tanh", np.tanh(-2)), (keras.layers.LeakyReLU(0.25), -0.5)],
)
def test_activation_and_ff_dim_shape_the_feed_forward_branch_and_survive_a_config(
    activation, expected
):
    x = np.zeros((1, 1, 2), "float32")
    original = silent_block(x, norm_first=True, activation=activation)
    assign(original.feed_forward, hidden_bias=-2, output_kernel=1)
    block = built(TransformerBlock.from_config(original.get_config()), x)
    block.set_weights(original.get_weights())
    assert_close(block(x), [[[3 * expected] * 2]])


def test_an_activation_with_weights_is_built_and_saved_with_the_block(tmp_path):
    block = TransformerBlock(1, 3, activation=keras.layers.PReLU(shared_axes=[1]))
    x = normal(2, 5, 2)
    model = randomise(keras.Sequential([keras.Input((5, 2), 2), block]))
    alpha = block.activation.alpha.numpy()
    expected = ref.block(
        ref.Weights(block), x[0], heads=1, activation=lambda h: np.where(h > 0, h, alpha * h)
    )
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x)[0], expected[0])


@pytest.mark.parametrize("branch", ["self_attention", "feed_forward"])
def test_dropout_acts_on_each_branch_and_not_on_the_residual(branch):
    x = np.full((20, 20, 10), 5, "float32")
    block = silent_block(x, norm_first=True, dropout=0.2, seed=0)
    assign(getattr(block, branch), output_bias=0.8)
    output = np.asarray(block(x, training=True)).round(4)
    assert set(np.unique(output)) == {5, 6}
    assert (output == 5).mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("silenced", ["self_attention", "memory_attention"])
def test_attention_dropout_acts_on_both_attentions(silenced):
    inputs = normal(2, 5, 6), normal(2, 7, 3)
    for rate in (0.0, 0.5):
        block = TransformerBlock(2, 3, dropout=0, attention_dropout=rate, cross_attention=True)
        assign(getattr(built(block, *inputs), silenced), output_kernel=0)
        assert np.allclose(block(*inputs, training=True), block(*inputs)) == (rate == 0)


def test_an_attention_mask_is_for_the_self_attention_and_a_memory_may_be_a_grid():
    x, grid, allowed = normal(1, 3, 6), normal(1, 2, 5, 7), bits("101", "010", "011")
    block = built(TransformerBlock(2, 3, cross_attention=True), x, grid)
    expected = ref.block(ref.Weights(block), x[0], grid.reshape(10, 7), heads=2, allowed=allowed)
    output, (own, cross) = block(
        x, grid, attention_mask=allowed[None], return_attention_scores=True
    )
    assert_all_close((output[0], own[0], cross[0]), expected)


def test_head_sizes_reach_both_attentions():
    block = TransformerBlock(6, 3, cross_attention=True, key_dim=5, num_key_value_heads=2)
    built(block, normal(1, 1, 7), normal(1, 1, 11))
    assert block.self_attention.qkv_kernel.shape == (7, 30 + 10 + 10)
    assert block.memory_attention.key_kernel.shape == (11, 10)


def test_a_memory_goes_with_cross_attention_and_only_with_it():
    x = normal(1, 2, 4)
    with pytest.raises(ValueError, match="needs a `memory`"):
        TransformerBlock(2, 3, cross_attention=True)(x)
    with pytest.raises(ValueError, match="has no cross-attention"):
        TransformerBlock(2, 3)(x, x)
    with pytest.raises(ValueError, match="`memory_mask` came with no `memory`"):
        TransformerBlock(2, 3)(x, memory_mask=bits("10"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "glu"}, "gated=True"),
        ({"normalization": "batch"}, "`normalization`"),
        ({"rotary_base": 500.0}, "rotary=True"),
        ({"alignment": "entmax"}, "'entmax15'"),
        ({"softcap": 0}, "`softcap`"),
        ({"output_dim": 4}, "output_dim"),
    ],
)
def test_an_option_that_makes_no_sense_is_refused_by_name(options, message):
    for make in (TransformerBlock, lambda *sizes, **x: TransformerStack(2, *sizes, **x)):
        with pytest.raises(ValueError, match=message):
            make(2, 3, **options)


def test_layer_scale_multiplies_each_branch():
    x = normal(2, 3, 4)
    block = TransformerBlock(2, 5, norm_first=True, layer_scale=0.25)
    output = block(x)
    middle = x + 0.25 * block.self_attention(block.self_norm(x))
    assert_close(output, middle + 0.25 * block.feed_forward(block.feed_forward_norm(middle)))


@pytest.mark.parametrize("least_work", [0, np.inf], ids=["packed", "whole"])
def test_drop_path_skips_a_branch_for_a_whole_row(least_work, monkeypatch):
    """The attention adds 1 and the network 10, so each sum tells which were kept, and doubled."""
    monkeypatch.setitem(packing.LEAST_WORK, "eagerly", least_work)
    block = TransformerBlock(2, 5, norm_first=True, dropout=0.0, drop_path=0.5, seed=1)
    x, mask = np.zeros((64, 3, 4), "float32"), np.tile([True, False, True], (64, 1))
    block.build(x.shape)
    assign(block.self_attention, output_kernel=0, output_bias=1)
    assign(block.feed_forward, output_kernel=0, output_bias=10)
    rows = np.asarray(block(x, mask=mask, training=True))[:, ::2].reshape(64, -1)
    assert (rows == rows[:, :1]).all()
    assert set(rows[:, 0]) == {0, 2, 20, 22}
    assert_close(block(x, mask=mask)[:, 0], np.full((64, 4), 11))


def test_a_stacks_drop_path_rises_with_depth():
    stack = TransformerStack(4, 2, 5, drop_path=0.2)
    assert [block.drop_path for block in stack.blocks] == pytest.approx([0.05, 0.1, 0.15, 0.2])


def test_a_symbolic_call_of_a_stack_is_refused_for_any_blocks_pattern():
    with pytest.raises(ValueError, match=r"Prefix.*is a grid"):
        TransformerStack(3, 1, 2, pattern=[None, Prefix(2)])(keras.Input((2, 3, 4), 1))
