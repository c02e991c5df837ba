"""A Llama of our layers, against the one in `transformers`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from torch_weights import of_blocks, randomised

from keras_attn import TransformerStack, assign_weights

NAMES = {
    "self_norm/gamma": "input_layernorm.weight",
    "self_attention/qkv_kernel": " ".join(f"self_attn.{x}_proj.weight" for x in "qkv"),
    "self_attention/output_kernel": "self_attn.o_proj.weight",
    "feed_forward_norm/gamma": "post_attention_layernorm.weight",
    "feed_forward/hidden_kernel": "mlp.gate_proj.weight",
    "feed_forward/linear_kernel": "mlp.up_proj.weight",
    "feed_forward/output_kernel": "mlp.down_proj.weight",
}


def llama(theirs):
    """All of a `LlamaModel` but its embedding."""
    config = theirs.config
    stack = TransformerStack(
        config.num_hidden_layers,
        config.num_attention_heads,
        config.intermediate_size,
        key_dim=config.head_dim,
        num_key_value_heads=config.num_key_value_heads,
        causal=True,
        rotary=True,
        rotary_base=config.rope_parameters["rope_theta"],
        norm_first=True,
        normalization="rms",
        epsilon=config.rms_norm_eps,
        gated=True,
        activation="silu",
        use_bias=False,
    )
    stack.build((None, None, config.hidden_size))
    assign_weights(stack, {**of_blocks(theirs.layers, NAMES), "norm/gamma": theirs.norm.weight})
    return stack


@pytest.fixture(scope="module")
def theirs(need):
    transformers = need("transformers")
    sizes = {"hidden_size": 12, "intermediate_size": 17, "num_hidden_layers": 2, "head_dim": 4}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    rope = {"rope_theta": 50.0, "rope_type": "default"}
    config = transformers.LlamaConfig(vocab_size=11, rope_parameters=rope, **sizes, **heads)
    return randomised(transformers.LlamaModel(config))


def test_a_stack_equals_llama_whole_and_step_by_step(theirs, need):
    torch, stack = need("torch"), llama(theirs)
    ids = torch.tensor([[3, 1, 4, 1, 5, 9, 2], [0, 0, 0, 6, 5, 3, 5]])
    x, mask = theirs.embed_tokens(ids).numpy(), (ids != 0).numpy()
    expected = theirs(ids, attention_mask=ids != 0).last_hidden_state.numpy()
    assert_allclose(np.asarray(stack(x, mask=mask))[mask], expected[mask], atol=1e-4)

    _, cache = stack.step(x[:, :4], stack.init_cache(2, 7), 0, mask=mask[:, :4])
    for index in range(4, 7):
        y, cache = stack.step(x[:, index], cache, index)
        assert_allclose(y, expected[:, index], atol=1e-4)
