import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy.special import softmax
from small_models import Script

import keras_attn as ka
from keras_attn import attention_weights
from keras_attn.layers.core.recording import current_record

RANDOM = np.random.default_rng(0)
X, MEMORY, DOCUMENTS = (
    RANDOM.normal(size=shape).astype("float32") for shape in ((2, 3, 4), (2, 5, 4), (2, 3, 5, 4))
)
CALLS = {
    "bahdanau": (lambda: ka.BahdanauAttention(3), (X, MEMORY)),
    "multi": (lambda: ka.MultiDimensionalAttention(2), (X, MEMORY)),
    "cross": (lambda: ka.MultiHeadCrossAttention(2, dropout=0.5), (X, MEMORY)),
    "self": (lambda: ka.MultiHeadSelfAttention(2), (X,)),
    "block": (lambda: ka.TransformerBlock(2, 7), (X,)),
    "cross_block": (lambda: ka.TransformerBlock(2, 7, cross_attention=True), (X, MEMORY)),
    "pooling": (ka.AttentionPooling, (X,)),
    "structured": (lambda: ka.StructuredSelfAttention(3, 2), (X,)),
    "hierarchical": (lambda: ka.HierarchicalAttention(2, encoder=None), (DOCUMENTS,)),
    "episodes": (lambda: ka.RecurrentMemoryAttention(3), (X[:, 0], MEMORY)),
    "decoder": (
        lambda: ka.AttentionDecoder(layers.LSTMCell(3), ka.LuongAttention(), return_state=True),
        (X, MEMORY),
    ),
}


def dot_weights(x):
    return softmax(x @ x.swapaxes(1, 2), axis=-1)


def dot(name="dot"):
    return ka.LuongAttention("dot", name=name)


def assert_same(found, expected):
    keras.tree.assert_same_structure(found, expected)
    for one, other in zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


# One wrapper serves every layer, so only one output and several are also tried with asking.
@pytest.mark.parametrize(
    ("name", "asks"), [*((name, False) for name in CALLS), ("self", True), ("decoder", True)]
)
def test_each_layer_gives_one_entry_and_its_caller_the_usual_result(name, asks):
    make, inputs = CALLS[name]
    layer, results = make(), []

    def run(inputs, it):
        results.append(it(*inputs, return_attention_scores=asks))
        return inputs[0]

    found = attention_weights(Script(run, layer), inputs)
    *outputs, weights = asked = layer(*inputs, return_attention_scores=True)
    assert_same(found, {layer.name: weights})
    assert all(isinstance(weights, np.ndarray) for weights in keras.tree.flatten(found))
    assert_same(results[-1], asked if asks else tuple(outputs) if outputs[1:] else outputs[0])


def test_masks_flow_through_a_sequential_model_that_was_never_built():
    model = keras.Sequential(
        [layers.Embedding(9, 4, mask_zero=True), dot(), ka.AttentionPooling(name="pool")]
    )
    found = attention_weights(model, np.array([[5, 7, 0]]))
    vectors = model.layers[0].get_weights()[0][None, [5, 7]]
    assert list(found) == ["dot", "pool"]
    assert_same(found["dot"], np.pad(dot_weights(vectors), ((0, 0), (0, 1), (0, 1))))
    assert (found["pool"] > 0).tolist() == [[True, True, False]]


def test_nested_and_repeated_layers_keep_their_keys_through_a_file(tmp_path):
    twice, inputs = dot("twice"), keras.Input((3, 4))
    inner = keras.Sequential([keras.Sequential([dot()], name="deep")], name="inner")
    keras.Model(inputs, inner(twice(twice(inputs)))).save(tmp_path / "model.keras")

    once = dot_weights(X) @ X
    again = dot_weights(once) @ once
    expected = {"twice": X, "twice:1": once, "inner/deep/dot": again}
    found = attention_weights(keras.saving.load_model(tmp_path / "model.keras"), X)
    assert list(found) == list(expected)
    assert_same(found, {key: dot_weights(x) for key, x in expected.items()})


def test_a_layer_inside_a_plain_layer_is_found_even_if_called_directly():
    model = keras.Sequential([layers.TimeDistributed(dot(), name="each")])
    keys = ["each/dot", "each/dot:1", "each/dot:2"]
    expected = {key: dot_weights(DOCUMENTS[:, step]) for step, key in enumerate(keys)}
    assert_same(attention_weights(model, DOCUMENTS), expected)


def test_prepare_and_attend_are_heard():
    layer = dot()
    layer.build(X.shape)
    model = Script(lambda x, it: it.attend(x[:, 1], it.prepare(x)), layer)
    assert_same(attention_weights(model, X), {"dot": dot_weights(X)[:, 1]})


def test_a_users_subclass_is_heard_once():
    class Doubling(ka.LuongAttention):
        def call(self, query, value=None, key=None, return_attention_scores=False):
            return {"result": super().call(2 * query)}

    assert_same(attention_weights(Doubling("dot", name="own"), X), {"own": dot_weights(2 * X)})


def test_a_tf_function_that_is_already_traced_hides_nothing():
    layer = dot()
    graph = tf.function(lambda x: layer(x), autograph=False)
    model = Script(lambda x, _: graph(x), layer)
    model(X)
    assert_same(attention_weights(model, X), {"dot": dot_weights(X)})
    assert not tf.config.functions_run_eagerly()


def test_the_model_is_left_as_it_was():
    rnn = layers.GRU(4, stateful=True, return_sequences=True)
    parts = [layers.BatchNormalization(), rnn, ka.MultiHeadSelfAttention(2, dropout=0.5)]
    model = keras.Sequential([keras.Input(batch_shape=X.shape), *parts])
    values, config = [v.numpy() for v in model.variables], model.to_json()
    assert_same(attention_weights(model, X), attention_weights(model, X))
    assert_same([v.numpy() for v in model.variables], values)
    assert model.to_json() == config


def test_no_weights_are_computed_afterwards_even_after_an_error():
    layer = dot()
    with pytest.raises(ZeroDivisionError):
        attention_weights(Script(lambda x, it: (it(x), 1 / 0), layer), X)
    assert current_record() is None


def test_threads_inside_one_model_at_once_hear_only_themselves():
    layer, meeting = dot(), threading.Barrier(3, timeout=30)
    layer.build(X.shape)

    def run(x, it):
        meeting.wait()
        output = it(x)
        meeting.wait()
        return output

    model = Script(run, layer)
    model.build(X.shape)
    with ThreadPoolExecutor(3) as pool:
        listening = [pool.submit(attention_weights, model, x) for x in (X, MEMORY)]
        plain = pool.submit(model, 2 * X)
    assert_same([x.result() for x in listening], [{"dot": dot_weights(x)} for x in (X, MEMORY)])
    assert_same(plain.result(), dot_weights(2 * X) @ (2 * X))


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ("model.keras", X, "load_model"),
        (keras.Sequential([dot()]), ["some text"], r"model\.explain"),
        (keras.Sequential([dot()]), X.tolist(), r"np\.array"),
        (keras.Sequential([layers.Dense(2)]), X, "No attention layer"),
    ],
)
def test_wrong_arguments_are_refused(model, inputs, message):
    with pytest.raises(ValueError, match=message):
        attention_weights(model, inputs)
