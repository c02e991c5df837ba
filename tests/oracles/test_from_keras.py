"""Against Keras's own attention layers."""

import keras
import numpy as np
import pytest
from keras.layers import GroupQueryAttention, MultiHeadAttention
from numpy.testing import assert_allclose

from keras_attn import (
    BahdanauAttention,
    LuongAttention,
    MultiHeadCrossAttention,
    MultiHeadSelfAttention,
    assign_weights,
    named_weights,
)

MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1]], bool)
SOURCES = {
    "wide values": lambda: MultiHeadAttention(2, 3, value_dim=4),
    "narrow values, no bias": lambda: MultiHeadAttention(2, 4, value_dim=3, use_bias=False),
    "defaults spelled out": lambda: MultiHeadAttention(2, 3, output_shape=7, attention_axes=1),
    "gate and output width": lambda: MultiHeadAttention(2, 3, 4, use_gate=True, output_shape=5),
    "grouped with a gate": lambda: GroupQueryAttention(3, 6, 2, use_gate=True),
    "one key head, no bias": lambda: GroupQueryAttention(3, 4, 1, use_bias=False),
}
both = pytest.mark.parametrize("kind", [MultiHeadSelfAttention, MultiHeadCrossAttention])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def randomised(layer):
    """Biases start at zero, which would hide a mix-up among them."""
    random = np.random.default_rng(0)
    layer.set_weights([random.normal(0, 0.4, x.shape) for x in layer.get_weights()])
    return layer


def trained(layer, *shapes):
    layer.build(*(shapes or [(None, None, 7)] * 2))
    return randomised(layer)


def assert_same_where_real(found, expected, mask):
    assert_allclose(np.asarray(found[0])[mask], np.asarray(expected[0])[mask], atol=1e-5)
    weights, wanted = (np.asarray(pair[1]).swapaxes(1, 2)[mask] for pair in (found, expected))
    assert_allclose(weights, wanted, atol=1e-5)


@pytest.mark.parametrize("name", [*SOURCES, "window"])
def test_self_attention_gives_the_same_outputs_and_weights(name):
    source = trained(SOURCES.get(name, lambda: MultiHeadAttention(2, 3, sliding_window=2))())
    x, causal = normal(3, 5, 7), name in ("wide values", "grouped with a gate")
    options = {"use_causal_mask": causal, "return_attention_scores": True}
    layer = MultiHeadSelfAttention.from_keras(source)
    found = layer(x, mask=MASK, **options)
    assert_same_where_real(found, source(x, x, value_mask=MASK, **options), MASK)
    assert layer.count_params() == source.count_params()


@pytest.mark.parametrize("name", SOURCES)
def test_cross_attention_gives_the_same_outputs_and_weights(name):
    inputs = normal(3, 4, 7), normal(3, 5, 11), normal(3, 5, 13)
    source = trained(SOURCES[name](), *(x.shape for x in inputs))
    pairs = (normal(3, 4, 5) > 0) | (np.arange(5) == 2)
    options = {"value_mask": MASK, "attention_mask": pairs, "return_attention_scores": True}
    found = MultiHeadCrossAttention.from_keras(source)(*inputs, **options)
    assert_same_where_real(found, source(*inputs, **options), np.ones((3, 4), bool))


def test_a_grid_gives_the_same_outputs_and_weights():
    x = normal(3, 2, 5, 7)
    source = trained(MultiHeadAttention(2, 3), x.shape, x.shape)
    output, weights = MultiHeadSelfAttention.from_keras(source)(x, return_attention_scores=True)
    expected, expected_weights = source(x, x, return_attention_scores=True)
    assert_allclose(output, expected, atol=1e-5)
    assert_allclose(weights, np.reshape(expected_weights, (3, 2, 10, 10)), atol=1e-5)


@both
def test_a_lora_update_is_merged_and_lora_stays_on(kind):
    source, x = trained(MultiHeadAttention(2, 3, trainable=False)), normal(3, 5, 7)
    source.query_dense.trainable = True
    source.query_dense.enable_lora(2, lora_alpha=6)
    layer = kind.from_keras(randomised(source))
    assert_allclose(layer(x), source(x, x), atol=1e-4)
    assert (layer.lora_rank, layer.lora_alpha) == (2, 6)
    assert {w.name.rpartition("_")[2] for w in layer.trainable_weights} == {"a", "b", "bias"}
    assert not kind.from_keras(source, lora_rank=None).lora_enabled


@pytest.mark.parametrize(
    ("kind", "use_bias"), [(MultiHeadSelfAttention, True), (MultiHeadCrossAttention, False)]
)
def test_int8_keeps_its_integers(kind, use_bias):
    source, x = trained(MultiHeadAttention(2, 3, use_bias=use_bias)), normal(3, 5, 7)
    expected = source(x, x)
    for name in ("query", "key", "value", "output"):
        getattr(source, f"{name}_dense").quantize("int8")
    layer = kind.from_keras(source)
    assert np.array_equal(layer.output_kernel, np.reshape(source.output_dense.kernel, (6, 7)))
    assert (layer.output_kernel.dtype, layer.count_params()) == ("int8", source.count_params())
    assert_allclose(layer(x), expected, atol=0.03)


@both
def test_regularizers_and_constraints_go_on_working(kind):
    rules = {"kernel_regularizer": "l2", "bias_regularizer": "l1", "kernel_constraint": "non_neg"}
    source = trained(MultiHeadAttention(2, 3, kernel_initializer="he_normal", **rules))
    layer = kind.from_keras(source)
    assert_allclose(sum(layer.losses), sum(source.losses), rtol=1e-5)
    assert isinstance(layer.output_kernel.constraint, keras.constraints.NonNeg)
    assert isinstance(layer.kernel_initializer, keras.initializers.HeNormal)


@both
def test_settings_carry_over_and_options_replace_them(kind):
    settings = {"dropout": 0.25, "seed": 5, "name": "mine", "trainable": False}
    source = trained(MultiHeadAttention(2, 3, dtype="mixed_float16", **settings))
    layer = kind.from_keras(source)
    assert layer.built
    assert settings.items() <= layer.get_config().items()
    assert (layer.dtype_policy.name, layer.trainable_weights) == ("mixed_float16", [])
    layer = kind.from_keras(source, name="other", jit_compile=False)
    assert (layer.name, layer.jit_compile) == ("other", False)


def test_float64_loses_no_digits():
    source = trained(MultiHeadAttention(2, 3, value_dim=4, dtype="float64"))
    kernel = MultiHeadCrossAttention.from_keras(source).value_kernel.numpy()
    assert np.array_equal(kernel, source.value_dense.kernel.numpy().reshape(7, 8))


def test_a_whole_model_converts_saves_and_trains_on(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(9, 7, mask_zero=True)(ids)
    x = MultiHeadAttention(2, 3, value_dim=4, name="attention")(x, x, use_causal_mask=True)
    old = randomised(keras.Model(ids, keras.layers.GlobalAveragePooling1D()(x)))

    def convert(layer):
        return MultiHeadCrossAttention.from_keras(layer) if layer.name == "attention" else layer

    keras.models.clone_model(old, clone_function=convert).save(tmp_path / "new.keras")
    new, batch = keras.saving.load_model(tmp_path / "new.keras"), MASK * np.arange(1, 6)
    assert_allclose(new(batch), old(batch), atol=1e-5)

    before = named_weights(new)["attention/key_kernel"].numpy()
    new.compile("sgd", "mse", run_eagerly=True)
    new.train_on_batch(batch, normal(3, 7))
    moved = named_weights(new)["attention/key_kernel"].numpy() != before
    assert moved.any(axis=0).tolist() == [True] * 6


@pytest.mark.parametrize(
    "option",
    [
        {"output_shape": (7, 1)},
        {"sliding_window": 1},
        {"activity_regularizer": "l2"},
        {"kernel_constraint": keras.constraints.MaxNorm(axis=2)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_cannot_be_carried_over_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"cannot carry over {next(iter(option))}"):
        MultiHeadSelfAttention.from_keras(trained(MultiHeadAttention(2, 3, **option)))


def test_other_layers_and_shapes_are_refused():
    class Mine(MultiHeadAttention):
        pass

    quantized, grid = trained(MultiHeadAttention(2, 3)), [(None, 4, 4, 7)] * 2
    quantized.query_dense.quantize("float8")
    for source, message in [
        (MultiHeadAttention(2, 3), "not built"),
        (keras.layers.Attention(), "Received: a Attention"),
        (trained(Mine(2, 3)), "no subclass"),
        (quantized, "quantization_mode='float8'"),
        (trained(MultiHeadAttention(2, 3, attention_axes=1), *grid), "rank 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            MultiHeadCrossAttention.from_keras(source)


def test_each_layer_points_to_the_other_where_that_one_fits():
    cross = trained(MultiHeadAttention(2, 3), (None, None, 7), (None, None, 5))
    with pytest.raises(ValueError, match=r"MultiHeadCrossAttention\.from_keras"):
        MultiHeadSelfAttention.from_keras(cross)
    with pytest.raises(ValueError, match=r"sliding_window=3.*MultiHeadSelfAttention\.from_keras"):
        MultiHeadCrossAttention.from_keras(trained(MultiHeadAttention(2, 3, sliding_window=3)))
    with pytest.raises(ValueError, match=r"attention_axes.*MultiHeadSelfAttention\.from_keras"):
        MultiHeadCrossAttention.from_keras(trained(MultiHeadAttention(2, 3), *[(1, 4, 4, 7)] * 2))


def test_the_differences_that_the_manual_lists():
    source, query, value = trained(MultiHeadAttention(2, 3)), normal(3, 1, 7), normal(3, 5, 7)
    layer = MultiHeadCrossAttention.from_keras(source)
    for masks in ({"query_mask": np.zeros((3, 1), bool)}, {"value_mask": np.zeros((3, 5), bool)}):
        assert np.all(source(query, value, **masks))
        assert not np.any(layer(query, value, **masks))

    causal = {"use_causal_mask": True, "return_attention_scores": True}
    assert_allclose(source(query, value, **causal)[0], layer(query, value[:, :1]), atol=1e-5)
    assert_allclose(layer(query, value, **causal)[0], source(query, value), atol=1e-5)

    holed, x = np.array([[1, 0, 1, 1, 1]] * 3, bool), normal(3, 5, 7)
    source = trained(MultiHeadAttention(2, 3, sliding_window=2))
    _, theirs = source(x, x, value_mask=holed, return_attention_scores=True)
    _, ours = MultiHeadSelfAttention.from_keras(source)(x, mask=holed, return_attention_scores=True)
    assert np.flatnonzero(theirs[0, 0, 0]).tolist() == [0]
    assert np.flatnonzero(ours[0, 0, 0]).tolist() == [0, 2]


@pytest.mark.parametrize("mode", ["dot", "concat"])
def test_the_manuals_recipes_for_a_scaled_keras_attention(mode):
    query, value, masks = normal(3, 5, 7), normal(3, 5, 7)[::-1].copy(), [MASK, MASK[::-1].copy()]
    source = trained(keras.layers.Attention(True, mode), [query.shape, value.shape])
    scaled = source.scale.numpy() * np.eye(7)
    layer, weights = LuongAttention("general"), {"kernel": scaled[None]}
    if mode == "concat":
        layer = BahdanauAttention(7)
        weights = {"query_kernel": scaled, "key_kernel": scaled, "bias": np.zeros(7)}
        weights["output_kernel"] = np.full((7, 1), source.concat_score_weight.numpy())
    layer.build(query.shape, value.shape)
    assign_weights(layer, {f"score/{name}": x for name, x in weights.items()})
    found = layer(query, value, query_mask=masks[0], value_mask=masks[1])
    assert_allclose(found, source([query, value], mask=masks), atol=1e-5)
