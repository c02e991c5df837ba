"""Against PyTorch's Transformer layers."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_attn import TransformerBlock, assign_weights

WIDTH, HEADS, HIDDEN = 12, 3, 17
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 1, 0]], bool)
MEMORY_MASK = np.array([[0] * 6 + [1], [1] * 7, [1] * 4 + [0] * 3, [0, 1] * 3 + [0]], bool)
LATER = np.triu(np.ones((5, 5), bool), 1)  # In PyTorch's masks, True hides.
X, MEMORY = (np.random.default_rng(n).normal(size=(4, n, WIDTH)).astype("float32") for n in (5, 7))


@pytest.fixture(scope="module")
def torch(need):
    return need("torch")


def pair(torch, kind, activation="relu", causal=False, **options):
    """PyTorch's layer with every weight random, and a block that holds the same."""
    function = torch.nn.GELU("tanh") if activation == "gelu_tanh" else activation
    # It stays in training mode, whose plain arithmetic takes no short cut around padding.
    theirs = kind(WIDTH, HEADS, HIDDEN, 0.0, function, batch_first=True, **options)
    torch.manual_seed(0)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    decoder = kind is torch.nn.TransformerDecoderLayer
    block = TransformerBlock(
        HEADS, HIDDEN, activation=activation, causal=causal, cross_attention=decoder, **options
    )
    block.build(X.shape, MEMORY.shape if decoder else None)
    assign_weights(block, our_names(dict(theirs.named_parameters()), decoder))
    return theirs, block


def our_names(state, decoder):
    linear = {
        "self_attention/qkv": "self_attn.in_proj_",
        "self_attention/output": "self_attn.out_proj.",
        "feed_forward/hidden": "linear1.",
        "feed_forward/output": "linear2.",
    }
    if decoder:
        linear["memory_attention/output"] = "multihead_attn.out_proj."
    weights = {}
    for part, suffix in (("kernel", "weight"), ("bias", "bias")):
        weights |= {f"{ours}_{part}": state[name + suffix].t() for ours, name in linear.items()}
        if decoder:
            thirds = state[f"multihead_attn.in_proj_{suffix}"].chunk(3)
            for name, third in zip(("query", "key", "value"), thirds, strict=True):
                weights[f"memory_attention/{name}_{part}"] = third.t()
    for number, name in enumerate(["self", *["memory"] * decoder, "feed_forward"], 1):
        weights[f"{name}_norm/gamma"] = state[f"norm{number}.weight"]
        weights[f"{name}_norm/beta"] = state[f"norm{number}.bias"]
    return weights


def run(torch, layer, *inputs, **masks):
    masks = {name: torch.tensor(mask) for name, mask in masks.items()}
    return layer(*map(torch.tensor, inputs), **masks).detach().numpy()


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_a_block_equals_the_encoder_layer(torch, norm_first, activation):
    theirs, block = pair(torch, torch.nn.TransformerEncoderLayer, activation, norm_first=norm_first)
    assert_allclose(block(X), run(torch, theirs, X), atol=2e-5)
    expected = run(torch, theirs, X, src_key_padding_mask=~MASK)
    assert_allclose(np.asarray(block(X, mask=MASK))[MASK], expected[MASK], atol=2e-5)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_block_with_a_memory_equals_the_decoder_layer_whole_and_by_steps(torch, norm_first):
    theirs, block = pair(
        torch, torch.nn.TransformerDecoderLayer, causal=True, norm_first=norm_first
    )
    masks = {"tgt_key_padding_mask": ~MASK, "memory_key_padding_mask": ~MEMORY_MASK}
    expected = run(torch, theirs, X, MEMORY, tgt_mask=LATER, **masks)[MASK]
    whole = block(X, MEMORY, mask=MASK, memory_mask=MEMORY_MASK)
    assert_allclose(np.asarray(whole)[MASK], expected, atol=5e-5)

    cache, steps = block.init_cache(4, 5, MEMORY, MEMORY_MASK), []
    for index in range(5):
        y, cache = block.step(X[:, index], cache, index, mask=MASK[:, index])
        steps.append(y)
    assert_allclose(np.stack(steps, axis=1)[MASK], expected, atol=5e-5)


def test_the_tanh_gelu_reloads_by_its_name(torch, tmp_path):
    theirs, block = pair(torch, torch.nn.TransformerEncoderLayer, "gelu_tanh", norm_first=True)
    assert block.get_config()["activation"] == "gelu_tanh"
    keras.Sequential([keras.Input(batch_shape=X.shape), block]).save(tmp_path / "block.keras")
    loaded = keras.saving.load_model(tmp_path / "block.keras")
    assert_allclose(loaded(X), run(torch, theirs, X), atol=2e-5)
