"""A model that was quantized, frozen or otherwise changed is the same once saved or cloned."""

import keras
import numpy as np
import pytest
from five_models import TEXTS, batch, make, tokenizer
from light_models import SmallClassifier

import keras_attn as ka

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not have a `quantize`")


def example(kind, **options):
    """A model with lively weights, its inputs, a layer that takes LoRA, and one with sublayers."""
    if kind == "reinforce":
        keras.utils.set_random_seed(0)  # Not every update of its scores changes a hard choice.
        steps = keras.Input((3, 4))
        dense, hard = keras.layers.Dense(4), ka.HardAttention(estimator="reinforce")
        model = ka.Reinforce(keras.Model(steps, dense(hard(steps, steps))), **options)
        inputs, inner = np.eye(3, 4, dtype="float32")[None], hard
        model(inputs)
    else:
        special = {"subwords": {"subwords": True}, "vectors": {"pretrained_sizes": (6, 268)}}
        name = "document" if kind in special else kind
        options |= {"encoder": None} if kind in special else {}  # An RNN would only take time.
        model, inputs = make(name, **special.get(kind, {}), **options), batch(name)[0]
        dense = model.head if kind in ("document", "vectors") else model.embedding
        inner = model.hierarchy if name == "document" else model.encoder
    random = np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.5, weight.shape) for weight in model.weights])
    return model, inputs, dense, inner


def attention_of(model):
    if isinstance(model, ka.Reinforce):
        return model.model.layers[1]
    names = ("pooling", "hierarchy", "decoder", "attention", "memory")
    return next(getattr(model, name) for name in names if hasattr(model, name))


def form(model):
    weights = [(w.name, w.shape, w.dtype, w.trainable) for w in model.weights]
    return weights, [layer.dtype_policy.name for layer in model.layers]


def assert_copies_are_whole(model, inputs, *paths):
    assert form(keras.models.clone_model(model)) == form(model)
    outputs = model(inputs)
    for path in paths:
        model.save(path)
        loaded = keras.saving.load_model(path)
        assert form(loaded) == form(model)
        np.testing.assert_allclose(loaded(inputs), outputs, atol=1e-4)


@pytest.mark.parametrize("kind", ["transformer", "subwords", "vectors"])
def test_int8_gives_nearly_the_same(kind, tmp_path):
    model, inputs, _, _ = example(kind)
    before = np.asarray(model(inputs))
    model.quantize("int8")
    for layer in (model.embedding, attention_of(model)):
        assert "int8" in [weight.dtype for weight in layer.weights]
    np.testing.assert_allclose(model(inputs), before, atol=0.05 * np.ptp(before))
    assert_copies_are_whole(model, inputs, tmp_path / "model.keras")


@pytest.mark.filterwarnings("ignore:Invalid quantization mode", "ignore:.* only (to )?.int8.")
@pytest.mark.parametrize(
    ("kind", "mode"), [("recurrent", "int4"), ("vectors", "int4"), ("subwords", "float8")]
)
@pytest.mark.slow
def test_other_modes_are_kept(kind, mode, tmp_path):
    model, inputs, _, _ = example(kind)
    before = np.asarray(model(inputs))
    model.quantize(mode)
    np.testing.assert_allclose(model(inputs), before, atol=0.25 * np.ptp(before))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(inputs), model(inputs), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "suffixes"), [("subwords", "keras h5"), ("recurrent", "keras"), ("reinforce", "h5")]
)
def test_lora_and_a_frozen_part_are_kept_in_either_format(kind, suffixes, tmp_path):
    model, inputs, dense, inner = example(kind)
    before = np.asarray(model(inputs))
    for layer in (dense, attention_of(model)):
        layer.enable_lora(2, b_initializer="he_normal")
        before, earlier = np.asarray(model(inputs)), before
        assert np.abs(before - earlier).max() > 1e-4
    inner.trainable = False
    assert not any(weight.trainable for weight in inner.weights)
    assert_copies_are_whole(model, inputs, *(tmp_path / f"model.{x}" for x in suffixes.split()))


@pytest.mark.parametrize("kind", ["text", "recurrent", "vectors", "reinforce"])
def test_a_model_made_frozen_has_nothing_to_train_until_it_is_thawed(kind):
    model = example(kind, trainable=False)[0]
    for frozen in (model, keras.models.clone_model(model)):
        assert not any(weight.trainable for weight in frozen.weights)
    model.trainable = True
    fixed = {"vectors": ["vectors"], "reinforce": ["baseline"]}.get(kind, [])
    assert [weight.name for weight in model.weights if not weight.trainable] == fixed


@pytest.mark.parametrize("name", ["aspect", "transformer"])
def test_a_new_policy_is_as_if_the_model_were_made_with_it(name):
    model, inputs, _, _ = example(name)
    model.dtype_policy = "mixed_bfloat16"
    made = example(name, dtype="mixed_bfloat16")[0]
    assert form(model) == form(made)
    np.testing.assert_array_equal(model(inputs), made(inputs))
    assert form(keras.models.clone_model(model)) == form(made)


def test_what_cannot_work_is_refused_and_changes_nothing():
    model = make("document", encoder=None)
    before = form(model), model.get_config()
    for policy, cure in (("float64", "set_weights"), ("int8_from_float32", "model.quantize")):
        with pytest.raises(ValueError, match=cure):
            model.dtype_policy = policy
    with pytest.raises(ValueError, match='Use "int8"'):
        model.quantize(config=keras.quantizers.GPTQConfig(TEXTS, tokenizer().encode))
    assert (form(model), model.get_config()) == before


def test_saving_as_h5_does_not_lose_the_optimizer_for_later_saves(tmp_path):
    model = make("document", encoder=None)
    model.compile(keras.optimizers.SGD(0.25))
    model.optimizer.build(model.trainable_variables)
    for name in ("model.h5", "model.keras"):
        model.save(tmp_path / name)
        assert keras.saving.load_model(tmp_path / name).optimizer.learning_rate == 0.25


def test_the_graph_of_probabilities_follows_each_change():
    model = SmallClassifier()
    ids = model.encode(TEXTS)[0].to_tensor()
    changes = (
        lambda: model.embedding.enable_lora(1, b_initializer="he_normal"),
        lambda: model.quantize("int8"),
        lambda: setattr(model, "dtype_policy", "mixed_bfloat16"),
    )
    model.probabilities(TEXTS)
    for change in changes:
        change()
        np.testing.assert_allclose(model.probabilities(TEXTS), model(ids), atol=1e-6)
