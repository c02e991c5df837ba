"""A ViT, a Swin block and gates of our layers, against `transformers` and PyTorch."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from torch_weights import of_blocks, randomised, renamed

import keras_attn as ka
from keras_attn import PositionalEncoding, TransformerStack, assign_weights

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

    images, first = keras.Input((*[config.image_size] * 2, config.num_channels)), ka.LearnedTokens()
    model = keras.Model(images, stack(positions(first(patches(images)))))

    assign_weights(first, {"tokens": embeddings.cls_token[0]})
    projection = embeddings.patch_embeddings.projection
    patches.set_weights([projection.weight.permute(2, 3, 1, 0).numpy(), projection.bias.numpy()])
    assign_weights(positions, {"table": embeddings.position_embeddings[0]})
    norm = {"norm/gamma": theirs.layernorm.weight, "norm/beta": theirs.layernorm.bias}
    assign_weights(stack, of_blocks(theirs.layers, NAMES) | norm)
    return model


def test_a_stack_equals_a_vit(need):
    torch, transformers = need("torch"), need("transformers")
    sizes = {"hidden_size": 12, "intermediate_size": 17, "image_size": 12, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=3, **sizes)
    theirs = randomised(transformers.ViTModel(config, add_pooling_layer=False))
    images = np.random.default_rng(0).normal(size=(2, 12, 12, 3)).astype("float32")
    expected = theirs(torch.tensor(images).permute(0, 3, 1, 2)).last_hidden_state
    assert_allclose(vit(theirs)(images), expected, atol=1e-4)


@pytest.mark.parametrize("shift", [0, 2])
def test_a_block_with_tiles_equals_a_swin_layer(shift, need):
    torch, swin = need("torch"), need("transformers.models.swin.modeling_swin")
    config = swin.SwinConfig(window_size=4, attn_implementation="eager")
    theirs = randomised(swin.SwinLayer(config, 12, (8, 8), num_heads=3, shift_size=shift))
    grid = np.random.default_rng(0).normal(size=(2, 8, 8, 12)).astype("float32")
    expected, _ = theirs(torch.tensor(grid).flatten(1, 2), (8, 8))

    own = {"pattern": ka.patterns.Tiles(4, shift), "position_bias": ka.RelativePositionBias(3)}
    ours = ka.TransformerBlock(3, 48, activation="gelu", norm_first=True, **own)
    ours.build(grid.shape)
    table = "attention.relative_position_bias.relative_position_bias_table"
    (name,) = (name for name in ka.named_weights(ours) if name.endswith("table"))
    assign_weights(ours, renamed(theirs, NAMES) | {name: theirs.get_parameter(table)})
    assert_allclose(ours(grid), expected.reshape(grid.shape), atol=1e-4)


def test_squeeze_excitation_equals_regnets(need):
    torch, regnet = need("torch"), need("transformers.models.regnet.modeling_regnet")
    theirs, ours = randomised(regnet.RegNetSELayer(12, 3)), ka.SqueezeExcitation(4)
    images = np.random.default_rng(0).normal(size=(2, 5, 7, 12)).astype("float32")
    ours.build(images.shape)
    ours.set_weights([x.numpy().squeeze().T for x in theirs.parameters()])
    expected = theirs(torch.tensor(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    assert_allclose(ours(images), expected, atol=1e-5)


def test_an_attention_gate_resizes_its_signal_as_pytorch_does(need):
    torch, gate = need("torch"), ka.AttentionGate(1, use_bias=False)
    skip, signal = np.ones((2, 4, 5, 7, 1), "float32"), torch.rand(2, 1, 2, 3, 3)
    gate.build(skip.shape, (2, 2, 3, 3, 1))
    gate.set_weights([np.full((1, 1), x) for x in (0, 1, 1)])
    expected = torch.nn.functional.interpolate(signal, (4, 5, 7), mode="trilinear").sigmoid()
    assert_allclose(gate(skip, signal.numpy()[:, 0, ..., None])[..., 0], expected[:, 0], atol=1e-6)
