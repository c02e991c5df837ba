"""What the classifiers share: texts in, an embedding, an encoder, a head, and answers out."""

import functools
import weakref
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.ops.tensors import Tensor, wide_dtype
from keras_attn.text import explaining, serving
from keras_attn.text.batches import length_batches, predict_rows
from keras_attn.text.graphs import as_graph
from keras_attn.text.inputs import as_answers, as_labels, as_texts, check_rows, weights_part
from keras_attn.text.models.adversarial import adversarial_step, tapped
from keras_attn.text.models.base import TextModel, check_ids, real_tokens, warn_if_unused
from keras_attn.text.models.embeddings import new_embedding
from keras_attn.text.models.heads import LabelCounts, OneLabel, SeveralLabels
from keras_attn.text.tokenizer import Tokenizer, as_tensor, own_tokenizer, squeeze_spaces
from keras_attn.text.training.replicas import overriding
from keras_attn.text.vocabulary import VectorSource, pretrained_vocabulary

_FEWEST_BATCHES = 80
_MOST_ROWS = 512  # Of a batch that predicts. Each batch costs oneDNN new kernels.
_WHOLE_WORDS = 8.0  # The `merge_factor` where long pieces share what short ones learn.


class Encoder:
    """The way from ids to one vector. Its layers are the model's, where saved files have them."""

    network: Any = None  # A pretrained one, which brings its own tokenizer and embedding.
    has_own_head = False  # Whether the model's head came trained, from a checkpoint.

    def build(self, model: Any) -> int:
        """Give the model its layers and its training defaults. Returns the width of `features`."""
        raise NotImplementedError

    def features(self, model: Any, inputs: Any, embedded: Tensor, training: Any) -> Tensor:
        raise NotImplementedError

    def token_weights(self, model: Any, last_weights: Any) -> Tensor:
        return last_weights

    def text_ids(self, model: Any, text: Tensor) -> Any:
        return model.tokenizer.tokenize(squeeze_spaces(text))

    def embed(self, model: Any, ids: Tensor, training: Any) -> Tensor:
        vectors = model.token_noise(model.embedding(ids), training=training)
        return model.feature_noise(vectors, training=training)

    def config(self, model: Any) -> dict[str, Any]:
        return {"encoder": None} if model.pretrained_encoder else {}


class _Name(str):
    """A model's name in its config. `clone_model` hands it on as it is, a file as plain text."""

    model: weakref.ref

    def __reduce__(self) -> tuple:
        return str, (str(self),)


class Classifier(TextModel):
    """A subclass chooses the `Encoder`, and ends its constructor with `build`."""

    takes_aspects = pairs = _in_summary = False
    open_warmup_steps = 1
    peak_rate = 5e-3
    useful_steps = 1000
    epoch_range = (3, 14)
    largest_batch = 32  # The default batch size, which shrinks for a small corpus.
    batch_tokens = 32_000  # What bounds the memory of a batch of long texts.
    embedding_stddev: ClassVar[float] = 0.03
    merge_factor: ClassVar[float] = 2.0
    pretrained_encoder: ClassVar[Any] = None  # The `Encoder` for one from `load_pretrained`.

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
        if not (network := encoder.network):
            own_tokenizer(tokenizer)
        elif tokenizer not in (None, network.tokenizer):
            raise ValueError("With an `encoder`, `tokenizer` must be None or `encoder.tokenizer`.")
        else:
            tokenizer, width = network.tokenizer.with_zero_padding(), network.width
            max_length = min(max_length, network.max_length)
        super().__init__(tokenizer, max_length, **kwargs)
        self._encoder, self.labels = encoder, as_labels(labels)
        self.width, self.units = checks.size("width", width), checks.size("units", units)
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
            self.peak_rate, self.useful_steps = self.peak_rate * 2, self.useful_steps * 3 // 5

        noise = functools.partial(self.sublayer, keras.layers.Dropout)
        self.embedding: Any = None if network else new_embedding(self)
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
            options: For the constructor, such as a pretrained `encoder` to fine-tune.
        """
        texts, labels = as_texts(texts), as_answers(labels)
        if texts and isinstance(texts[0], tuple):
            if "pairs" not in cls.config_keys:
                raise ValueError(f"A `{cls.__name__}` takes no pairs. Use a `TextClassifier`.")
            texts, options = [text for pair in texts for text in pair], {"pairs": True, **options}
        if several := bool(labels) and isinstance(labels[0], list):
            options.setdefault("multi_label", True)
        names = sorted({name for row in labels for name in row} if several else set(labels))
        if not cls.pretrained_encoder or options.get("encoder") is None:
            warn_if_unused("subwords", vectors is not None and options.get("subwords"), "`vectors`")
            model = cls._untrained(texts, names, vectors, options)
        elif vectors is not None:
            raise ValueError("An `encoder` has vectors of its own, so leave out `vectors`.")
        else:
            model = cls.pretrained_encoder.for_corpus(cls, names, options)
        if several and not model._encoder.has_own_head:
            # Most labels are rare, and the first steps would go into learning only that.
            having = model.task.targets(labels).sum(axis=0)
            model.head.bias.assign(np.log((having + 1) / (len(labels) - having + 1)))
        return model

    @property
    def task(self) -> Any:
        return (SeveralLabels if self.multi_label else OneLabel)(self)

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            features = self._encoder.build(self)
            if self.embedding:
                self.embedding.build((None, None))
            if not self.head.built:
                self.head.build((None, features))

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        embedded = self.embed(inputs[0] if self.takes_aspects else inputs, training)
        features = self._encoder.features(self, inputs, embedded, training)
        return self.head(self.feature_noise(features, training=training))

    def embed(self, ids: Tensor, training: bool | None) -> Tensor:
        """The first half of `call`, after which adversarial training steps in."""
        check_ids(ids)
        return tapped(lambda: self._encoder.embed(self, ids, training), ids)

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
        return self._batches(self.encode(texts), labels, batch_size, shuffle, sample_weight)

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
        texts = as_texts(texts, self.pairs)
        whole = [row if isinstance(row, str) else " ".join(row) for row in texts]
        return explaining.classified(self, method, whole, *self.encode(texts))

    def faithfulness(self, texts: Any, aspects: Any, *, share: float, seed: int) -> Any:
        """What `keras_attn.faithfulness` gives for strings."""
        return explaining.faithfulness(self, texts, aspects, share=share, seed=seed)

    def encode(self, texts: Any) -> tuple[Any, np.ndarray]:
        """Ragged ids for `call`, and what each row costs in tokens."""
        ids = self._tokenize_and_warn(self._as_tensor(texts))
        return ids, ids.row_lengths().numpy()

    def token_weights(self, found: dict[str, Any]) -> Tensor:
        """From what `attention_weights` finds, a weight for each id, perhaps for several hops."""
        return self._encoder.token_weights(self, [*found.values()][-1])

    def serving_endpoints(self, warmup: Any) -> Any:
        tokens = self.max_length * getattr(self, "sentence_length", 1)
        more = ["aspect"] * self.takes_aspects + ["text_pair"] * self.pairs
        return serving.endpoints(functools.partial(serving.classify, self), tokens, warmup, *more)

    def ids_and_aspect(self, inputs: Any) -> tuple[Any, Any]:
        return inputs if self.takes_aspects else (inputs, ops.zeros_like(inputs))

    def text_tokens(self, ids: Tensor) -> Tensor:
        """True at the ids that spell the text itself: not at padding or a tokenizer's markers."""
        return real_tokens(ids) & ~self.tokenizer.frame.is_marker(ids)

    def answers(self, probabilities: np.ndarray) -> list[Any]:
        return self.task.answers(probabilities)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if self.multi_label:
            self.label_counts.update_state(y, y_pred, sample_weight)
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        with overriding(self, _in_summary=True):
            super().summary(*args, **kwargs)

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
        if cls.pretrained_encoder and config.get("encoder"):
            config = cls.pretrained_encoder.from_config(config)
        model = super().from_config({**config, "name": name and str(name)}, custom_objects)
        # A clone starts with new weights, but training would never replace frozen word vectors.
        if isinstance(name, _Name) and (source := name.model()):
            for ours, theirs in zip(model._fixed_vectors(), source._fixed_vectors(), strict=False):
                if ours.shape == theirs.shape:
                    ours.assign(theirs)
        return model

    @classmethod
    def _untrained(cls, texts: list[str], names: list[str], vectors: Any, options: dict) -> Self:
        if vectors is None:
            factor = _WHOLE_WORDS if options.get("subwords") else cls.merge_factor
            tokenizer = Tokenizer.train(texts, lowercase=True, merge_factor=factor)
            return cls(tokenizer, names, **options)
        tokenizer, matrix, trained = pretrained_vocabulary(texts, vectors)
        model = cls(tokenizer, names, pretrained_sizes=(matrix.shape[1], trained), **options)
        model.embedding.vectors.assign(matrix)
        return model

    def _fixed_vectors(self) -> list[keras.Variable]:
        if self._encoder.network:
            return self.encoder.embedding.non_trainable_weights
        return [x for x in self.embedding.weights if x.name in ("vectors", "scales")]

    def _set_policy(self, policy: Any) -> None:
        head = self.head.dtype_policy
        super()._set_policy(policy)
        self.head.dtype_policy = head  # Probabilities stay wide.

    def _as_tensor(self, texts: Any) -> Tensor:
        text = as_tensor(as_texts(texts, self.pairs))
        if text.shape.rank == 2 and not (self.pairs or self._encoder.has_own_head):
            raise ValueError(
                "`texts` holds pairs, but this model was made for single texts. Give "
                "`TextClassifier.for_corpus` the pairs too, or its constructor `pairs=True`."
            )
        return text

    def _batches(self, encoded: tuple, labels: Any, size: Any, shuffle: bool, weights: Any) -> Any:
        (inputs, lengths), targets = encoded, self.task.targets(labels)
        check_rows(texts=lengths, labels=targets)
        usual = int(np.clip(len(targets) // _FEWEST_BATCHES, 16, self.largest_batch))
        size = checks.optional_size("batch_size", size) or usual
        rows = (inputs, targets, *weights_part(weights, lengths))
        # Length tells of the class, so batches of one length would be biased.
        return length_batches(rows, lengths, size, self.batch_tokens, shuffle, jitter=0.5)

    def _probabilities(self, inputs: Any, lengths: np.ndarray) -> np.ndarray:
        limits = {"max_rows": _MOST_ROWS, "max_tokens": self.batch_tokens}
        rows = predict_rows(lambda x: as_graph(self.__call__, x).numpy(), inputs, lengths, **limits)
        return np.array(rows, self.head.compute_dtype).reshape(len(rows), len(self.labels))
