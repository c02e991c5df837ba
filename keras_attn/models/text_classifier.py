"""A classifier of short and medium texts."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_attn.explain.protocol import ClassifierMaps
from keras_attn.layers.bidirectional_encoder import BidirectionalEncoder
from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.multi_dimensional import MultiDimensionalAttention
from keras_attn.layers.pooling import AttentionPooling
from keras_attn.layers.structured import StructuredSelfAttention
from keras_attn.layers.transformer_stack import TransformerStack
from keras_attn.models.base import real_tokens
from keras_attn.models.classifier import WholeTextClassifier
from keras_attn.ops.tensors import Tensor
from keras_attn.text.inputs import as_strings
from keras_attn.text.sentences import squeeze_spaces
from keras_attn.text.tokenizer import Tokenizer, as_tensor

ARCHITECTURES = ("lstm", "structured", "multidim", "transformer")
_SMALL_CORPUS = 4000  # Texts.
# What `for_corpus` gives a BiLSTM. The constructor's own defaults are those of the Transformer.
_RECURRENT_OPTIONS = {
    "width": 128,
    "units": 64,
    "dropout": 0.2,
    "token_dropout": 0.15,
    "adversarial": 0.08,
    "subwords": True,
}


@register
class TextClassifier(WholeTextClassifier):
    """Embedding, encoder, attention, softmax. `call` takes `(batch, steps)` ids.

    Args:
        tokenizer: From `Tokenizer.train`.
        labels: The names of the classes, in the order of the probabilities.
        architecture: One of
            "lstm": a BiLSTM under `AttentionPooling`;
            "structured": a BiLSTM under `StructuredSelfAttention` with `heads` hops;
            "multidim": a BiLSTM, `MultiDimensionalAttention` and pooling, in `heads` groups;
            "transformer": two `TransformerBlock`s under `AttentionPooling`.
        width: That of the embedding.
        units: The width of each direction of the LSTM, or half the feed-forward width.
        heads: The number of hops, groups or heads.
        dropout: The rate on the embedding and on the pooled vector.
        token_dropout: The share of whole tokens blanked in training.
        max_length: Texts are cut to this many tokens, with a warning.
        adversarial, subwords: As in every `Classifier`.
    """

    config_keys = (*WholeTextClassifier.config_keys, "architecture", "heads")
    weight_decay = 0.05
    useful_steps = 6000
    largest_batch = 64
    embedding_stddev = 0.1
    merge_factor = 1.3

    def __init__(
        self,
        tokenizer: Tokenizer,
        labels: Any,
        *,
        architecture: str = "lstm",
        width: int = 256,
        units: int = 128,
        heads: int = 4,
        dropout: float = 0.5,
        token_dropout: float = 0.1,
        max_length: int = 512,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            tokenizer,
            labels,
            width=width,
            units=units,
            dropout=dropout,
            token_dropout=token_dropout,
            max_length=max_length,
            **kwargs,
        )
        self.architecture = checks.option("architecture", architecture, ARCHITECTURES)
        self.heads = checks.size("heads", heads)
        if architecture == "transformer":
            self.peak_rate = 2e-3
            self.encoder = self._sublayer(
                TransformerStack, "encoder", 2, heads, 2 * units, 0.1, max_length
            )
        else:
            self.encoder = self._sublayer(BidirectionalEncoder, "encoder", units)
            if self.adversarial:
                self.peak_rate = 2e-2 * min(1, 64 / units)
                self.epoch_range = (3, 8)
        if architecture == "multidim":
            self.mixing = self._sublayer(MultiDimensionalAttention, "mixing", heads)
        if architecture == "structured":
            self.pooling = self._sublayer(
                StructuredSelfAttention, "pooling", units, heads, penalty=0.01
            )
        else:
            groups = heads if architecture == "multidim" else 1
            self.pooling = self._sublayer(AttentionPooling, "pooling", units, groups=groups)
        self.build()

    @classmethod
    def _corpus_options(cls, texts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        if options.get("architecture") != "transformer":
            return _RECURRENT_OPTIONS
        return {"width": 128} if len(texts) < _SMALL_CORPUS else {}

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        self.encoder.build((None, None, self.width))
        encoded = self.encoder.compute_output_shape((None, None, self.width))
        if self.architecture == "multidim":
            self.mixing.build(encoded)
        self.pooling.build(encoded)
        self._build_ends(math.prod(self.pooling.compute_output_shape(encoded)[1:]))

    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        return self.from_embedded(ids, self.embed(ids, training), training)

    def from_embedded(self, ids: Tensor, embedded: Tensor, training: bool | None) -> Tensor:
        mask = real_tokens(ids)
        encoded = self.encoder(embedded, mask=mask, training=training)
        if self.architecture == "multidim":
            encoded = encoded + self.mixing(encoded, mask=mask, training=training)
        pooled = self.pooling(encoded, mask=mask, training=training)
        return self._decide(ops.reshape(pooled, (-1, math.prod(pooled.shape[1:]))), training)

    def attention_maps(self, found: dict[str, Any]) -> ClassifierMaps:
        *encoder, pooling = found.values()
        row_name = "hop" if self.architecture == "structured" else "group"
        return ClassifierMaps(pooling, row_name, encoder)

    def tokenize(self, text: Tensor) -> tuple[Any, Tensor]:
        return super().tokenize(squeeze_spaces(text))

    def encode(self, texts: Any) -> tuple[Any, np.ndarray]:
        ids = self._tokenize_and_warn(as_tensor(as_strings(texts)))
        return ids, ids.row_lengths().numpy()
