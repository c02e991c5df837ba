"""A ViT and a Swin window of our layers, against those in `transformers`."""

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose
from torch_weights import of_blocks, randomised, renamed

from keras_attn import PositionalEncoding, TransformerBlock, TransformerStack, assign_weights

NAMES = {}
for (kernel, norm), theirs in {("kernel", "gamma"): "weight", ("bias", "beta"): "bias"}.items():
    NAMES |= {
        f"self_norm/{norm}": f"layernorm_before.{theirs}",
        f"self_attention/qkv_{kernel}": " ".join(f"attention.{x}_proj.{theirs}" for x in "qkv"),
        f"self_attention/output_{kernel}": f"attention.o_proj.{theirs}",
        f"feed_forward_norm/{norm}": f"layernorm_after.{theirs}",
        f"feed_forward/hidden_{kernel}": f"mlp.fc1.{theirs}",
        f"feed_forward/output_{kernel}": f"mlp.fc2.{theirs}",
    }


def vit(theirs):
    """A `ViTModel` for `(batch, height, columns, channels)` images."""
    config, embeddings = theirs.config, theirs.embeddings
    patches = keras.layers.Conv2D(config.hidden_size, config.patch_size, config.patch_size)
    positions = PositionalEncoding(learned=True, max_length=embeddings.position_embeddings.shape[1])
    sizes = (config.num_hidden_layers, config.num_attention_heads, config.intermediate_size)
    stack = TransformerStack(
        *sizes, activation="gelu", norm_first=True, epsilon=config.layer_norm_eps
    )

    images = keras.Input((config.image_size, config.image_size, config.num_channels))
    x = keras.layers.Reshape((-1, config.hidden_size))(patches(images))
    first = ops.zeros_like(x[:, :1]) + embeddings.cls_token.numpy()
    model = keras.Model(images, stack(positions(ops.concatenate([first, x], axis=1))))

    projection = embeddings.patch_embeddings.projection
    patches.set_weights([projection.weight.permute(2, 3, 1, 0).numpy(), projection.bias.numpy()])
    assign_weights(positions, {"table": embeddings.position_embeddings[0]})
    norm = {"norm/gamma": theirs.layernorm.weight, "norm/beta": theirs.layernorm.bias}
    assign_weights(stack, of_blocks(theirs.layers, NAMES) | norm)
    return model


class SwinWindows(keras.Layer):
    """A block inside each window of a square grid, with a learnt bias for each offset in 2-D."""

    def __init__(self, heads, ff_dim, window, shift):
        super().__init__()
        self.window, self.shift = window, shift
        self.block = TransformerBlock(heads, ff_dim, activation="gelu", norm_first=True)
        self.table = self.add_weight(((2 * window - 1) ** 2, heads), "zeros")
        cells = np.indices((window, window)).reshape(2, -1)
        down, across = cells[:, :, None] - cells[:, None] + window - 1
        self.offsets = down * (2 * window - 1) + across

    def build(self, shape):
        self.block.build(shape)

    def call(self, grid):
        batch, side, _, width = ops.shape(grid)
        count, window = side // self.window, self.window

        def cut(x):
            x = ops.reshape(
                ops.roll(x, [-self.shift] * 2, (1, 2)), (batch, *[count, window] * 2, -1)
            )
            return ops.reshape(ops.swapaxes(x, 2, 3), (batch * count**2, window, window, -1))

        # Cells that the shift brought round from the other edge are a segment of their own.
        wrapped = (np.arange(side) < self.shift).astype("int32")
        regions = ops.tile((2 * wrapped[:, None] + wrapped)[None, ..., None], (batch, 1, 1, 1))
        bias = ops.transpose(ops.take(self.table, self.offsets, axis=0), (2, 0, 1))[None]
        y = self.block(cut(grid), attention_bias=bias, segment_ids=cut(regions)[..., 0])
        y = ops.swapaxes(ops.reshape(y, (batch, count, count, window, window, width)), 2, 3)
        return ops.roll(ops.reshape(y, ops.shape(grid)), [self.shift] * 2, (1, 2))


def test_a_stack_equals_a_vit(need):
    torch, transformers = need("torch"), need("transformers")
    sizes = {"hidden_size": 12, "intermediate_size": 17, "image_size": 12, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=3, **sizes)
    theirs = randomised(transformers.ViTModel(config, add_pooling_layer=False))
    images = np.random.default_rng(0).normal(size=(2, 12, 12, 3)).astype("float32")
    expected = theirs(torch.tensor(images).permute(0, 3, 1, 2)).last_hidden_state
    assert_allclose(vit(theirs)(images), expected, atol=1e-4)


@pytest.mark.parametrize("shift", [0, 2])
def test_a_block_on_windows_equals_a_swin_layer(shift, need):
    torch, swin = need("torch"), need("transformers.models.swin.modeling_swin")
    config = swin.SwinConfig(window_size=4, attn_implementation="eager")
    theirs = randomised(swin.SwinLayer(config, 12, (8, 8), num_heads=3, shift_size=shift))
    grid = np.random.default_rng(0).normal(size=(2, 8, 8, 12)).astype("float32")
    expected, _ = theirs(torch.tensor(grid).flatten(1, 2), (8, 8))

    ours = SwinWindows(3, 48, window=4, shift=shift)
    ours.build(grid.shape)
    assign_weights(ours.block, renamed(theirs, NAMES))
    ours.table.assign(theirs.attention.relative_position_bias.relative_position_bias_table.numpy())
    assert_allclose(ours(grid), expected.reshape(grid.shape), atol=1e-4)
