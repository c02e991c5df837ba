"""A classifier of short and medium texts."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.ops import target
from keras_attn.ops.tensors import Tensor
from keras_attn.text.explain.protocol import ClassifierMaps
from keras_attn.text.models.base import real_tokens
from keras_attn.text.models.checks import size_if_used
from keras_attn.text.models.classifier import WholeTextClassifier
from keras_attn.text.models.encoders import ENCODERS
from keras_attn.text.models.fine_tuning import FineTunable
from keras_attn.text.sentences import squeeze_spaces
from keras_attn.text.tokenizer import Tokenizer, as_tensor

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
class TextClassifier(FineTunable, WholeTextClassifier):
    """Embedding, encoder, attention, softmax. `call` takes `(batch, steps)` ids.

    Args:
        architecture: One of
            "lstm": a BiLSTM under `AttentionPooling`;
            "structured": a BiLSTM under `StructuredSelfAttention` with `heads` hops;
            "multidim": a BiLSTM, `MultiDimensionalAttention` and pooling, in `heads` groups;
            "transformer": two `TransformerBlock`s under `AttentionPooling`.
        units: The width of each direction of the LSTM, or half the feed-forward width.
        heads: The number of hops, groups or heads, 4 by default. "lstm" has none.
        max_length: Texts are cut to this many tokens, with a warning.
        pairs: A row is two texts, with a marker between their ids. A pretrained encoder reads
            them together. Any other reads each alone, and the head gets `[u; v; |u - v|; u ⊙ v]`.
        encoder: A pretrained one in place of `architecture`, as in `FineTunable`.
        tokenizer, labels, width, dropout, token_dropout, adversarial, subwords, multi_label: As
            in every `Classifier`.
    """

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
        heads: int | None = None,
        dropout: float = 0.5,
        token_dropout: float = 0.1,
        max_length: int = 512,
        pairs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            tokenizer, labels, width, units, dropout, token_dropout, max_length, **kwargs
        )
        self.architecture = checks.option("architecture", architecture, (*ENCODERS,))
        self.pairs = checks.flag("pairs", pairs)
        unused = None if ENCODERS[architecture].head_name else f"{architecture=}"
        self.heads = size_if_used("heads", heads, 4, "`encoder`" if self.fine_tunes else unused)
        self.tokenizer.frame.check_room(self.max_length, 1 + self.pairs)
        if not self.fine_tunes:
            self._make_stages()
        elif architecture != "lstm":
            raise ValueError(f"`encoder` takes the place of {architecture=}. Leave one out.")
        self.build()

    def _make_stages(self) -> None:
        encoder = ENCODERS[self.architecture]
        if not encoder.recurrent:
            self.peak_rate = 2e-3
        elif self.adversarial:
            self.peak_rate, self.epoch_range = 2e-2 * min(1, 64 / self.units), (3, 8)
        layers = encoder.layers(self, self._sublayer)
        self._stage_names = [layer.name for layer in layers]
        for layer in layers:
            setattr(self, layer.name, layer)

    @classmethod
    def _corpus_options(cls, texts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        name = checks.option("architecture", options.get("architecture", "lstm"), (*ENCODERS,))
        if ENCODERS[name].recurrent:
            return _RECURRENT_OPTIONS
        return {"width": 128} if len(texts) < _SMALL_CORPUS else {}

    def features(self, ids: Tensor, embedded: Tensor, training: bool | None) -> Tensor:
        if self.fine_tunes:
            return self._pooled(ids, embedded, self.text_tokens(ids), self.pairs, training)[1]
        if not self.pairs:
            return self._read(embedded, real_tokens(ids), training)
        # Each row is read twice, with one of its texts masked.
        text, second = self.text_tokens(ids), self.tokenizer.frame.in_second(ids)
        masks = ops.stack([text & ~second, text & second], axis=1)
        twice = ops.repeat(embedded, 2, axis=0)
        both = self._read(twice, ops.reshape(masks, ops.shape(twice)[:2]), training)
        u, v = both[::2], both[1::2]
        return ops.concatenate([u, v, ops.abs(u - v), u * v], axis=-1)

    def _read(self, x: Tensor, mask: Tensor, training: bool | None) -> Tensor:
        residual = ENCODERS[self.architecture].residual
        with target.resolved(longest=self.max_length, by_length=bool(training)):
            for name in self._stage_names:
                y = getattr(self, name)(x, mask=mask, training=training)
                x = x + y if name in residual else y
        return ops.reshape(x, (-1, math.prod(x.shape[1:])))

    def _build_encoder(self) -> int:
        if self.fine_tunes:
            return self._build_pooling()
        shape: Any = (None, None, self.width)
        for name in self._stage_names:
            getattr(self, name).build(shape)
            shape = getattr(self, name).compute_output_shape(shape)
        return math.prod(shape[1:]) * (4 if self.pairs else 1)

    def attention_maps(self, found: dict[str, Any]) -> ClassifierMaps:
        *encoder, pooling = found.values()
        if self.pairs and not self.fine_tunes:  # Each of the two readings is zero at the other.
            encoder = [weights[::2] + weights[1::2] for weights in encoder]
            pooling = (pooling[::2] + pooling[1::2]) / 2
        return ClassifierMaps(pooling, ENCODERS[self.architecture].head_name or "", encoder)

    def tokenize(self, text: Tensor) -> tuple[Any, Tensor]:
        """From a string for each row, or with `pairs` from `(batch, 2)` strings."""
        import tensorflow as tf

        texts = tf.unstack(tf.reshape(text, (-1, 2)), axis=1) if self.pairs else [text]
        ids = [self.tokenizer.plain_ids(squeeze_spaces(part)) for part in texts]
        return self.tokenizer.frame.around(ids, self.max_length)

    def encode(self, texts: Any) -> tuple[Any, np.ndarray]:
        ids = self._tokenize_and_warn(as_tensor(self._rows(texts)))
        return ids, ids.row_lengths().numpy()
