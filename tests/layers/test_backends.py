"""What lies beside the contract and must work on any backend: training, decoding, sampling."""

import dataclasses
import importlib.util
import os

import keras
import numpy as np
import pytest
from harness import arrays, assert_close, built, floats, normal
from layer_cases import CASES, LAYERS, each

import keras_attn as ka
from keras_attn.ops.fast import paths
from keras_attn.testing.rules import values

BACKEND = keras.backend.backend()


@pytest.mark.skipif(BACKEND != "jax" or not os.environ.get("CI"), reason="Only for CI's JAX run.")
def test_jax_runs_with_no_tensorflow_installed():
    assert importlib.util.find_spec("tensorflow") is None


@pytest.mark.skipif(BACKEND == "tensorflow", reason="There the text models are fitted instead.")
def test_fit_trains_every_layer():
    """One model, for the sake of one compilation. Each layer has dropout and a loss of its own."""
    keras.utils.set_random_seed(0)
    cases = [case for case in LAYERS.values() if "fit" not in case.skip]
    cases.append(CASES["straight_through"])
    layers, inputs, outputs, data = [case.make(dropout=0.1) for case in cases], [], [], []
    for case, layer in zip(cases, layers, strict=True):
        symbols, batch = case.symbols(), case.batch(np.nan, q=3, k=5)
        inputs += [*symbols[0], *symbols[1].values()]
        data += [*batch[0], *batch[1].values()]
        output = layer(*symbols[0], **symbols[1])[..., :1]
        outputs.append(keras.ops.mean(output, axis=tuple(range(1, len(output.shape)))))
    model = keras.Model(inputs, keras.ops.stack(outputs, axis=1))
    before = [arrays(layer.trainable_weights) for layer in layers]
    model.compile(keras.optimizers.SGD(0.3), "mse")
    target = np.ones((7, len(layers)), "float32")
    losses = model.fit(data, target, epochs=8, shuffle=False, verbose=0).history["loss"]

    assert losses[-1] < 0.9 * losses[0]
    for layer, old in zip(layers, before, strict=True):
        moved = [(x != y).any() for x, y in zip(arrays(layer.trainable_weights), old, strict=True)]
        assert any(moved) or not old, layer


def test_reinforce_learns_to_read_the_key_that_holds_the_answer():
    keras.utils.set_random_seed(0)
    x = normal(256, 4, 2)
    x[..., 0] = np.arange(4) == np.arange(256)[:, None] % 4
    inputs = keras.Input((4, 2))
    layer = ka.HardAttention(estimator="reinforce")
    read = layer(keras.ops.ones_like(inputs[:, 0]), inputs, inputs[..., :1])
    model = ka.Reinforce(keras.Model(inputs, read))
    layer.scorer.kernel.assign(floats([[[-0.5], [-0.5]]]))
    answers = x[x[..., 0] == 1]
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(x, answers, batch_size=64, epochs=3, verbose=0)
    assert_close(model.predict(x, batch_size=256, verbose=0), answers)


def test_samples_follow_the_softmax_and_dropout_its_rate():
    query, value = np.ones((2000, 1), "float32"), np.tile(floats([[np.log(3)], [0]]), (2000, 1, 1))
    (read,) = arrays(ka.HardAttention("dot", seed=0)(query, value, training=True))
    assert (read > 0).mean() == pytest.approx(3 / 4, abs=0.03)
    (read,) = arrays(ka.LuongAttention("dot", dropout=0.2, seed=0)(query, value, training=True))
    assert (read == 0).mean() == pytest.approx(0.2, abs=0.03)
    assert read.max() == pytest.approx(3 / 4 * np.log(3) / 0.8)


@pytest.mark.slow
def test_a_score_of_ones_own_keeps_the_rules_in_blocks(monkeypatch, paths_taken):
    monkeypatch.setattr(paths, "LIMITS", dict.fromkeys(paths.LIMITS, paths.Limits(8, 32, 2)))
    whole, rules = CASES["own_score"], ["padding", "gradients", "mixed_precision"]
    no_weights = {"outputs": whole.outputs[:1], "equations": lambda *x: whole.equations(*x)[:1]}
    assert dataclasses.replace(whole, **no_weights).check(*rules) == rules
    assert "blocks" in paths_taken


@each(CASES, "block_decoder")
def test_steps_from_a_cache_equal_the_equations(case):
    layer, ((x, memory), masks) = case.layer(), case.batch(np.nan)
    (expected, *_), mask = case.expect(layer, [x, memory], masks), masks["inputs_mask"]
    cache = layer.init_cache(len(x), x.shape[1], memory, masks["memory_mask"])
    # JAX would compile every operation again for a piece of another length.
    for index, piece in [(0, 0), (1, 1)] if BACKEND == "jax" else [(0, slice(3)), (3, 3)]:
        y, cache = layer.step(x[:, piece], cache, index, mask=mask[:, piece])
        assert_close(y, expected[:, piece])


@each(CASES, "luong_lstm_local")
def test_a_recurrent_decoders_steps_equal_the_equations(case):
    layer, ((x, memory), masks) = case.layer(), case.batch()
    masks["inputs_mask"][:] = True
    expected = case.expect(layer, [x, memory], masks)[0]
    prepared, state = layer.prepare(memory, masks["memory_mask"]), layer.initial_state(len(x))
    for t in range(3):
        y, state = layer.step(x[:, t], state, prepared, t)
        assert_close(y, expected[:, t])


@pytest.fixture
def tf32(monkeypatch):
    """Products keep ten bits of each factor while the backend's own switch allows, as on a GPU."""
    module = importlib.import_module(BACKEND)
    if BACKEND == "torch":
        module.backends.cuda.matmul.allow_tf32 = True
    is_on = {
        "tensorflow": lambda: module.config.experimental.tensor_float_32_execution_enabled(),
        "jax": lambda: module.config.jax_default_matmul_precision is None,
        "torch": lambda: module.backends.cuda.matmul.allow_tf32,
    }[BACKEND]

    def rounded(x):
        return keras.ops.cast(keras.ops.cast(x, "float16"), "float32") if is_on() else x

    exact = keras.ops.matmul
    monkeypatch.setattr(keras.ops, "matmul", lambda *factors: exact(*map(rounded, factors)))
    yield
    if BACKEND == "torch":
        module.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.usefixtures("tf32")
def test_the_contract_turns_tf32_off_and_back_on():
    assert CASES["general"].check("values") == ["values"]
    with pytest.raises(AssertionError, match="entries are wrong"):
        values(CASES["general"])


def test_a_short_table_of_positions_takes_an_unknown_length():
    """If a layer cannot run without values, Keras on PyTorch passes it 83 real steps."""
    layer = ka.PositionalEncoding(learned=True, max_length=6)
    x, segments = keras.Input((None, 4)), keras.Input((None,), dtype="int32")
    assert layer(x).shape == layer(x, segment_ids=segments).shape == (None, None, 4)


def test_attention_weights_are_read_out_of_a_model():
    layer = built(ka.LuongAttention("dot", name="luong"), normal(1, 2, 1))
    embedding = keras.layers.Embedding(3, 1, mask_zero=True, weights=[floats([[9], [0], [1]])])
    found = ka.attention_weights(keras.Sequential([embedding, layer]), np.array([[1, 2, 0]]))
    share = 1 / (1 + np.e)
    assert_close(found["luong"], [[[1 / 2, 1 / 2, 0], [share, 1 - share, 0], [0, 0, 0]]])


@pytest.mark.skipif(BACKEND == "tensorflow", reason="Text models work here.")
def test_text_models_say_what_they_need():
    if importlib.util.find_spec("tensorflow") is None:
        with pytest.raises(ImportError, match="need TensorFlow, SentencePiece and tensorflow-text"):
            ka.Tokenizer.train(["a b"])
        return
    with pytest.warns(UserWarning, match=f"KERAS_BACKEND=tensorflow.*{BACKEND}"):
        model = ka.TextClassifier(ka.Tokenizer.train(["a b"]), ["x", "y"], width=2, units=2)
    for use in (model.classify, model.explain):
        with pytest.raises(RuntimeError, match=f"KERAS_BACKEND=tensorflow.*{BACKEND}"):
            use(["a"])
