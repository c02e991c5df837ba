# Each method that takes texts takes their aspects too.
# mypy: disable-error-code="override"

from typing import Any, Self

import numpy as np
from keras import ops

from keras_attn.data.aspects import split_at_aspect
from keras_attn.layers.bidirectional_encoder import BidirectionalEncoder
from keras_attn.layers.core import checks
from keras_attn.layers.recurrent_memory import RecurrentMemoryAttention
from keras_attn.ops.masks import masked_mean, real_lengths, real_positions
from keras_attn.ops.tensors import Tensor, dtype_of
from keras_attn.text import explaining
from keras_attn.text.framing import Frame
from keras_attn.text.graphs import tf
from keras_attn.text.inputs import as_labels, as_strings, check_rows
from keras_attn.text.models.base import real_tokens, register
from keras_attn.text.models.classifier import Classifier, Encoder
from keras_attn.text.models.fine_tuning import EncoderSource, Pretrained
from keras_attn.text.tokenizer import Tokenizer, as_tensor
from keras_attn.text.vocabulary import VectorSource


class _Memory(Encoder):
    def build(self, model: Any) -> int:
        make, units = model.sublayer, model.units
        model.encoder = make(BidirectionalEncoder, "encoder", units)
        model.memory = make(RecurrentMemoryAttention, "memory", units, episodes=model.episodes)
        model.encoder.build((None, None, model.width))
        model.memory.build((None, model.width), (None, None, 2 * units + 1))
        return units

    def features(self, model: Any, inputs: Any, embedded: Tensor, training: Any) -> Tensor:
        mask, in_aspect = real_tokens(inputs[0]), ops.cast(inputs[1], "bool")
        encoded = model.encoder(embedded, mask=mask, training=training)
        memory = weigh_by_location(encoded, mask, in_aspect)
        aspect = masked_mean(embedded, in_aspect)
        return model.memory(aspect, memory, value_mask=mask, training=training)


class _AsPair(Pretrained):
    def build(self, model: Any) -> int:
        model.tokenizer.frame.check_room(model.max_length, 2)
        return 2 * super().build(model)

    def features(self, model: Any, inputs: Any, embedded: Tensor, training: Any) -> Tensor:
        states = self.states(model, inputs[0], embedded, training)
        pooled = model.pooling(states, mask=model.text_tokens(inputs[0]), training=training)
        return ops.concatenate([pooled, masked_mean(states, ops.cast(inputs[1], "bool"))], axis=-1)


@register
class AspectClassifier(Classifier):
    """A classifier of what a text says about one thing in it, its aspect (Chen et al. 2017).

    `RecurrentMemoryAttention` reads a BiLSTM's output, weighted by distance to the aspect. An
    aspect refers to its first mention, or to `$T$` in its text. `call` takes `(ids, in_aspect)`,
    both `(batch, steps)`; the second is 1 at the aspect's tokens.

    Args:
        units: The width of each direction of the LSTM, and of an episode.
        episodes: The number of rounds of attention.
        max_length: Texts are cut to this many tokens around the aspect, with a warning.
        encoder: As in `TextClassifier`. It reads the text and the aspect as a pair. The head gets
            an `AttentionPooling` of the text's states, and the mean of those at the aspect's place.
        tokenizer, labels, width, dropout, token_dropout, adversarial, subwords, pretrained_sizes,
            multi_label: As in `TextClassifier`.
    """

    takes_aspects = True
    input_ranks = (2, 2)
    peak_rate = 3e-3
    weight_decay = 0.1
    merge_factor = 6.0
    pretrained_encoder = _AsPair

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        labels: Any,
        *,
        width: int = 128,
        units: int = 64,
        episodes: int = 3,
        dropout: float = 0.5,
        token_dropout: float = 0.3,
        max_length: int = 256,
        encoder: EncoderSource | None = None,
        adversarial: float = 0.0,
        subwords: bool = False,
        pretrained_sizes: tuple[int, int] | None = None,
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        labels, dtype = as_labels(labels), kwargs.get("dtype")
        ours = _Memory() if encoder is None else _AsPair.of(encoder, labels, multi_label, dtype)
        sizes = (width, units, dropout, token_dropout, max_length)
        options = (adversarial, subwords, pretrained_sizes, multi_label)
        super().__init__(tokenizer, labels, ours, *sizes, *options, **kwargs)
        self.episodes = checks.size("episodes", episodes)
        self.build()

    @classmethod
    def for_corpus(
        cls,
        texts: Any,
        aspects: Any,
        labels: Any,
        *,
        vectors: VectorSource | None = None,
        encoder: EncoderSource | None = None,
        **options: Any,
    ) -> Self:
        """As `TextClassifier.for_corpus`, with an aspect for each text."""
        whole = ["".join(parts) for parts in _split(texts, aspects)]
        return super().for_corpus(whole, labels, vectors=vectors, encoder=encoder, **options)

    def dataset(
        self,
        texts: Any,
        aspects: Any,
        labels: Any,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        sample_weight: Any = None,
    ) -> Any:
        """Batches of `((ids, in_aspect), targets)`, by length, and any `sample_weight`."""
        encoded = self.encode(texts, aspects)
        return self._batches(encoded, labels, batch_size, shuffle, sample_weight)

    def probabilities(self, texts: Any, aspects: Any) -> np.ndarray:
        """`(texts, labels)` probabilities."""
        return self._probabilities(*self.encode(texts, aspects))

    def classify(self, texts: Any, aspects: Any) -> list[Any]:
        """The likeliest label of each text, as it speaks of its aspect."""
        return self.answers(self.probabilities(texts, aspects))

    def explain(
        self, texts: Any, aspects: Any, *, method: str | None = "integrated_gradients"
    ) -> Any:
        """As `TextClassifier.explain`, with the attention of each episode."""
        texts, aspects = as_strings(texts), as_strings(aspects, "aspects")
        whole = ["".join(parts) for parts in _split(texts, aspects)]
        return explaining.classified(self, method, whole, *self.encode(texts, aspects))

    def encode(self, texts: Any, aspects: Any) -> tuple[Any, np.ndarray]:
        parts = [part for parts in _split(texts, aspects) for part in parts]
        ids, in_aspect = self._tokenize_and_warn(as_tensor(parts))
        return (ids, in_aspect), ids.row_lengths().numpy()

    def tokenize(self, parts: Tensor) -> tuple[Any, Tensor]:
        """From three strings for each row: before the aspect, the aspect, and after it."""
        pieces, frame = self._encoder.text_ids(self, parts), self.tokenizer.frame
        if not self._encoder.network:
            return _around_aspect(pieces, self.max_length)
        room = self.max_length - frame.size(2)
        aspect = pieces[1::3][:, : room // 2]
        (text, in_aspect), lengths = _around_aspect(pieces, room - aspect.row_lengths())
        zeros = Frame(*((0,) * len(markers) for markers in frame))
        rows = frame.around([text, aspect])[0], zeros.around([in_aspect, tf.zeros_like(aspect)])[0]
        return rows, lengths + frame.size(2) + aspect.row_lengths()

    def text_tokens(self, ids: Tensor) -> Tensor:
        """The aspect that follows the text is no part of it."""
        return super().text_tokens(ids) & ~self.tokenizer.frame.in_second(ids)


def _around_aspect(pieces: Any, room: Any) -> tuple[Any, Tensor]:
    """From three rows of ids for each text: at most `room` ids, and the lengths before the cut."""
    before, aspect, after = tf.unstack(tf.reshape(pieces.row_lengths(), (-1, 3)), axis=1)
    lengths = before + aspect + after
    kept = tf.minimum(lengths, room)
    first = tf.minimum(tf.maximum(before + (aspect - kept) // 2, 0), lengths - kept)
    steps = tf.ragged.range(first, first + kept)
    rows = steps.value_rowids()
    offsets = steps.values - tf.gather(before, rows)
    in_aspect = tf.cast((offsets >= 0) & (offsets < tf.gather(aspect, rows)), tf.int32)
    ids = tf.gather(pieces.values, steps.values + tf.gather(pieces.row_splits[::3], rows))
    return (steps.with_values(ids), steps.with_values(in_aspect)), lengths


def _split(texts: Any, aspects: Any) -> list[tuple[str, str, str]]:
    texts, aspects = as_strings(texts), as_strings(aspects, "aspects")
    check_rows(texts=texts, aspects=aspects, may_be_empty=True)
    return list(map(split_at_aspect, texts, aspects))


def weigh_by_location(encoded: Tensor, mask: Tensor, in_aspect: Tensor) -> Tensor:
    """`[(1 - |u_j|) h_j; u_j]`, with u the signed distance to the aspect over the text's length."""
    positions, lengths = real_positions(mask), real_lengths(mask)[:, None]
    first = ops.min(ops.where(in_aspect, positions, lengths), axis=1, keepdims=True)
    last = ops.max(ops.where(in_aspect, positions, 0), axis=1, keepdims=True)
    distances = ops.minimum(positions - first, 0) + ops.maximum(positions - last, 0)
    offsets = ops.cast(distances, "float32") / ops.cast(ops.maximum(lengths, 1), "float32")
    offsets = ops.cast(offsets, dtype_of(encoded))[..., None]
    return ops.concatenate([(1 - ops.abs(offsets)) * encoded, offsets], axis=-1)
