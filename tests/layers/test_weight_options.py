"""What every layer with weights takes as `Dense` does: its options, LoRA and int8."""

import warnings

import keras
import numpy as np
import pytest
from harness import arrays, assert_all_close, assert_close, built, normal
from layer_cases import CASES, class_of, each

import keras_attn as ka
from keras_attn.testing.keras_rules import in_a_model, reloaded

GRUCell = keras.layers.GRUCell
X, MEMORY = normal(2, 3, 6), normal(2, 5, 6)
LAYERS = {
    "bahdanau": (lambda **x: ka.BahdanauAttention(4, gate=True, **x), X, MEMORY),
    "luong": (lambda **x: ka.LuongAttention("mlp", units=4, **x), X, MEMORY),
    "local": (lambda **x: ka.LocalAttention(2, mode="predictive", **x), X, MEMORY),
    "hard": (ka.HardAttention, X, MEMORY),
    "multi_dimensional": (lambda **x: ka.MultiDimensionalAttention(3, **x), X, MEMORY),
    "cross": (lambda **x: ka.MultiHeadCrossAttention(2, use_gate=True, **x), X, MEMORY),
    "self": (lambda **x: ka.MultiHeadSelfAttention(2, **x), X),
    "block": (lambda **x: ka.TransformerBlock(2, 4, cross_attention=True, **x), X, MEMORY),
    "stack": (lambda **x: ka.TransformerStack(1, 2, 4, norm_first=True, gated=True, **x), X),
    "pooling": (ka.AttentionPooling, X),
    "structured": (lambda **x: ka.StructuredSelfAttention(4, 2, penalty=0, **x), X),
    "encoder": (lambda **x: ka.BidirectionalEncoder(2, **x), X),
    "hierarchical": (lambda **x: ka.HierarchicalAttention(2, **x), normal(2, 2, 2, 6)),
    "memory": (lambda **x: ka.RecurrentMemoryAttention(4, episodes=2, **x), X[:, 0], MEMORY),
    "decoder": (lambda **x: ka.AttentionDecoder(GRUCell(4), ka.LuongAttention(), **x), X, MEMORY),
    "positions": (lambda **x: ka.PositionalEncoding(learned=True, max_length=3, **x), X),
    "squeeze": (ka.SqueezeExcitation, X),
    "cbam": (ka.CBAM, X),
    "skip_gate": (lambda **x: ka.AttentionGate(4, **x), X, MEMORY),
    "tokens": (ka.LearnedTokens, X),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def make(name, **options):
    kind, *inputs = LAYERS[name]
    layer = kind(**options)
    layer.build(*(x.shape for x in inputs))
    return layer


def kernels_and_biases(layer):
    """A norm's weights are neither, as in Keras."""
    own = [w for w in layer.weights if w.name not in ("gamma", "beta")]
    return [w for w in own if "bias" not in w.name], [w for w in own if "bias" in w.name]


def quantize(model):
    with warnings.catch_warnings(action="ignore"):  # Keras names each layer that stays as it is.
        model.quantize("int8")


def test_the_table_holds_every_layer_of_the_contract():
    assert {type(kind()) for kind, *_ in LAYERS.values()} == set(map(class_of, CASES.values()))


@every_layer
def test_the_options_reach_every_kernel_and_bias_and_a_config(name):
    layer = make(
        name,
        kernel_initializer=keras.initializers.Constant(2.0),
        bias_initializer=keras.initializers.Constant(3.0),
        kernel_regularizer=keras.regularizers.L2(0.5),
        bias_regularizer=keras.regularizers.L1(10.0),
        kernel_constraint="non_neg",
        bias_constraint="unit_norm",
    )
    copy = type(layer).from_config(layer.get_config())
    copy.build(*(x.shape for x in LAYERS[name][1:]))
    for kernels, biases in map(kernels_and_biases, (layer, copy)):
        assert all((np.asarray(arrays(w)) == 2).all() for w in kernels)
        assert all(
            (np.asarray(arrays(w)) == 3).any() for w in biases
        )  # An LSTM's gate starts at 1.
        assert {type(w.constraint) for w in kernels} == {keras.constraints.NonNeg}
        assert {type(w.constraint) for w in biases} <= {keras.constraints.UnitNorm}
    expected = 2 * sum(x.size for x in arrays(kernels)) + 10 * sum(x.sum() for x in arrays(biases))
    assert_close(sum(layer.losses), expected)


@every_layer
def test_without_biases_a_layer_equals_one_whose_biases_are_zero(name):
    plain, bare = make(name, bias_initializer="zeros"), make(name, use_bias=False)
    assert not [w.path for w in bare.weights if "bias" in w.name or w.name == "beta"]
    zeros = {key: np.zeros(w.shape) for key, w in ka.named_weights(plain).items()}
    rest = [key for key in zeros if "bias" not in key and "beta" not in key]
    ka.assign_weights(plain, zeros | dict(zip(rest, bare.weights, strict=True)))
    assert_close(bare(*LAYERS[name][1:]), plain(*LAYERS[name][1:]))


def test_one_initializer_gives_each_kernel_its_own_numbers():
    layer = ka.TransformerStack(2, 2, 4, kernel_initializer=keras.initializers.HeNormal())
    layer.build(X.shape)
    kernels, _ = kernels_and_biases(layer)
    assert len({x.tobytes() for x in arrays(kernels)}) == len(kernels)


def test_fit_obeys_a_regularizer_and_a_constraint():
    layer = ka.AttentionPooling(kernel_regularizer="l2", kernel_constraint="non_neg")
    model = keras.Sequential([keras.Input((3, 6)), layer])
    model.compile("sgd", "mse", run_eagerly=True)
    penalty = 0.01 * sum((x**2).sum() for x in arrays([layer.kernel, layer.queries]))
    assert model.train_on_batch(X, arrays(model(X))[0]) == pytest.approx(penalty, rel=1e-4)
    assert arrays(layer.kernel)[0].min() == 0


@each(CASES, "multi_bilinear", "stack_of_one")
def test_lora_starts_as_it_was_and_comes_back_from_a_file(case):
    (layer, model), batch = in_a_model(case), keras.tree.flatten(case.batch())
    before = arrays(model(batch))
    layer.enable_lora(2, lora_alpha=4)
    assert_all_close(model(batch), before)
    for weight in (w for w in layer.trainable_weights if w.name.endswith("_b")):
        weight.assign(0.1 * normal(*weight.shape))
    after = arrays(model(batch))
    assert not np.allclose(after[0], before[0], atol=1e-3)

    loaded = reloaded(model)
    assert_all_close(loaded(batch), after)
    assert [(w.name, w.trainable) for w in loaded.weights] == [
        (w.name, w.trainable) for w in model.weights
    ]


def test_lora_learns_an_update_of_low_rank_and_its_weights_fit_a_plain_layer(tmp_path):
    model, plain = (keras.Sequential([keras.Input((3, 6)), make("self")]) for _ in range(2))
    (layer,), path = model.layers, tmp_path / "lora.weights.h5"
    (kernel,) = arrays(layer.qkv_kernel)
    layer.enable_lora(2, lora_alpha=6)
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    for _ in range(2):
        model.train_on_batch(X, -X)
    assert np.array_equal(arrays(layer.qkv_kernel)[0], kernel)

    model.save_weights(path)
    plain.load_weights(path)
    first, second = arrays([layer.lora.qkv_kernel_a, layer.lora.qkv_kernel_b])
    assert second.any()
    assert_close(plain.layers[0].qkv_kernel, kernel + 6 / 2 * first @ second)
    assert_close(plain(X), model(X))


@pytest.fixture
def adapted():
    """A model with LoRA on a layer of ours and on two of Keras's."""
    model = ka.TextClassifier(ka.Tokenizer.train(["a b"]), ["x", "y"], width=4, units=2)
    for layer in (model.embedding, model.pooling, model.head):
        layer.enable_lora(2)
    return model


def test_thawing_leaves_the_kernels_under_lora_frozen(adapted):
    for part in (adapted, adapted.pooling):
        part.trainable = False
        part.trainable = True
        frozen = [weight.name for weight in adapted.weights if not weight.trainable]
        assert sorted(frozen) == ["embeddings", "kernel", "kernel"]


def test_all_adapters_go_on_learning_after_loading(adapted):
    loaded = reloaded(adapted)
    loaded.compile("sgd", run_eagerly=True)
    loaded.train_on_batch(np.array([[5, 6]]), np.array([1]))
    seconds = [weight for weight in loaded.weights if weight.name.endswith("_b")]
    assert [x.any() for x in arrays(seconds)] == [True] * 3


@each(CASES, "own_score", "multi_bilinear", slow=["luong_lstm_local"])
def test_int8_gives_nearly_the_same_and_comes_back_from_a_file(case):
    assert case.check("quantizing") == ["quantizing"]


def test_int8_makes_a_block_over_three_times_smaller_and_lora_still_trains(tmp_path):
    model, x = (
        keras.Sequential([keras.Input((3, 128), 2), ka.TransformerBlock(4, 512)]),
        normal(2, 3, 128),
    )
    model.save(tmp_path / "float.keras")
    before = model(x)
    quantize(model)
    model.save(tmp_path / "int8.keras")
    assert (tmp_path / "float.keras").stat().st_size > 3 * (tmp_path / "int8.keras").stat().st_size
    assert_close(model(x), before, 0.03)

    model.layers[0].enable_lora(2)
    model.compile(keras.optimizers.SGD(0.5), "mse", run_eagerly=True)
    for _ in range(2):
        model.train_on_batch(x, -x)
    assert not np.allclose(*arrays([model(x), before]), atol=0.1)
    assert_close(reloaded(model)(x), model(x), 0.05)  # The sum is rounded to int8 again.


def test_a_decoders_loop_and_its_steps_use_lora():
    decoder = make("decoder", style="luong")
    before = decoder(X, MEMORY)[:, 0]
    decoder.enable_lora(2, b_initializer="ones")
    y, _ = decoder.step(X[:, 0], decoder.initial_state(2), decoder.prepare(MEMORY))
    assert_close(y, decoder(X, MEMORY)[:, 0])
    assert not np.allclose(y, before, atol=0.01)


def test_steps_from_a_cache_use_lora_and_int8():
    stack = built(ka.TransformerStack(1, 2, 4, causal=True), X)
    stack.quantize("int8")
    stack.enable_lora(2, b_initializer="ones")
    y, _ = stack.step(X[:, 0], stack.init_cache(2, 3), 0)
    assert_close(y, stack(X)[:, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: ka.AttentionPooling().enable_lora(2), "not built"),
        (lambda: make("self").enable_lora(0), "`rank`"),
        (lambda: make("self", lora_rank=2).enable_lora(2), "LoRA already"),
        (lambda: make("encoder").enable_lora(2), "no kernel"),
        (lambda: make("block", kernel_constraint="non_neg").enable_lora(2), "`kernel_constraint`"),
        (lambda: make("self").quantize("int4"), "only to 'int8'"),
        (lambda: make("self", use_bias="no"), "`use_bias`"),
    ],
)
def test_what_cannot_work_is_refused(change, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        change()
