"""Sparsemax and 1.5-entmax against the `entmax` package, and ALiBi's slopes against BLOOM's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_attn import LuongAttention, MultiHeadSelfAttention
from keras_attn.testing.backends import differentiate


@pytest.mark.parametrize("name", ["sparsemax", "entmax15"])
@pytest.mark.parametrize("spread", [0.1, 1, 30])
def test_weights_and_gradients_equal_the_entmax_packages(name, spread, need):
    torch, align = need("torch"), getattr(need("entmax"), name)
    scores = np.random.default_rng(0).normal(0, spread, (5, 7, 23)).astype("float32")
    scores[0, 0, :4] = scores[0, 0].max()  # A tie.
    theirs = torch.tensor(scores, requires_grad=True)
    expected = align(theirs, dim=-1)
    torch.sin(expected + 1).sum().backward()

    # Against keys and values that are the identity, a query is its scores and reads its weights.
    layer, eye = LuongAttention("dot", alignment=name), np.tile(np.eye(23, dtype="f"), (5, 1, 1))
    (weights,), (gradient,) = differentiate(lambda x: [layer(x[0], eye)], [scores], [])
    assert_allclose(weights, expected.detach(), atol=2e-6)
    assert np.array_equal(np.asarray(weights) == 0, expected == 0)
    assert_allclose(gradient, theirs.grad, atol=5e-6)


@pytest.mark.parametrize("heads", [1, 6, 8, 12])
def test_alibi_has_blooms_slopes(heads, need):
    torch, bloom = need("torch"), need("transformers.models.bloom.modeling_bloom")
    bias = bloom.build_alibi_tensor(torch.ones(1, 5), heads, torch.float32)[:, 0]
    layer = MultiHeadSelfAttention(heads, 2, position_bias="alibi")
    _, weights = layer(np.zeros((1, 5, 3), "float32"), return_attention_scores=True)
    assert_allclose(np.asarray(weights)[0, :, -1], bias.softmax(-1), atol=1e-6)
