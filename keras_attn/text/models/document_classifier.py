from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.hierarchical import HierarchicalAttention
from keras_attn.ops.tensors import Tensor
from keras_attn.text.graphs import tf
from keras_attn.text.models.base import real_tokens, register
from keras_attn.text.models.classifier import Classifier, Encoder
from keras_attn.text.tokenizer import Tokenizer, squeeze_spaces

_SENTENCE_ENDS = (
    (r"\x00", " "),  # NUL marks the ends below.
    # A Western stop ends a sentence only before a space, which leaves 3.14 and example.com whole.
    (r"""([.!?…]["'”’»)\]]*)[ \t]+""", "\\1\x00"),
    (r"\b(Mr|Mrs|Ms|Dr|Prof|St|vs|e\.g|i\.e)\.\x00", r"\1. "),
    (r"([。！？][。！？”’」』）]*)", "\\1\x00"),
    (r"[\r\n]+", "\x00"),
)


@register
class DocumentClassifier(Classifier):
    """`HierarchicalAttention` over long, raw texts. `call` takes `(batch, sentences, words)` ids.

    Args:
        units, encoder: As in `HierarchicalAttention`.
        token_dropout: The share of tokens left out in training.
        sentence_dropout: The share of sentences left out in training, which also saves their time.
        sentence_length: A sentence of more tokens goes on as a new sentence.
        max_length: Documents are cut to this many sentences, with a warning.
        tokenizer, labels, width, dropout, adversarial, subwords, pretrained_sizes, multi_label: As
            in `TextClassifier`.
    """

    input_ranks = (3,)
    weight_decay = 0.5
    useful_steps = 1050
    epoch_range = (3, 30)
    largest_batch = 16
    merge_factor = 8.0  # Long texts are told apart by whole words.

    def __init__(
        self,
        tokenizer: Tokenizer,
        labels: Any,
        *,
        width: int = 32,
        units: int = 16,
        encoder: str | None = "gru",
        dropout: float = 0.25,
        token_dropout: float = 0.3,
        sentence_dropout: float = 0.5,
        sentence_length: int = 40,
        max_length: int = 256,
        adversarial: float = 0.0,
        subwords: bool = False,
        pretrained_sizes: tuple[int, int] | None = None,
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        sizes = (width, units, dropout, token_dropout, max_length)
        options = (adversarial, subwords, pretrained_sizes, multi_label)
        super().__init__(tokenizer, labels, _Hierarchy(), *sizes, *options, **kwargs)
        if encoder not in ("gru", "lstm", None):
            raise ValueError(
                '`encoder` must be "gru", "lstm" or None. A `DocumentClassifier` takes no '
                f"pretrained encoder, but a `TextClassifier` does. Received: {encoder=}"
            )
        self.encoder = encoder
        self.sentence_length = checks.size("sentence_length", sentence_length)
        self.sentence_dropout = checks.rate("sentence_dropout", sentence_dropout)
        self.build()

    def tokenize(self, text: Tensor) -> tuple[Any, Tensor]:
        ids = wrap_sentences(self.tokenizer.tokenize(split_sentences(text)), self.sentence_length)
        return ids[:, : self.max_length], ids.row_lengths()

    def encode(self, texts: Any) -> tuple[Any, np.ndarray]:
        ids = self._tokenize_and_warn(self._as_tensor(texts), unit="sentences")
        return ids, ids.row_lengths().numpy() * self.sentence_length


class _Hierarchy(Encoder):
    def build(self, model: Any) -> int:
        model.seed_generator, shape = keras.random.SeedGenerator(), (None, None, None, model.width)
        make, cell = model.sublayer, model.encoder
        model.hierarchy = make(HierarchicalAttention, "hierarchy", model.units, encoder=cell)
        model.hierarchy.build(shape)
        return model.hierarchy.compute_output_shape(shape)[-1]

    def embed(self, model: Any, ids: Tensor, training: Any) -> Tensor:
        """Dropped tokens are masked. Over a long text, blanks add up to a bias towards a class."""
        return model.feature_noise(model.embedding(ids), training=training)

    def features(self, model: Any, inputs: Any, embedded: Tensor, training: Any) -> Tensor:
        mask = real_tokens(inputs)
        if training and model.sentence_dropout:  # A document keeps at least one sentence.
            real = ops.any(mask, axis=-1)
            noise = keras.random.uniform(ops.shape(real), seed=model.seed_generator)
            highest = ops.max(ops.where(real, noise, 0.0), axis=1, keepdims=True)
            mask &= (noise >= ops.minimum(highest, model.sentence_dropout))[..., None]
        if training and model.token_dropout:
            ones = ops.reshape(ops.ones(ops.shape(mask), model.compute_dtype), (-1, 1, 1))
            mask &= ops.reshape(model.token_noise(ones, training=True) > 0, ops.shape(mask))
        return model.hierarchy(embedded, mask=mask, training=training)

    def token_weights(self, model: Any, last_weights: Any) -> Tensor:
        words, sentences = last_weights
        return words * sentences[..., None]


def split_sentences(documents: Tensor) -> Tensor:
    """`(batch,)` strings to ragged `(batch, sentences)`, at line breaks and sentence ends."""
    for pattern, replacement in _SENTENCE_ENDS:
        documents = tf.strings.regex_replace(documents, pattern, replacement)
    sentences = tf.strings.split(documents, "\x00")
    sentences = sentences.with_flat_values(squeeze_spaces(sentences.flat_values))
    return tf.ragged.boolean_mask(sentences, tf.strings.length(sentences) > 0)


def wrap_sentences(ids: Tensor, max_words: int) -> Tensor:
    starts = tf.ragged.range(ids.values.row_starts(), ids.values.row_limits(), max_words)
    pieces = tf.RaggedTensor.from_row_starts(ids.flat_values, starts.values, validate=False)
    splits = tf.gather(starts.row_splits, ids.row_splits)
    return tf.RaggedTensor.from_row_splits(pieces, splits, validate=False)
