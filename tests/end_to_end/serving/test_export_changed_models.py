"""A quantized model with LoRA answers from strings, and from its export, as it did in floats."""

import numpy as np
import pytest
import tensorflow as tf
from c_loader import Loader
from exporting import on_linux

import keras_attn as ka

pytestmark = on_linux

TEXTS = ["good food", "the food was bad"]
SMALL = {"width": 8, "units": 4}
VECTORS = {"good": [1, 0.3], "bad": [-1, 0.2]}
MODELS = {
    "document": lambda: ka.DocumentClassifier.for_corpus(TEXTS, [0, 1], vectors=VECTORS, **SMALL),
    "transformer": lambda: ka.TransformerTranslator.for_corpus(
        TEXTS, TEXTS, width=8, ff_dim=4, num_layers=1
    ),
}


@pytest.mark.filterwarnings("ignore:Layer .* does not have a `quantize`")
@pytest.mark.parametrize("name", MODELS)
def test_an_export_of_a_quantized_model(name, tmp_path):
    model, random = MODELS[name](), np.random.default_rng(0)
    getattr(model, "head", model.embedding).enable_lora(1)
    model.set_weights([random.normal(0, 0.5, weight.shape) for weight in model.weights])
    search = {} if hasattr(model, "head") else {"beam_size": 2, "max_length": 1}

    def own_answer():
        if search:
            return model.search(
                model.source_ids(tf.constant(TEXTS))[0].to_tensor(), **search
            ).scores
        return model.probabilities(TEXTS)

    before = own_answer()
    model.quantize("int8")
    with Loader() as loader:
        served = loader.run(ka.export(model, tmp_path, **search), text=TEXTS)
    answer = served["score" if search else "probabilities"]
    np.testing.assert_allclose(answer, own_answer(), atol=1e-4)
    np.testing.assert_allclose(answer, before, rtol=0.05)
    if search:
        assert model.translate(TEXTS, **search) == list(served["translation"])
