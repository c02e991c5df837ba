"""A T5 of our layers, against the one in `transformers`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from torch_weights import of_blocks, randomised

from keras_attn import RelativePositionBias, TransformerStack, assign_weights

SELF = {
    "self_norm/gamma": "layer.0.layer_norm.weight",
    "self_attention/qkv_kernel": " ".join(f"layer.0.SelfAttention.{x}.weight" for x in "qkv"),
    "self_attention/output_kernel": "layer.0.SelfAttention.o.weight",
}
CROSS = {"memory_norm/gamma": "layer.1.layer_norm.weight"} | {
    f"memory_attention/{name}_kernel": f"layer.1.EncDecAttention.{name[0]}.weight"
    for name in ("query", "key", "value", "output")
}


def t5(theirs):
    """All of a `T5Stack`, an encoder or a decoder, but its embedding."""
    config, decoder = theirs.config, theirs.is_decoder
    distances = RelativePositionBias(
        config.relative_attention_max_distance,
        buckets=config.relative_attention_num_buckets,
        bidirectional=not decoder,
        name="distances",
    )
    stack = TransformerStack(
        len(theirs.block),
        config.num_heads,
        config.d_ff,
        key_dim=config.d_kv,
        causal=decoder,
        cross_attention=decoder,
        position_bias=distances,
        scale=1.0,
        norm_first=True,
        normalization="rms",
        epsilon=config.layer_norm_epsilon,
        gated=config.is_gated_act,
        activation="gelu_tanh" if config.is_gated_act else "relu",
        use_bias=False,
    )
    shape = (None, None, config.d_model)
    stack.build(shape, shape if decoder else None)

    last = f"layer.{1 + decoder}"
    dense = {"hidden": "wi_0", "linear": "wi_1"} if config.is_gated_act else {"hidden": "wi"}
    names = SELF | (CROSS if decoder else {})
    names["feed_forward_norm/gamma"] = f"{last}.layer_norm.weight"
    for ours, name in {**dense, "output": "wo"}.items():
        names[f"feed_forward/{ours}_kernel"] = f"{last}.DenseReluDense.{name}.weight"
    weights = {**of_blocks(theirs.block, names), "norm/gamma": theirs.final_layer_norm.weight}
    table = theirs.block[0].layer[0].SelfAttention.relative_attention_bias.weight
    assign_weights(stack, {**weights, "block_0/self_attention/distances/table": table})
    return stack


@pytest.mark.parametrize("feed_forward", ["relu", "gated-gelu"])
def test_two_stacks_equal_t5s_encoder_and_decoder(feed_forward, need):
    torch, transformers = need("torch"), need("transformers")
    sizes = {"d_model": 12, "d_kv": 5, "d_ff": 17, "num_layers": 2, "num_heads": 3}
    buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
    config = transformers.T5Config(
        vocab_size=11, feed_forward_proj=feed_forward, **sizes, **buckets
    )
    theirs = randomised(transformers.T5Model(config))
    random = np.random.default_rng(0)
    source, target = (torch.tensor(random.integers(1, 11, (2, n))) for n in (19, 15))
    source[1, 14:] = 0
    expected = theirs(source, attention_mask=source != 0, decoder_input_ids=target)

    mask, decoder, x = (source != 0).numpy(), t5(theirs.decoder), theirs.shared(target).numpy()
    memory = np.asarray(t5(theirs.encoder)(theirs.shared(source).numpy(), mask=mask))
    assert_allclose(memory[mask], expected.encoder_last_hidden_state[mask], atol=1e-4)
    assert_allclose(decoder(x, memory, memory_mask=mask), expected.last_hidden_state, atol=1e-4)
    _, cache = decoder.step(x[:, :13], decoder.init_cache(2, 15, memory, mask))
    for index in (13, 14):
        y, cache = decoder.step(x[:, index], cache, index)
        assert_allclose(y, expected.last_hidden_state[:, index], atol=1e-4)


@pytest.mark.parametrize("bidirectional", [True, False])
def test_every_distance_falls_in_t5s_bucket(bidirectional, need):
    torch, attention = need("torch"), need("transformers.models.t5.modeling_t5").T5Attention
    distances = np.arange(-300, 301, dtype="int32")
    bias = RelativePositionBias(128, buckets=32, bidirectional=bidirectional)
    bias.build(1)
    bias.table.assign(np.arange(32.0)[:, None])
    expected = attention._relative_position_bucket(torch.tensor(distances), bidirectional, 32, 128)
    assert np.array_equal(bias(distances)[:, 0], expected)
