"""A classifier of long texts."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.hierarchical import HierarchicalAttention
from keras_attn.ops.tensors import Tensor
from keras_attn.text.models.base import real_tokens, register
from keras_attn.text.models.classifier import Classifier, Encoder
from keras_attn.text.strings import split_sentences, wrap_sentences
from keras_attn.text.tokenizer import Tokenizer


@register
class DocumentClassifier(Classifier):
    """`HierarchicalAttention` over raw text. `call` takes `(batch, sentences, words)` ids.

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
