"""What the classifiers share: an embedding before the encoder, and a head after it."""

import functools
import warnings
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_attn.data.vectors.vocabulary import VectorSource, pretrained_vocabulary
from keras_attn.explain import classification, text_models
from keras_attn.explain.protocol import ClassifierMaps
from keras_attn.layers.core import checks
from keras_attn.models.adversarial import adversarial_step
from keras_attn.models.base import TextModel
from keras_attn.models.checks import NoEffect, check_backend, check_ids, check_rows
from keras_attn.models.embeddings import PretrainedEmbedding, SubwordEmbedding
from keras_attn.models.heads import OneLabel
from keras_attn.ops.tensors import Tensor, wide_dtype
from keras_attn.text.batches import length_batches
from keras_attn.text.inputs import as_labels, as_strings
from keras_attn.text.tokenizer import Tokenizer

_BATCH_TOKENS = 32_000  # Bounds the memory of a batch of long texts.
_FEWEST_BATCHES = 80
_WHOLE_WORDS = 8.0  # The `merge_factor` where long pieces share what short ones learn.


class Classifier(TextModel):
    """`call` gives `(batch, labels)` probabilities. It is an embedding, an encoder and a head.

    A subclass is the encoder: it supplies `features`, `attention_maps` and `_build_encoder`.

    Args:
        tokenizer: From `Tokenizer.train`.
        labels: The names of the classes, in the order of the probabilities.
        width: That of the embedding.
        dropout: The rate on the embedding and on the text's vector.
        token_dropout: The share of whole tokens blanked in training.
        adversarial: Also train on each text's embeddings moved this share of their length towards
            a higher loss. It doubles the cost of a step, and does not go through `call`.
        subwords: Add to a piece's embedding those of the shorter pieces inside it. With
            pretrained vectors it has no effect.
        pretrained_sizes: Set by `for_corpus(vectors=)`: the width of the vectors, and the number
            of ids that the training texts use.

    Attributes:
        largest_batch: The default batch size, which shrinks for a small corpus.
        embedding_stddev: That of the embedding's first values.
        merge_factor: What `for_corpus` passes to `Tokenizer.train`.
    """

    takes_aspects = False
    open_warmup_steps = 1
    peak_rate = 5e-3
    useful_steps = 1000
    epoch_range = (3, 14)
    largest_batch: ClassVar[int] = 32
    embedding_stddev: ClassVar[float] = 0.03
    merge_factor: ClassVar[float] = 2.0
    _in_summary = False

    def __init__(
        self,
        tokenizer: Tokenizer,
        labels: Any,
        width: int,
        units: int,
        dropout: float,
        token_dropout: float,
        max_length: int,
        *,
        adversarial: float = 0.0,
        subwords: bool = False,
        pretrained_sizes: tuple[int, int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, max_length, **kwargs)
        self.labels = as_labels(labels)
        self.width = checks.size("width", width)
        self.units = checks.size("units", units)
        self.dropout = checks.rate("dropout", dropout)
        self.token_dropout = checks.rate("token_dropout", token_dropout)
        self.adversarial = checks.non_negative("adversarial", adversarial)
        self.subwords = checks.flag("subwords", subwords)
        self.pretrained_sizes = pretrained_sizes and tuple(pretrained_sizes)
        if self.adversarial:  # Its steps cost twice as much, but allow a higher rate.
            self.peak_rate *= 2
            self.useful_steps = self.useful_steps * 3 // 5

        noise = functools.partial(self._sublayer, keras.layers.Dropout)
        self.embedding = self._make_embedding()
        self.token_noise = noise("token_noise", token_dropout, noise_shape=(None, None, 1))
        self.feature_noise = noise("feature_noise", dropout)
        self.head = self.task.layer(dtype=wide_dtype(self.compute_dtype), name="head")

    @property
    def task(self) -> OneLabel:
        return OneLabel(self.labels)

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            features = self._build_encoder()
            self.embedding.build((None, None))
            self.head.build((None, features))

    def embed(self, ids: Tensor, training: bool | None) -> Tensor:
        """The first half of `call`. Adversarial training and `faithfulness` step in after it."""
        check_ids(ids)
        vectors = self.embedding(ids)
        if training and self.token_dropout:
            vectors = self._blank_tokens(vectors)
        return self.feature_noise(vectors, training=training)

    def from_embedded(self, inputs: Any, embedded: Tensor, training: bool | None) -> Tensor:
        """The second half of `call`."""
        features = self.features(inputs, embedded, training)
        return self.head(self.feature_noise(features, training=training))

    def features(self, inputs: Any, embedded: Tensor, training: bool | None) -> Tensor:
        """The encoder: one vector for each text."""
        raise NotImplementedError

    def attention_maps(self, found: dict[str, Any]) -> ClassifierMaps:
        """Sort what `attention_weights` finds in this model."""
        raise NotImplementedError

    def ids_and_aspect(self, inputs: Any) -> tuple[Any, Any]:
        """The ids among the inputs of `call`, and what is 1 at an aspect's tokens."""
        return inputs if self.takes_aspects else (inputs, ops.zeros_like(inputs))

    def summary(self, *args: Any, **kwargs: Any) -> None:
        self._in_summary = True
        try:
            super().summary(*args, **kwargs)
        finally:
            self._in_summary = False

    @property
    def layers(self) -> list[keras.Layer]:
        # The head runs last, but saved weights have it before the encoder.
        return sorted(super().layers, key=lambda layer: self._in_summary and layer is self.head)

    def train_step(self, data: Any) -> dict[str, Tensor]:
        if self.adversarial and self.trainable_weights:
            return adversarial_step(self, data)
        return super().train_step(data)

    @classmethod
    def _for_texts(
        cls, texts: Any, labels: Any, vectors: VectorSource | None, **options: Any
    ) -> Self:
        texts, names = as_strings(texts), sorted(set(as_labels(labels)))
        if vectors is not None and options.get("subwords"):
            warnings.warn("`subwords` has no effect with `vectors`. Leave it out.", NoEffect, 3)
        options = {**cls._corpus_options(texts, options), **options}
        if vectors is None:
            factor = _WHOLE_WORDS if options.get("subwords") else cls.merge_factor
            tokenizer = Tokenizer.train(texts, lowercase=True, merge_factor=factor)
            return cls(tokenizer, names, **options)
        tokenizer, matrix, trained = pretrained_vocabulary(texts, vectors)
        model = cls(tokenizer, names, pretrained_sizes=(matrix.shape[1], trained), **options)
        model.embedding.vectors.assign(matrix)
        return model

    @classmethod
    def _corpus_options(cls, texts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        """What `for_corpus` changes in the constructor's defaults, beside the user's `options`."""
        return {}

    def _make_embedding(self) -> keras.Layer:
        sizes = (self.tokenizer.vocab_size, self.width)
        if self.pretrained_sizes:
            return self._sublayer(PretrainedEmbedding, "embedding", *sizes, *self.pretrained_sizes)
        start = keras.initializers.RandomNormal(stddev=self.embedding_stddev)
        if self.subwords:
            return self._sublayer(SubwordEmbedding, "embedding", self.tokenizer, self.width, start)
        return self._sublayer(keras.layers.Embedding, "embedding", *sizes, start)

    def _set_policy(self, policy: Any) -> None:
        head = self.head.dtype_policy
        super()._set_policy(policy)
        self.head.dtype_policy = head  # Probabilities stay wide.

    def _build_encoder(self) -> int:
        """Build the encoder's layers, and return the width of `features`."""
        raise NotImplementedError

    def _blank_tokens(self, vectors: Tensor) -> Tensor:
        return self.token_noise(vectors, training=True)

    def _batches(
        self, inputs: Any, lengths: np.ndarray, labels: Any, batch_size: int | None, shuffle: bool
    ) -> Any:
        targets = self.task.targets(labels)
        check_rows(texts=lengths, labels=targets)
        if batch_size is None:
            batch_size = int(np.clip(len(targets) // _FEWEST_BATCHES, 16, self.largest_batch))
        return length_batches(
            (inputs, targets),
            lengths,
            max_rows=checks.size("batch_size", batch_size),
            max_tokens=_BATCH_TOKENS,
            shuffle=shuffle,
            jitter=0.5,  # Length tells of the class, so batches of one length would be biased.
        )

    def _probabilities(self, inputs: Any, lengths: np.ndarray) -> np.ndarray:
        predict = functools.partial(self._as_graph, self.__call__)
        rows = self._predict_rows(predict, inputs, lengths, _BATCH_TOKENS)
        return np.array(rows, self.head.compute_dtype).reshape(len(rows), len(self.labels))

    def _explain(self, texts: list[str], inputs: Any, lengths: np.ndarray) -> Any:
        check_backend()
        explain_batch = functools.partial(classification.explain_batch, self)
        return text_models.explain(explain_batch, texts, inputs, lengths)


class WholeTextClassifier(Classifier):
    """A classifier whose only input is the text."""

    @classmethod
    def for_corpus(
        cls, texts: Any, labels: Any, *, vectors: VectorSource | None = None, **options: Any
    ) -> Self:
        """A model with the labels of a training corpus, and a lower-casing tokenizer for it.

        Args:
            vectors: Pretrained vectors to build on: a text file from GloVe, word2vec or fastText,
                the name or folder of a Hugging Face model, or a dict from words to vectors.
            options: For the constructor.
        """
        return cls._for_texts(texts, labels, vectors, **options)

    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        return self.from_embedded(ids, self.embed(ids, training), training)

    def dataset(
        self, texts: Any, labels: Any, *, batch_size: int | None = None, shuffle: bool = True
    ) -> Any:
        """Batches of `(ids, class numbers)` for `fit` and `evaluate`, grouped by length."""
        return self._batches(*self.encode(texts), labels, batch_size, shuffle)

    def probabilities(self, texts: Any) -> np.ndarray:
        """`(texts, labels)` probabilities."""
        return self._probabilities(*self.encode(texts))

    def classify(self, texts: Any) -> list[str]:
        """The likeliest label of each text."""
        return self.task.answers(self.probabilities(texts))

    def explain(self, texts: Any) -> Any:
        """Each text's label, words and attention weights, to show, save as a page, or plot."""
        texts = as_strings(texts)
        return self._explain(texts, *self.encode(texts))

    def encode(self, texts: Any) -> tuple[Any, np.ndarray]:
        """Ragged ids for `call`, and what each row costs in tokens."""
        raise NotImplementedError
