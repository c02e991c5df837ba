"""Grids of two or three axes: read row by row, with positions along each axis."""

import keras
import numpy as np
import pytest
from harness import MaskProbe, arrays, assert_close, assign, built, normal
from layer_cases import CASES, each

import keras_attn as ka
from keras_attn.testing.keras_rules import reloaded


def weights_of(layer, *shape):
    """On inputs of zeros only the bias counts."""
    return arrays(layer(np.zeros((1, *shape, 2), "f"), return_attention_scores=True))[1][0, 0]


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


def offsets(*shape):
    """`(axes, queries, keys)`: the query's coordinates less the key's."""
    cells = np.indices(shape).reshape(len(shape), -1)
    return cells[:, :, None] - cells[:, None, :]


@each(CASES, "self_alibi", "block", "positions", "positions_learned", "pooling", "structured")
def test_a_grid_with_flat_positions_equals_the_equations_on_its_rows_in_a_line(case):
    layer, ((x,), masks) = case.layer(), case.batch(np.nan, k=6)
    layer.grid_positions = "flat"
    grid, mask = x.reshape(len(x), 2, 3, -1), masks["mask"].reshape(-1, 2, 3)
    output, *weights = case.run(layer, [grid], {"mask": mask})
    expected, *expected_weights = case.expect(layer, [x], masks)
    if case.keeps_mask:
        expected = expected.reshape(len(x), 2, 3, -1)
        assert_close(MaskProbe()(output), mask)
    for pair in zip([output, *weights], [expected, *expected_weights], strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("shape", [(4, 4), (2, 3, 4)])
def test_alibi_adds_the_distances_along_the_axes(shape):
    layer = ka.MultiHeadSelfAttention(1, position_bias="alibi")
    assert_close(weights_of(layer, *shape), softmax(-abs(offsets(*shape)).sum(0) / 256), 1e-6)


def test_a_relative_bias_has_swins_table_also_after_loading():
    bias, table = ka.RelativePositionBias(2), normal(25, 1)
    layer = ka.MultiHeadSelfAttention(1, position_bias=bias)
    model = keras.Sequential([keras.Input((3, 5, 2)), layer])
    assign(bias, table=table)
    down, across = offsets(3, 5).clip(-2, 2) + 2
    assert_close(weights_of(reloaded(model).layers[0], 3, 5), softmax(table[5 * down + across, 0]))
    with pytest.raises(ValueError, match="table for 2 axes"):
        layer(normal(1, 4, 2))


def test_each_axis_has_its_share_of_the_sinusoids():
    codes = ka.PositionalEncoding()(np.zeros((1, 3, 4, 6), "f"))[0, 2, 3]
    down = [np.sin(2), np.cos(2), np.sin(2 / 100), np.cos(2 / 100)]
    assert_close(codes, [*down, np.sin(3), np.cos(3)])


@pytest.mark.parametrize("left_over", [0, 2])
def test_rotary_scores_follow_the_offset_along_each_axis(left_over):
    """Each query and key is the same vector, whose two pairs turn by the row and the column."""
    width = 4 + left_over
    layer = ka.MultiHeadSelfAttention(1, width, rotary=True, rotary_dim=4, scale=1.0)
    layer.build((1, 2, 3, 2))
    assign(layer, qkv_bias=np.tile([1, 2, 0, 0, 1, 1][:width], 3))
    down, across = offsets(2, 3)
    assert_close(weights_of(layer, 2, 3), softmax(np.cos(down) + 4 * np.cos(across)))


def test_a_config_from_before_the_axes_counts_along_the_rows():
    config = ka.MultiHeadSelfAttention(1, position_bias="alibi").get_config()
    del config["grid_positions"]
    old = ka.MultiHeadSelfAttention.from_config(config)
    assert_close(weights_of(old, 4, 4), softmax(-abs(offsets(16)[0]) / 256), 1e-6)


@pytest.mark.parametrize("saved_with", ["flat", "axes"])
def test_weights_bring_their_way_of_counting(saved_with, tmp_path):
    def model(**options):
        layers = [
            ka.PositionalEncoding(**options),
            ka.TransformerBlock(2, 3, rotary=True, **options),
        ]
        return keras.Sequential([keras.Input((2, 3, 8)), *layers])

    saved, loaded, x = model(grid_positions=saved_with), model(), normal(1, 2, 3, 8)
    saved.save_weights(tmp_path / "model.weights.h5")
    loaded.load_weights(tmp_path / "model.weights.h5")
    assert_close(loaded(x), saved(x))


def test_a_model_of_images_of_any_size():
    options = {"rotary": True, "position_bias": ka.RelativePositionBias(2), "window": 1}
    layers = [ka.PositionalEncoding(), ka.TransformerStack(1, 2, 3, norm_first=True, **options)]
    model = keras.Sequential([keras.Input((None, None, 8)), keras.layers.Masking(), *layers])
    images = normal(2, 3, 5, 8)
    assert model.output_shape == (None, None, None, 8)
    framed = np.pad(images, [(0, 0), (0, 1), (2, 0), (0, 0)])
    assert_close(model.predict(framed, verbose=0)[:, :3, 2:], model(images))


def test_a_volume_attends_to_another():
    x, memory = normal(2, 2, 3, 2, 4), normal(2, 3, 1, 2, 5)
    block = built(ka.TransformerBlock(2, 3, cross_attention=True), x, memory)
    in_a_line = block(x.reshape(2, 12, 4), memory.reshape(2, 6, 5))
    assert_close(block(x, memory), arrays(in_a_line)[0].reshape(x.shape))


@pytest.mark.parametrize("options", [{"causal": True}, {"pattern": ka.patterns.Prefix(2)}])
def test_what_needs_a_line_is_refused(options):
    with pytest.raises(ValueError, match=r"(causal|Prefix).*is a grid"):
        ka.TransformerBlock(2, 3, **options)(normal(1, 2, 3, 4))
