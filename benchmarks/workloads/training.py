"""An epoch of our models, beside the same models made of Keras's own layers."""

import math
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_attn import DocumentClassifier, TransformerTranslator
from keras_attn.data.corpora.loaders import load_corpus
from keras_attn.ops.fast.xla import CORE_SIZES, round_up
from keras_attn.ops.positions import sinusoids
from workloads.timing import Timing, all_close, seconds_of


def stock_transformer(ours: TransformerTranslator) -> keras.Model:
    """The same network and weights."""
    width, heads, rate = ours.width, ours.num_heads, ours.dropout
    embedding = layers.Embedding(ours.tokenizer.vocab_size, width)
    copies: list[tuple[keras.Layer, list]] = [(embedding, ours.embedding.get_weights())]
    codes = sinusoids(np.arange(ours.max_length + 1), width, "float32")

    def embed(x: Any) -> Any:
        return x * math.sqrt(width) + codes[: ops.shape(x)[1]]

    def to_logits(x: Any) -> Any:
        flat = ops.matmul(ops.reshape(x, (-1, width)), ops.transpose(embedding.embeddings))
        return ops.reshape(flat, (*ops.shape(x)[:2], flat.shape[1]))

    def like(layer: keras.Layer, weights: list) -> keras.Layer:
        copies.append((layer, weights))
        return layer

    def norm(x: Any, source: keras.Layer) -> Any:
        return like(layers.LayerNormalization(epsilon=1e-5), source.get_weights())(x)

    def attention(weights: list) -> keras.Layer:
        return like(layers.MultiHeadAttention(heads, width // heads), weights)

    def stack(ids: Any, source: Any, memory: Any = None) -> Any:
        # Sources are padded on the right, so the causal mask already hides the target's padding.
        masks = {"use_causal_mask": True} if memory is not None else {"value_mask": real_sources}
        x = layers.Dropout(rate)(layers.Lambda(embed, (None, width))(embedding(ids)))
        for block in source.blocks:
            kernel, bias, *output = block.self_attention.get_weights()
            thirds = zip(np.split(kernel, 3, 1), np.split(bias, 3), strict=True)
            y = norm(x, block.self_norm)
            y = attention([*sum(thirds, ()), *output])(y, y, **masks)
            x = x + layers.Dropout(rate)(y)
            if memory is not None:
                y = norm(x, block.memory_norm)
                y = attention(block.memory_attention.get_weights())(
                    y, memory, value_mask=real_sources
                )
                x = x + layers.Dropout(rate)(y)
            weights = block.feed_forward.get_weights()
            y = like(layers.Dense(ours.ff_dim, "relu"), weights[:2])(
                norm(x, block.feed_forward_norm)
            )
            y = like(layers.Dense(width), weights[2:])(y)
            x = x + layers.Dropout(rate)(y)
        return norm(x, source.norm)

    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    real_sources = ops.not_equal(source, 0)
    features = stack(target, ours.decoder, stack(source, ours.encoder))
    logits = layers.Lambda(to_logits, (None, ours.tokenizer.vocab_size))(features)
    _copy(copies)
    return keras.Model((source, target), logits)


def stock_token_loss(ids: Any, logits: Any) -> Any:
    """Keras smooths only one-hot labels."""
    labels = ops.one_hot(ops.cast(ids, "int32"), logits.shape[-1])
    losses = keras.losses.categorical_crossentropy(labels, logits, True, label_smoothing=0.1)
    real = ops.cast(ids != 0, "float32")
    return losses * real / ops.mean(real)


def stock_hierarchy(ours: DocumentClassifier) -> keras.Model:
    """The same network and weights, with every sentence, padding too, as a row of one batch.

    That is `TimeDistributed` at its best. Keras 3's own copies the network for each sentence of
    a document, and has no gradient if their number is unknown.
    """
    copies: list[tuple[keras.Layer, list]] = []

    class Pooling(keras.Layer):
        def build(self, shape: Any) -> None:
            self.hidden, self.score = (
                layers.Dense(shape[-1], "tanh"),
                layers.Dense(1, use_bias=False),
            )
            self.hidden.build(shape), self.score.build(shape)

        def call(self, x: Any, mask: Any = None) -> Any:
            scores = ops.where(mask, self.score(self.hidden(x))[..., 0], -1e9)
            return ops.sum(x * ops.softmax(scores)[..., None], axis=1)

        def compute_mask(self, x: Any, mask: Any) -> None:
            return None

    def level(x: Any, mask: Any, source: Any) -> Any:
        rnn, pooling = (
            layers.Bidirectional(layers.GRU(ours.units, return_sequences=True)),
            Pooling(),
        )
        copies.extend(
            [(rnn, source.encoder.get_weights()), (pooling, source.pooling.get_weights())]
        )
        return pooling(rnn(x, mask=mask), mask=mask)

    embedding, head = layers.Embedding(*ours.embedding.embeddings.shape), layers.Dense(2, "softmax")
    ids, width = keras.Input((None, None), dtype="int32"), 2 * ours.units
    words = layers.Lambda(lambda x: ops.reshape(x, (-1, ops.shape(x)[2])), (None,))(ids)
    x = layers.Dropout(ours.token_dropout, noise_shape=(None, None, 1))(embedding(words))
    x = level(layers.Dropout(ours.dropout)(x), ops.not_equal(words, 0), ours.hierarchy.word_level)
    x = layers.Lambda(
        lambda pair: ops.reshape(pair[0], (*ops.shape(pair[1])[:2], width)), (None, width)
    )([x, ids])
    x = level(x, ops.any(ops.not_equal(ids, 0), axis=-1), ours.hierarchy.sentence_level)
    model = keras.Model(ids, head(layers.Dropout(ours.dropout)(x)))
    _copy([*copies, (embedding, ours.embedding.get_weights()), (head, ours.head.get_weights())])
    return model


def _copy(copies: list[tuple[keras.Layer, list]]) -> None:
    for layer, values in copies:
        for weight, value in zip(layer.weights, values, strict=True):
            weight.assign(value.reshape(weight.shape))


def _compile_like(peer: keras.Model, ours: keras.Model, loss: Any) -> None:
    ours.compile()
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(ours.optimizer))
    peer.compile(optimizer, loss, metrics=["sparse_categorical_accuracy"], jit_compile=False)


def _race_epochs(ways: dict[str, tuple[keras.Model, Any]], parts: int) -> dict[str, Timing]:
    """One epoch of each, in `parts` that take turns. The first batches, which trace, are apart."""
    first, totals = {}, dict.fromkeys(ways, 0.0)

    def fit(model: keras.Model, batches: Any) -> float:
        return seconds_of(lambda: model.fit(batches, shuffle=False, verbose=0))[0]

    for name, (model, batches) in ways.items():
        first[name] = fit(model, batches.take(4))
    for part in range(parts):
        for name, (model, batches) in ways.items():
            totals[name] += fit(model, batches.shard(parts, part))
    return {name: Timing(first[name], totals[name]) for name in ways}


def _frozen(batches: Any) -> Any:
    """One epoch's batches, the same at every reading."""
    cached = batches.cache()
    list(cached)
    return cached


def compare_translators() -> dict[str, Timing]:
    pairs = load_corpus("multi30k").train
    keras.utils.set_random_seed(0)
    ours = TransformerTranslator.for_corpus(*pairs)
    peer, batches = stock_transformer(ours), _frozen(ours.dataset(*pairs))
    _compile_like(peer, ours, stock_token_loss)
    inputs, targets = next(iter(batches))
    all_close({model.name: [model(inputs)[targets > 0]] for model in (peer, ours)})
    return _race_epochs(
        {"Keras, in our batches by length": (peer, batches), "ours": (ours, batches)}, parts=6
    )


def rounding_of_an_epoch() -> tuple[int, float]:
    """The shapes that XLA compiles for a translator, and the pairs scored over those held."""
    pairs = load_corpus("multi30k").train
    keras.utils.set_random_seed(0)
    held = []
    for (source, target), _ in TransformerTranslator.for_corpus(*pairs).dataset(*pairs):
        (rows, read), written = source.shape, target.shape[1]
        held += [(rows, read, read), (rows, written, written), (rows, written, read)]
    rounded = [tuple(map(partial(round_up, sizes=CORE_SIZES), "bqk", shape)) for shape in held]
    return len(set(rounded)), np.prod(rounded, axis=1).sum() / np.prod(held, axis=1).sum()


def compare_document_classifiers() -> dict[str, Timing]:
    texts, labels = load_corpus("polarity").train
    keras.utils.set_random_seed(0)
    # Sentence dropout would spare ours half of its work, and not the peer.
    ours = DocumentClassifier.for_corpus(texts, labels, sentence_dropout=0.0)
    batches = _frozen(ours.dataset(texts, labels))
    sentences = max(ids.shape[1] for ids, _ in batches)

    def padded(ids: Any, numbers: Any) -> Any:
        return ops.pad(ids, [(0, 0), (0, sentences - ops.shape(ids)[1]), (0, 0)]), numbers

    peer = stock_hierarchy(ours)
    _compile_like(peer, ours, ours.task.loss())
    ids, _ = next(iter(batches))
    all_close({"Keras": [peer.predict_on_batch(ids)], "ours": [ours(ids)]})
    ways = {
        "Keras, padded to the longest": (peer, batches.map(padded)),
        "Keras, in our batches by length": (peer, batches),
        "ours": (ours, batches),
    }
    return _race_epochs(ways, parts=6)
