"""Looking inside keras-hub's layers and models."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_attn import attention_weights, explain_model

X, MEMORY = (np.random.default_rng(n).normal(size=(2, n, 4)).astype("float32") for n in (3, 5))
MASK = np.array([[1, 1, 1], [1, 1, 0]], bool)


@pytest.fixture(scope="module")
def hub(need):
    return need("keras_hub")


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_encoder_is_read_as_one_layer_and_drawn_without_its_padding(hub, by_hand):
    encoder = hub.layers.TransformerEncoder(6, 2, name="encoder")
    x, mask = keras.Input((3, 4)), keras.Input((3,), dtype="bool")
    output = encoder(x, padding_mask=mask) if by_hand else encoder(keras.layers.Masking()(x))
    model = keras.Model([x, mask] if by_hand else x, output)
    inputs = [X, MASK] if by_hand else X * MASK[..., None]

    alone = encoder(X[1:, :2], return_attention_scores=True)[1][0]
    found = attention_weights(model, inputs)
    assert list(found) == ["encoder"]
    assert_allclose(found["encoder"][1, :, :2, :2], alone, atol=1e-5)
    assert_allclose(explain_model(model, inputs)[1].weights, alone, atol=1e-5)


def test_a_decoder_is_read_through_its_two_attentions(hub):
    x, memory = keras.Input((3, 4)), keras.Input((5, 4))
    model = keras.Model([x, memory], hub.layers.TransformerDecoder(6, 2, name="it")(x, memory))
    item = explain_model(model, [X, MEMORY], query_tokens=[list("xyz")] * 2)[0]
    shapes = {name: weights.shape for name, weights in item.layers.items()}
    assert shapes == {"it/self_attention": (2, 3, 3), "it/cross_attention": (2, 3, 5)}
    assert not np.triu(item.layers["it/self_attention"], 1).any()
    assert item.target_tokens == list("xyz")


def test_a_cache_is_not_taken_for_weights(hub):
    layer = hub.layers.CachedMultiHeadAttention(2, 2, name="it")
    cache = np.ones((2, 2, 5, 2, 2), "float32")  # Equal keys get equal weights.

    class Step(keras.Layer):
        def build(self, shape):
            self.attention = layer
            layer.build(shape, shape)

        def call(self, x):
            return self.attention(x, x, cache=cache)[0]

    assert_allclose(attention_weights(Step(), X)["it"], np.full((2, 2, 3, 5), 0.2), atol=1e-6)


@pytest.mark.parametrize("family", ["ViTBackbone", "DeiTBackbone"])
def test_a_vision_transformer_is_laid_over_its_image(hub, family):
    sizes = {"image_shape": (8, 8, 3), "patch_size": 4, "hidden_dim": 4}
    inner = {"mlp_dim" if family == "ViTBackbone" else "intermediate_dim": 6}
    model = getattr(hub.models, family)(num_layers=2, num_heads=2, **sizes, **inner)
    images = np.random.default_rng(0).random((1, 8, 8, 3)).astype("float32")
    (item,) = explain_model(model, images, images=images)
    by_layer = item._card.views[0]
    expected = [weights[:, 0, -4:].mean(axis=0).reshape(2, 2) for weights in item.layers.values()]
    assert (len(expected), by_layer.captions[-1]) == (2, "rollout")
    assert_allclose(by_layer.weights[:2], expected, atol=1e-6)


def test_attention_that_gives_no_weights_is_named(hub):
    model = hub.models.LlamaBackbone(9, 1, 2, 4, 6, 1)
    inputs = {"token_ids": MASK.astype("int32"), "padding_mask": MASK}
    with pytest.raises(ValueError, match=r"self_attention' \(LlamaAttention\)"):
        attention_weights(model, inputs)
