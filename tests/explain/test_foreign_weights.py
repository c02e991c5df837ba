"""`attention_weights` on layers that are not ours, and over several batches."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy.special import softmax
from small_models import IDS, KerasBlock, Script, chained, embedding

import keras_attn as ka
from keras_attn import attention_weights

# Keras says this of the projections inside its own `GroupQueryAttention`.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)
X, Y = (np.random.default_rng(n).normal(size=(5, n, 4)).astype("float32") for n in (3, 7))
KERAS = {
    "multi-head": lambda: layers.MultiHeadAttention(2, 3, name="it"),
    "grouped": lambda: layers.GroupQueryAttention(3, 4, 2, name="it"),
    "dot": lambda: layers.Attention(name="it"),
    "additive": lambda: layers.AdditiveAttention(name="it"),
}


def ask(layer, query, value, **options):
    pair = [[query, value]] if isinstance(layer, layers.Attention) else [query, value]
    return layer(*pair, **options)


def dot_weights(x):
    return softmax(x @ x.swapaxes(1, 2), axis=-1)


def dot_model():
    return Script(lambda x, layer: layer([x, x]), KERAS["dot"]())


class Wrapper(keras.Layer):
    """Takes `return_attention_scores`, and answers it with `answer(output, weights)`."""

    def __init__(self, inner, answer):
        super().__init__(name="wrapper")
        self.inner, self.answer = inner, answer

    def build(self, shape):
        pass

    def call(self, x, return_attention_scores=False):
        output, weights = ask(self.inner, x, x, return_attention_scores=True)
        return self.answer(output, weights) if return_attention_scores else output


@pytest.mark.parametrize("name", KERAS)
def test_each_of_keras_layers_is_read_under_its_masks_and_left_as_it_was(name):
    layer, embed, results = KERAS[name](), embedding(), []

    def run(ids, *_, **options):
        results.append(ask(layer, embed(ids), embed(ids[:, ::-1]), **options))
        return results[-1]

    model = Script(run, layer, embed)
    weights = run(IDS, return_attention_scores=True)[1]
    output, state = model(IDS), dict(vars(layer))
    found = attention_weights(model, IDS)
    assert_close(found["it"], weights)
    assert not found["it"][1, ..., :3].any()
    assert_close(results[-1], output)  # At padded queries too, where asking changes it.
    assert vars(layer) == state


def test_a_functional_model_from_a_file_is_read_whole_beside_our_layers(tmp_path):
    inputs = keras.Input((None, 4))
    attended = KERAS["dot"]()([inputs, inputs])
    keras.Model(inputs, ka.LuongAttention("dot", name="ours")(attended)).save(tmp_path / "m.keras")
    found = attention_weights(keras.saving.load_model(tmp_path / "m.keras"), X)
    assert list(found) == ["it", "ours"]
    assert_close(found["ours"], dot_weights(dot_weights(X) @ X))
    assert_close(found["it"], dot_weights(X))


def test_a_tutorials_block_is_read_also_inside_a_traced_function():
    block = KerasBlock(causal=True, name="block")
    block.build(X.shape)
    graph = tf.function(lambda x: block(x), autograph=False)
    model = Script(lambda x, _: graph(x), block)
    model(X)
    expected = block.attention(X, X, use_causal_mask=True, return_attention_scores=True)[1]
    assert_close(attention_weights(model, X)["block/attention"], expected)


def test_a_layer_set_to_flash_attention_is_read():
    layer = layers.MultiHeadAttention(2, 3, flash_attention=True, name="it")
    plain = KERAS["multi-head"]()
    for one in (layer, plain):
        one.build(X.shape, X.shape)
    layer.set_weights(plain.get_weights())
    # TensorFlow has no flash attention, so only a call that asks for the weights can run.
    model = Script(lambda x, it: it(x, x, return_attention_scores=True)[0], layer)
    model.build(X.shape)
    expected = plain(X, X, return_attention_scores=True)[1]
    assert_close(attention_weights(model, X)["it"], expected)


@pytest.mark.parametrize(
    ("inner", "answer", "key"),
    [
        (KERAS["dot"], lambda output, weights: (output, weights), "wrapper"),
        (KERAS["dot"], lambda output, weights: (weights, output), "wrapper/it"),
        (KERAS["dot"], lambda output, weights: {"output": output}, "wrapper/it"),
        (lambda: ka.LuongAttention("dot", name="it"), lambda *both: both, "wrapper/it"),
    ],
)
def test_a_users_layer_is_read_if_it_gives_weights_and_holds_none_of_ours(inner, answer, key):
    found = attention_weights(chained(Wrapper(inner(), answer)), X)
    assert list(found) == [key]
    assert_close(found[key], dot_weights(X))


def test_an_error_in_giving_the_weights_is_not_hidden():
    with pytest.raises(ZeroDivisionError):
        attention_weights(chained(Wrapper(KERAS["dot"](), lambda *both: 1 / 0)), X)


def test_a_subclass_that_hands_on_its_arguments_is_read():
    class Own(layers.MultiHeadAttention):
        def call(self, query, value, key=None, **options):
            return super().call(2 * query, value, key, **options)

    layer = Own(2, 3, name="own")
    found = attention_weights(Script(lambda x, it: it(x, x), layer), X)
    assert_close(found["own"], layer(X, X, return_attention_scores=True)[1])


def test_a_warning_names_each_attention_layer_that_was_not_read():
    class MyAttention(layers.Identity):
        pass

    class AttentionMask(layers.Identity):
        pass

    parts = KERAS["dot"](), MyAttention(name="mine"), AttentionMask(), layers.Attention(name="idle")
    model = Script(lambda x, it, mine, mask, _: it([mask(mine(x)), x]), *parts)
    with pytest.warns(UserWarning, match=r"'mine' \(MyAttention\): the call must.*'idle'") as told:
        assert list(attention_weights(model, X, batch_size=3)) == ["it"]
    assert [("Mask" in str(x.message), x.filename) for x in told] == [(False, __file__)]
    with pytest.raises(ValueError, match="could be read: 'mine'"):
        attention_weights(chained(parts[1]), X)


def test_after_an_error_the_layer_is_as_it_was():
    layer = KERAS["dot"]()
    model = Script(lambda x, it: (it([x, x]), 1 / (len(x) - 1)), layer)
    model(X)
    state = dict(vars(layer))
    with pytest.raises(ZeroDivisionError):
        attention_weights(model, X[:1])
    assert vars(layer) == state


def test_threads_in_one_grouped_layer_hear_only_themselves(monkeypatch):
    layer, meeting = KERAS["grouped"](), threading.Barrier(3, timeout=30)
    model = Script(lambda x, it: it(x, x), layer)
    expected = [layer(x, x, return_attention_scores=True)[1] for x in (X, Y)]
    output, state, met = model(2 * X), dict(vars(layer)), set()
    repeat = tf.repeat

    def meet(*args, **kwargs):
        """All three are inside the layer's call, past where it notes whether it was asked."""
        if threading.get_ident() not in met:
            met.add(threading.get_ident())
            meeting.wait()
        return repeat(*args, **kwargs)

    monkeypatch.setattr(tf, "repeat", meet)
    with ThreadPoolExecutor(3) as pool:
        listening = [pool.submit(attention_weights, model, x) for x in (X, Y)]
        plain = pool.submit(model, 2 * X)
    for future, weights in zip(listening, expected, strict=True):
        assert_close(future.result()["it"], weights)
    assert_close(plain.result(), output)
    assert (len(met), vars(layer)) == (3, state)


class Pairs(keras.utils.PyDataset):
    num_batches = 3

    def __getitem__(self, index):
        return X[2 * index : 2 * index + 2], np.zeros(2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (X, 2),
        lambda: (tf.data.Dataset.from_tensor_slices((X, Y)).batch(2), None),
        lambda: (Pairs(), None),
        lambda: ((X[start : start + 2] for start in (0, 2, 4)), None),
    ],
)
def test_batches_and_datasets_give_a_row_for_each_row(make):
    sizes, layer = [], KERAS["dot"]()
    layer.build([X.shape] * 2)
    model = Script(lambda x, it: sizes.append(len(x)) or it([x, x]), layer)
    model.build(X.shape)
    assert_close(attention_weights(model, *make())["it"], dot_weights(X))
    assert sizes == [2, 2, 1]


def test_batches_of_different_lengths_are_padded_with_zeros():
    model = Script(lambda x, it: [it([x, x]) for _ in range(1 + (x.shape[1] > 3))], KERAS["dot"]())
    found = attention_weights(model, iter([X[:2], Y]))
    short = np.pad(dot_weights(X[:2]), ((0, 0), (0, 4), (0, 4)))
    assert_close(found["it"], np.concatenate([short, dot_weights(Y)]))
    assert_close(found["it:1"], np.concatenate([0 * short, dot_weights(Y)]))


def test_a_slice_of_a_tensor_keeps_its_mask():
    found = attention_weights(dot_model(), embedding()(IDS), batch_size=1)
    assert (found["it"][:, 0] > 0).tolist() == (IDS > 0).tolist()


@pytest.mark.parametrize(
    ("make", "batch_size", "message"),
    [
        (lambda: X, 0, "`batch_size` must be an integer"),
        (lambda: [X, Y[:2]], 2, "same number of rows"),
        (Pairs, 2, "leave out `batch_size`"),
        (lambda: iter([]), None, "is empty"),
        (lambda: tf.data.Dataset.from_tensors(X).repeat(), None, "never ends"),
    ],
)
def test_wrong_batches_are_refused(make, batch_size, message):
    with pytest.raises(ValueError, match=message):
        attention_weights(dot_model(), make(), batch_size)
