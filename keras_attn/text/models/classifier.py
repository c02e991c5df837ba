"""What the classifiers share: texts in, an encoder, a head, and answers out."""

import functools
import warnings
import weakref
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.ops.tensors import Tensor, wide_dtype
from keras_attn.text.batches import length_batches
from keras_attn.text.explain import classification, deletion, text_models
from keras_attn.text.inputs import as_answers, as_labels, as_pairs, as_strings, as_texts
from keras_attn.text.models.adversarial import adversarial_step, tapped
from keras_attn.text.models.base import TextModel, real_tokens
from keras_attn.text.models.checks import (
    NoEffect,
    check_ids,
    check_rows,
    weights_part,
)
from keras_attn.text.models.encoders import Encoder
from keras_attn.text.models.fine_tuning import Pretrained
from keras_attn.text.models.heads import OneLabel, SeveralLabels
from keras_attn.text.predicting import as_graph, check_backend, predict_rows
from keras_attn.text.serving.text_models import classifier_endpoints
from keras_attn.text.tokenizer import Tokenizer, as_tensor
from keras_attn.text.training.thresholds import LabelCounts
from keras_attn.text.vocabulary import VectorSource, pretrained_vocabulary

_FEWEST_BATCHES = 80
_MOST_ROWS = 512  # Of a batch that predicts. Each batch costs oneDNN new kernels.
_WHOLE_WORDS = 8.0  # The `merge_factor` where long pieces share what short ones learn.


class _Name(str):
    """A model's name in its config. `clone_model` hands it on as it is, a file as plain text."""

    model: weakref.ref

    def __reduce__(self) -> tuple:
        return str, (str(self),)


class Classifier(TextModel):
    """`call` gives `(batch, labels)` probabilities. It is an embedding, an encoder and a head.

    A subclass chooses the `Encoder`, and ends its constructor with `build`. The other
    arguments are described in `TextClassifier`.

    Attributes:
        thresholds: With `multi_label`, a variable with the probability from which a text has each
            label. They start at 0.5, and `fit` chooses them on its validation data.
        largest_batch: The default batch size, which shrinks for a small corpus.
        batch_tokens: What bounds the memory of a batch of long texts.
        embedding_stddev: That of the embedding's first values.
        merge_factor: What `for_corpus` passes to `Tokenizer.train`.
        pretrained_encoder: How it reads an `encoder` from `load_pretrained`, if it takes one.
    """

    takes_aspects = False
    pairs = False
    open_warmup_steps = 1
    peak_rate = 5e-3
    useful_steps = 1000
    epoch_range = (3, 14)
    largest_batch = 32
    batch_tokens = 32_000
    embedding_stddev: ClassVar[float] = 0.03
    merge_factor: ClassVar[float] = 2.0
    pretrained_encoder: ClassVar[type[Pretrained] | None] = None
    _in_summary = False

    def __init__(
        self,
        tokenizer: Any,
        labels: Any,
        encoder: Encoder,
        width: int,
        units: int,
        dropout: float,
        token_dropout: float,
        max_length: int,
        adversarial: float = 0.0,
        subwords: bool = False,
        pretrained_sizes: tuple[int, int] | None = None,
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        tokenizer, width, max_length = encoder.settle(tokenizer, width, max_length)
        super().__init__(tokenizer, max_length, **kwargs)
        self._encoder = encoder
        self.labels = as_labels(labels)
        self.width = checks.size("width", width)
        self.units = checks.size("units", units)
        self.dropout = checks.rate("dropout", dropout)
        self.token_dropout = checks.rate("token_dropout", token_dropout)
        self.adversarial = checks.non_negative("adversarial", adversarial)
        self.subwords = checks.flag("subwords", subwords)
        self.pretrained_sizes = pretrained_sizes and tuple(pretrained_sizes)
        self.multi_label = checks.flag("multi_label", multi_label)
        if self.multi_label:
            half, fixed = keras.initializers.Constant(0.5), {"trainable": False, "autocast": False}
            self.thresholds = self.add_weight((len(self.labels),), half, name="thresholds", **fixed)
            self.label_counts = LabelCounts(len(self.labels))
        if self.adversarial:  # Its steps cost twice as much, but allow a higher rate.
            self.peak_rate *= 2
            self.useful_steps = self.useful_steps * 3 // 5

        noise = functools.partial(self.sublayer, keras.layers.Dropout)
        self.embedding: Any = encoder.new_embedding(self)
        self.token_noise = noise("token_noise", token_dropout, noise_shape=(None, None, 1))
        self.feature_noise = noise("feature_noise", dropout)
        self.head = self.task.layer(dtype=wide_dtype(self.compute_dtype), name="head")

    @classmethod
    def for_corpus(
        cls, texts: Any, labels: Any, *, vectors: VectorSource | None = None, **options: Any
    ) -> Self:
        """A model with the labels of a training corpus, and a lower-casing tokenizer for it.

        Args:
            texts: Strings; or for a `TextClassifier`, `(first, second)` pairs of them.
            labels: One for each text, or a list of any number for each text.
            vectors: Pretrained vectors to build on: a text file from GloVe, word2vec or fastText,
                the name or folder of a Hugging Face model, or a dict from words to vectors.
            options: For the constructor. A `TextClassifier` takes `encoder`, to fine-tune: a name
                or folder as `load_pretrained` takes it, or what that returns.
        """
        texts = as_texts(texts)
        if texts and isinstance(texts[0], tuple):
            if "pairs" not in cls.config_keys:
                raise ValueError(f"A `{cls.__name__}` takes no pairs. Use a `TextClassifier`.")
            texts, options = [text for pair in texts for text in pair], {"pairs": True, **options}
        return cls._for_texts(texts, labels, vectors, **options)

    @property
    def task(self) -> OneLabel | SeveralLabels:
        if self.multi_label:
            return SeveralLabels(self.labels, self.thresholds)
        return OneLabel(self.labels)

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            features = self._encoder.build(self)
            if self.embedding:
                self.embedding.build((None, None))
            if not self.head.built:
                self.head.build((None, features))

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        embedded = self.embed(inputs[0] if self.takes_aspects else inputs, training)
        return self.from_embedded(inputs, embedded, training)

    def embed(self, ids: Tensor, training: bool | None) -> Tensor:
        """The first half of `call`. Adversarial training and `faithfulness` step in after it."""
        check_ids(ids)
        return tapped(lambda: self._encoder.embed(self, ids, training), ids)

    def from_embedded(self, inputs: Any, embedded: Tensor, training: bool | None) -> Tensor:
        """The second half of `call`."""
        features = self._encoder.features(self, inputs, embedded, training)
        return self.head(self.feature_noise(features, training=training))

    def dataset(
        self,
        texts: Any,
        labels: Any,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        sample_weight: Any = None,
    ) -> Any:
        """Batches of `(ids, targets)` for `fit`, `evaluate` and `predict`.

        Args:
            shuffle: Group the rows by length, anew in each epoch. Otherwise they keep their order.
            sample_weight: How much each text counts in the loss. It is a batch's third part.
        """
        return self._batches(*self.encode(texts), labels, batch_size, shuffle, sample_weight)

    def probabilities(self, texts: Any) -> np.ndarray:
        """`(texts, labels)` probabilities."""
        return self._probabilities(*self.encode(texts))

    def classify(self, texts: Any) -> list[Any]:
        """The likeliest label of each text, or with `multi_label` the list of its labels."""
        return self.answers(self.probabilities(texts))

    def explain(self, texts: Any, *, method: str | None = "integrated_gradients") -> Any:
        """Each text's label, the words that decided it, and the attention: to show, save or plot.

        Args:
            method: One of `attribute`'s, or None for the attention alone, which is quicker.
        """
        texts = self._rows(texts)
        whole = [row if isinstance(row, str) else " ".join(row) for row in texts]
        return self._explain(method, whole, *self.encode(texts))

    def faithfulness(self, texts: Any, aspects: Any, *, share: float, seed: int) -> Any:
        """What `keras_attn.faithfulness` gives for strings."""
        return deletion.faithfulness(self, texts, aspects, share=share, seed=seed)

    def encode(self, texts: Any) -> tuple[Any, np.ndarray]:
        """Ragged ids for `call`, and what each row costs in tokens."""
        ids = self._tokenize_and_warn(as_tensor(self._rows(texts)))
        return ids, ids.row_lengths().numpy()

    def token_weights(self, found: dict[str, Any]) -> Tensor:
        """From what `attention_weights` finds, the attention that the decision gives each token.

        It has the shape of the ids, with or without an axis of hops or heads after the batch.
        """
        return self._encoder.token_weights(self, found)

    def serving_endpoints(self, warmup: Any) -> Any:
        """What `keras_attn.export` writes."""
        return classifier_endpoints(self, warmup)

    def ids_and_aspect(self, inputs: Any) -> tuple[Any, Any]:
        """The ids among the inputs of `call`, and what is 1 at an aspect's tokens."""
        return inputs if self.takes_aspects else (inputs, ops.zeros_like(inputs))

    def text_tokens(self, ids: Tensor) -> Tensor:
        """True at the ids that spell the text itself: not at padding or a tokenizer's markers."""
        return real_tokens(ids) & ~self.tokenizer.frame.is_marker(ids)

    def answers(self, probabilities: np.ndarray) -> list[Any]:
        """What `classify` gives for `(texts, labels)` probabilities."""
        return self.task.answers(probabilities)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if self.multi_label:
            self.label_counts.update_state(y, y_pred, sample_weight)
        return super().compute_metrics(x, y, y_pred, sample_weight)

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

    def get_config(self) -> dict[str, Any]:
        name = _Name(self.name)
        name.model = weakref.ref(self)
        return {**super().get_config(), **self._encoder.config(self), "name": name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        name = config.get("name")
        config = {**config, "name": name and str(name)}
        if cls.pretrained_encoder and config.get("encoder"):
            config = cls.pretrained_encoder.from_config(config)
        model = super().from_config(config, custom_objects)
        # A clone starts with new weights, but training would never replace frozen word vectors.
        if isinstance(name, _Name) and (source := name.model()):
            both = (x._encoder.fixed_vectors(x) for x in (model, source))
            for ours, theirs in zip(*both, strict=False):
                if ours.shape == theirs.shape:
                    ours.assign(theirs)
        return model

    @classmethod
    def _for_texts(
        cls, texts: Any, labels: Any, vectors: VectorSource | None, **options: Any
    ) -> Self:
        if cls.pretrained_encoder and options.get("encoder") is not None:
            if vectors is not None:
                raise ValueError("An `encoder` has vectors of its own, so leave out `vectors`.")
            return Pretrained.for_corpus(functools.partial(cls._for_labels, None, labels), options)
        texts, labels = as_strings(texts), as_answers(labels)
        if vectors is not None and options.get("subwords"):
            warnings.warn("`subwords` has no effect with `vectors`. Leave it out.", NoEffect, 3)
        options = {**cls._corpus_options(texts, options), **options}
        if vectors is None:
            factor = _WHOLE_WORDS if options.get("subwords") else cls.merge_factor
            tokenizer = Tokenizer.train(texts, lowercase=True, merge_factor=factor)
            return cls._for_labels(tokenizer, labels, **options)
        tokenizer, matrix, trained = pretrained_vocabulary(texts, vectors)
        sizes = (matrix.shape[1], trained)
        model = cls._for_labels(tokenizer, labels, pretrained_sizes=sizes, **options)
        model.embedding.vectors.assign(matrix)
        return model

    @classmethod
    def _for_labels(cls, tokenizer: Any, labels: Any, **options: Any) -> Self:
        """A model for the labels of a corpus: one for each text, or a list."""
        labels = as_answers(labels)
        if not (labels and isinstance(labels[0], list)):
            return cls(tokenizer, sorted(set(labels)), **options)
        names = sorted({name for row in labels for name in row})
        model = cls(tokenizer, names, **{"multi_label": True, **options})
        if not model._encoder.has_own_head:
            # Most labels are rare, and the first steps would go into learning only that.
            having = model.task.targets(labels).sum(axis=0)
            model.head.bias.assign(np.log((having + 1) / (len(labels) - having + 1)))
        return model

    @classmethod
    def _corpus_options(cls, texts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        """What `for_corpus` changes in the constructor's defaults, beside the user's `options`."""
        return {}

    def _set_policy(self, policy: Any) -> None:
        head = self.head.dtype_policy
        super()._set_policy(policy)
        self.head.dtype_policy = head  # Probabilities stay wide.

    def _default_optimizer(self, rate: Any) -> keras.Optimizer:
        return self._encoder.optimizer(self, rate) or super()._default_optimizer(rate)

    def _rows(self, texts: Any) -> list[Any]:
        """Strings, or pairs of them for a model of pairs."""
        if self.pairs:
            return as_pairs(texts)
        rows = as_texts(texts)
        if rows and isinstance(rows[0], tuple) and not self._encoder.has_own_head:
            raise ValueError(
                "`texts` holds pairs, but this model was made for single texts. Give "
                "`TextClassifier.for_corpus` the pairs too, or its constructor `pairs=True`."
            )
        return rows

    def _batches(
        self,
        inputs: Any,
        lengths: np.ndarray,
        labels: Any,
        batch_size: int | None,
        shuffle: bool,
        sample_weight: Any = None,
    ) -> Any:
        targets = self.task.targets(labels)
        check_rows(texts=lengths, labels=targets)
        if batch_size is None:
            batch_size = int(np.clip(len(targets) // _FEWEST_BATCHES, 16, self.largest_batch))
        return length_batches(
            (inputs, targets, *weights_part(sample_weight, lengths)),
            lengths,
            max_rows=checks.size("batch_size", batch_size),
            max_tokens=self.batch_tokens,
            shuffle=shuffle,
            jitter=0.5,  # Length tells of the class, so batches of one length would be biased.
        )

    def _probabilities(self, inputs: Any, lengths: np.ndarray) -> np.ndarray:
        def predict(batch: Any) -> np.ndarray:
            return as_graph(self.__call__, batch).numpy()

        rows = predict_rows(
            predict, inputs, lengths, max_rows=_MOST_ROWS, max_tokens=self.batch_tokens
        )
        return np.array(rows, self.head.compute_dtype).reshape(len(rows), len(self.labels))

    def _explain(self, method: Any, texts: list[str], inputs: Any, lengths: np.ndarray) -> Any:
        check_backend()
        explain_batch = functools.partial(classification.explain_batch, self, method)
        return text_models.explain(explain_batch, texts, inputs, lengths)
