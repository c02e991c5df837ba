"""For each view, an untrained model of Keras's own layers and one of ours, with its arguments."""

import functools

import keras
import numpy as np
from keras import layers

import keras_attn as ka

WORDS = ["the", "food", "was", "good", "but", "<b>slow</b>", "das", "Essen", "war", "gut"]
IDS = np.array([[1, 2, 3, 4, 5, 6], [2, 3, 4, 0, 0, 0]])
TARGETS = np.array([[7, 8, 9, 10], [8, 10, 0, 0]])
DOCUMENTS = np.array([[[1, 2, 3, 4], [5, 6, 0, 0], [0, 0, 0, 0]]] * 2)
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((2, 8, 12, 3)).astype("float32")
SERIES = RANDOM.normal(size=(2, 24, 2)).astype("float32")
MAKERS = ("keras", "ours")


def named(ids):
    """The real words of each row."""
    if ids.ndim > 1:
        return [named(row) for row in ids if row.any()]
    return [WORDS[number - 1] for number in ids if number]


class KerasBlock(keras.Layer):
    """A Transformer block as Keras's tutorials write it."""

    def __init__(self, causal=False, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(2, 4, name="attention")
        self.causal, self.supports_masking = causal, True

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        return x + self.attention(x, x, use_causal_mask=self.causal)

    def compute_output_shape(self, shape):
        return shape


class KerasPooling(keras.Layer):
    """One learnt query, which attends with Keras's `Attention`, or in several heads."""

    def __init__(self, heads=None, **kwargs):
        super().__init__(**kwargs)
        self.heads = heads
        make = functools.partial(layers.MultiHeadAttention, heads, 4) if heads else layers.Attention
        self.attention = make(name="attention")

    def build(self, shape):
        self.query = self.add_weight((1, 1, shape[-1]))
        shapes = [(None, 1, shape[-1]), shape]
        self.attention.build(*shapes if self.heads else [shapes])

    def call(self, x, mask=None):
        query = keras.ops.repeat(self.query, keras.ops.shape(x)[0], axis=0)
        if self.heads:
            return self.attention(query, x, value_mask=mask)[:, 0]
        return self.attention([query, x], mask=[None, mask])[:, 0]

    def compute_mask(self, inputs, previous_mask):
        return None

    def compute_output_shape(self, shape):
        return shape[0], shape[-1]


class Script(keras.Model):
    """A subclassed model that calls `run(inputs, *parts)`."""

    def __init__(self, run, *parts):
        super().__init__()
        self.run, self.parts = run, list(parts)

    def build(self, input_shape):
        pass

    def call(self, inputs):
        return self.run(inputs, *self.parts)


def chained(*parts):
    """As `Sequential`, without the cost of its symbolic build."""
    return Script(lambda x, *all_: functools.reduce(lambda y, part: part(y), all_, x), *parts)


def embedding():
    return layers.Embedding(len(WORDS) + 1, 4, mask_zero=True)


def block(maker, name):
    return KerasBlock(name=name) if maker == "keras" else ka.MultiHeadSelfAttention(2, name=name)


def pooling(maker, name="pool"):
    return KerasPooling(name=name) if maker == "keras" else ka.AttentionPooling(name=name)


def _pooling(maker):
    return chained(embedding(), pooling(maker)), IDS, {"tokens": named(IDS)}


def _rows(maker):
    rows = KerasPooling(3, name="pool") if maker == "keras" else ka.StructuredSelfAttention(4, 3)
    return chained(embedding(), rows), IDS, {"tokens": named(IDS)}


def _alignment(maker):
    def run(inputs, embed, attend):
        pair = [embed(inputs[1]), embed(inputs[0])]
        return attend(pair) if maker == "keras" else attend(*pair)

    layer = layers.AdditiveAttention() if maker == "keras" else ka.BahdanauAttention(4)
    names = {"tokens": named(IDS), "query_tokens": named(TARGETS)}
    return Script(run, embedding(), layer), (IDS, TARGETS), names


def _heads(maker):
    model = chained(embedding(), block(maker, "first"), block(maker, "second"))
    return model, IDS, {"tokens": named(IDS)}


def _grid(maker):
    def run(images, features, attend):
        grid = features(images)
        if maker == "keras":
            return attend(grid, grid)
        return attend(keras.ops.mean(grid, axis=(1, 2)), grid)

    layer = layers.MultiHeadAttention(2, 4) if maker == "keras" else ka.BahdanauAttention(4)
    return Script(run, layers.Conv2D(4, 4, 4), layer), IMAGES, {"images": IMAGES}


def _vit(maker):
    def run(images, patches, first, second):
        x = keras.ops.reshape(patches(images), (len(images), -1, 4))
        return second(first(keras.ops.concatenate([keras.ops.ones_like(x[:, :1]), x], axis=1)))

    parts = layers.Conv2D(4, 4, 4), block(maker, "first"), block(maker, "second")
    return Script(run, *parts), IMAGES, {"images": IMAGES}


def _document(maker):
    def run(ids, embed, words, sentences):
        return sentences(words(embed(ids), mask=ids > 0), mask=keras.ops.any(ids > 0, axis=-1))

    if maker == "keras":
        words = layers.TimeDistributed(KerasPooling(name="pool"), name="words")
        model = Script(run, embedding(), words, KerasPooling(name="sentences"))
    else:
        model = chained(embedding(), ka.HierarchicalAttention(4, encoder=None))
    return model, DOCUMENTS, {"tokens": named(DOCUMENTS)}


def _series(maker):
    return chained(pooling(maker)), SERIES, {"series": SERIES, "channels": ["load", "<i>$x$</i>"]}


def _patches(maker):
    parts = layers.Conv1D(4, 4, 4), block(maker, "first"), block(maker, "second"), pooling(maker)
    return chained(*parts), SERIES, {"series": SERIES}


VIEWS = {
    make.__name__[1:]: make
    for make in (_pooling, _rows, _alignment, _heads, _grid, _vit, _document, _series, _patches)
}


@functools.cache
def case(view, maker):
    """The model, its inputs and the arguments of `explain_model`. Its attention is uneven."""
    model, inputs, arguments = VIEWS[view](maker)
    model(inputs)
    random = np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.7, x.shape) for x in model.get_weights()])
    return model, inputs, arguments


@functools.cache
def explanations(view, maker):
    model, inputs, arguments = case(view, maker)
    return ka.explain_model(model, inputs, method=None, **arguments)


@functools.cache
def spiked():
    """10,000 steps of 0, but for a 10 at step 7,001 and a gap. The weights are their softmax."""
    series = np.zeros((1, 10_000, 1), "float32")
    series[0, 7001] = 10
    model = Script(lambda x, attend: attend([keras.ops.ones((1, 1, 1)), x]), layers.Attention())
    shown = np.where((np.arange(10_000) // 1000 == 2)[:, None], np.nan, series)
    return ka.explain_model(model, series, series=shown, method=None)
