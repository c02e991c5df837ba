"""`attribute` beside Captum, on the same Keras model, which PyTorch's backend makes a module."""

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose

import keras_attn as ka

pytestmark = pytest.mark.skipif(keras.backend.backend() != "torch", reason="Captum needs PyTorch.")


def classifier(*first):
    keras.utils.set_random_seed(0)
    head = layers.Dense(3, "softmax")
    return keras.Sequential([*first, ka.TransformerBlock(2, 8), ka.AttentionPooling(), head])


@pytest.mark.parametrize("method", ["integrated_gradients", "occlusion", "gradient_input"])
def test_a_series_has_captums_scores(need, method):
    captum, torch = need("captum.attr"), need("torch")
    model = classifier(keras.Input((5, 3)), layers.Dense(8, bias_initializer="random_uniform"))
    model.layers[0].bias.assign(np.arange(8) / 4)
    x = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")
    peer = {
        "integrated_gradients": captum.IntegratedGradients,
        "occlusion": captum.FeatureAblation,
        "gradient_input": captum.InputXGradient,
    }[method](model)
    options = {"n_steps": 300} if method == "integrated_gradients" else {}
    expected = peer.attribute(torch.tensor(x, requires_grad=True), target=1, **options).detach()
    found = ka.attribute(model, x, target=1, baseline=0, method=method)
    assert_allclose(found, expected, atol=float(abs(expected).max()) * (0.03 if options else 1e-4))


def test_padded_ids_have_captums_scores_at_the_embedding(need):
    captum, torch = need("captum.attr"), need("torch")
    embedding = layers.Embedding(9, 8, keras.initializers.RandomNormal(0, 0.5, 0), mask_zero=True)
    model = classifier(keras.Input((None,), dtype="int32"), embedding, ka.PositionalEncoding())
    ids = np.array([[3, 1, 4, 8, 0, 0]])

    def after_embedding(x):
        for layer in model.layers[1:-1]:
            x = layer(x, mask=np.repeat(ids > 0, len(x), axis=0))
        return model.layers[-1](x)

    vectors = torch.tensor(embedding.get_weights()[0][ids])
    expected = captum.IntegratedGradients(after_embedding).attribute(vectors, target=2, n_steps=300)
    expected = expected.detach().sum(-1)
    assert_allclose(ka.attribute(model, ids, target=2), expected, atol=0.03 * abs(expected).max())
