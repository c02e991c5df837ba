"""A classifier of long texts."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.bidirectional_encoder import RNNS
from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.hierarchical import HierarchicalAttention
from keras_attn.ops.tensors import Tensor
from keras_attn.text.explain.protocol import ClassifierMaps
from keras_attn.text.models.base import real_tokens
from keras_attn.text.models.classifier import WholeTextClassifier
from keras_attn.text.sentences import split_sentences, wrap_sentences
from keras_attn.text.tokenizer import Tokenizer, as_tensor


@register
class DocumentClassifier(WholeTextClassifier):
    """`HierarchicalAttention` over the sentences of raw text.

    Sentences end at line breaks and at Western and Chinese stops. `call` takes
    `(batch, sentences, words)` ids.

    Args:
        units, encoder: As in `HierarchicalAttention`.
        token_dropout: The share of tokens left out in training.
        sentence_dropout: The share of sentences left out in training, which also saves their time.
        sentence_length: A sentence of more tokens goes on as a new sentence.
        max_length: Documents are cut to this many sentences, with a warning.
        tokenizer, labels, width, dropout, adversarial, subwords: As in every `Classifier`.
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
        **kwargs: Any,
    ) -> None:
        super().__init__(
            tokenizer, labels, width, units, dropout, token_dropout, max_length, **kwargs
        )
        if encoder not in (None, *RNNS):
            raise ValueError(
                '`encoder` must be "gru", "lstm" or None. A `DocumentClassifier` takes no '
                f"pretrained encoder, but a `TextClassifier` does. Received: {encoder=}"
            )
        self.encoder = encoder
        self.sentence_length = checks.size("sentence_length", sentence_length)
        self.sentence_dropout = checks.rate("sentence_dropout", sentence_dropout)
        self.seed_generator = keras.random.SeedGenerator()
        self.hierarchy = self._sublayer(HierarchicalAttention, "hierarchy", units, encoder=encoder)
        self.build()

    def _build_encoder(self) -> int:
        embedded = (None, None, None, self.width)
        self.hierarchy.build(embedded)
        return self.hierarchy.compute_output_shape(embedded)[-1]

    def features(self, ids: Tensor, embedded: Tensor, training: bool | None) -> Tensor:
        mask = real_tokens(ids)
        if training and self.sentence_dropout:
            mask = ops.logical_and(mask, self._sample_sentences(ops.any(mask, axis=-1))[..., None])
        if training and self.token_dropout:
            mask = ops.logical_and(mask, self._sample_tokens(ids))
        return self.hierarchy(embedded, mask=mask, training=training)

    def attention_maps(self, found: dict[str, Any]) -> ClassifierMaps:
        words, sentences = found["hierarchy"]
        return ClassifierMaps(words * sentences[..., None])

    def _blank_tokens(self, vectors: Tensor) -> Tensor:
        """Tokens are masked instead. Over a long text, blanks add up to a bias towards a class."""
        return vectors

    def _sample_tokens(self, ids: Tensor) -> Tensor:
        """Which tokens to keep."""
        ones = ops.ones(ops.shape(ids), self.compute_dtype)
        kept = self.token_noise(ops.reshape(ones, (-1, 1, 1)), training=True) > 0
        return ops.reshape(kept, ops.shape(ids))

    def _sample_sentences(self, real: Tensor) -> Tensor:
        """Which sentences to keep. A document that has any keeps at least one."""
        noise = keras.random.uniform(ops.shape(real), seed=self.seed_generator)
        highest = ops.max(ops.where(real, noise, 0.0), axis=1, keepdims=True)
        return noise >= ops.minimum(highest, self.sentence_dropout)

    def tokenize(self, text: Tensor) -> tuple[Any, Tensor]:
        ids = self.tokenizer.tokenize(split_sentences(text))
        return self._cut(wrap_sentences(ids, self.sentence_length))

    def encode(self, texts: Any) -> tuple[Any, np.ndarray]:
        ids = self._tokenize_and_warn(as_tensor(self._rows(texts)), unit="sentences")
        return ids, ids.row_lengths().numpy() * self.sentence_length
