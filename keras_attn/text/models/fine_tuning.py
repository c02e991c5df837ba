"""What changes in a classifier when a pretrained encoder takes the place of its own."""

import os
import warnings
from collections.abc import Sized
from typing import Any, Self, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_attn.data.vectors.vocabulary import VectorSource
from keras_attn.layers.pooling import AttentionPooling
from keras_attn.ops.tensors import Tensor
from keras_attn.text.models.base import real_tokens
from keras_attn.text.models.checks import NoEffect, check_ids
from keras_attn.text.models.classifier_base import Classifier
from keras_attn.text.pretrained.encoder import PretrainedEncoder
from keras_attn.text.pretrained.loading import load_pretrained
from keras_attn.text.training.optimizers import FineTuningAdam

EncoderSource: TypeAlias = str | os.PathLike[str] | PretrainedEncoder

_DEFAULTS = {"units": 64, "dropout": 0.1, "token_dropout": 0.0}
_WITHOUT_EFFECT = ("width", "subwords", "episodes")
_USEFUL_STEPS, _EPOCH_RANGE = 1200, (2, 4)
_FEWEST_STEPS, _MOST_EPOCHS = 300, 20  # For a corpus of a few hundred texts.


class FineTunable(Classifier):
    """A classifier that can be an `AttentionPooling` and a head on a pretrained encoder.

    Args:
        encoder: From `load_pretrained`. It is trained in place, and `tokenizer` must be its own.
            It sets `width`, and `max_length` is at most its own.
    """

    def __init__(
        self,
        tokenizer: Any,
        labels: Any,
        width: int,
        units: int,
        dropout: float,
        token_dropout: float,
        max_length: int,
        *,
        encoder: PretrainedEncoder | None = None,
        **kwargs: Any,
    ) -> None:
        self.fine_tunes = encoder is not None
        if encoder is not None:
            if not isinstance(encoder, PretrainedEncoder) or tokenizer is not encoder.tokenizer:
                raise ValueError(
                    "The constructor takes an encoder from `load_pretrained`, with "
                    "`encoder.tokenizer` as the tokenizer. `for_corpus` also takes its name."
                )
            tokenizer, width = tokenizer.with_zero_padding(), encoder.width
            max_length = min(max_length, encoder.max_length)
        super().__init__(
            tokenizer, labels, width, units, dropout, token_dropout, max_length, **kwargs
        )
        if encoder is not None:
            self.encoder = encoder
            self.pooling = self._sublayer(AttentionPooling, "pooling", units)
            self.peak_rate = 1e-4 * min(1, 384 / width) ** 1.5  # 3.5e-5 at BERT-base's width.

    @classmethod
    def _for_texts(
        cls, texts: Any, labels: Any, vectors: VectorSource | None, **options: Any
    ) -> Self:
        if (encoder := options.pop("encoder", None)) is None:
            return super()._for_texts(texts, labels, vectors, **options)
        if vectors is not None:
            raise ValueError("An `encoder` has vectors of its own, so leave out `vectors`.")
        for name in _WITHOUT_EFFECT:
            if options.pop(name, None):
                warnings.warn(f"`{name}` has no effect with `encoder`. Leave it out.", NoEffect, 3)
        if not isinstance(encoder, PretrainedEncoder):
            encoder = load_pretrained(encoder, dtype=options.get("dtype"))
        if options.get("max_length", 0) > encoder.max_length:
            raise ValueError(
                f"This encoder has {encoder.max_length} positions, so `max_length` can be no more. "
                f"Received: max_length={options['max_length']}"
            )
        # Updating the whole table costs much of a step, and most of its words never come.
        encoder.embedding.trainable = False
        return cls._for_labels(encoder.tokenizer, labels, encoder=encoder, **_DEFAULTS | options)

    def embed(self, ids: Tensor, training: bool | None) -> Tensor:
        if not self.fine_tunes:
            return super().embed(ids, training)
        check_ids(ids)
        vectors = self.encoder.embedding(self.encoder.tokenizer.traded(ids))
        return self._blank_tokens(vectors) if training and self.token_dropout else vectors

    def text_tokens(self, ids: Tensor) -> Tensor:
        return real_tokens(ids) & ~self.tokenizer.frame.is_marker(ids)

    def suggest_epochs(self, batches: Sized) -> int:
        if not self.fine_tunes:
            return super().suggest_epochs(batches)
        usual = np.clip(round(_USEFUL_STEPS / len(batches)), *_EPOCH_RANGE)
        return int(max(usual, min(round(_FEWEST_STEPS / len(batches)), _MOST_EPOCHS)))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["encoder"]
        if self.fine_tunes:
            del config["tokenizer"]  # The encoder holds it.
            config["encoder"] = keras.saving.serialize_keras_object(self.encoder)
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        if "encoder" in config:
            encoder = keras.saving.deserialize_keras_object(config["encoder"])
            return cls._made_quietly({**config, "encoder": encoder, "tokenizer": encoder.tokenizer})
        return super().from_config(config, custom_objects)

    def _pooled(
        self, ids: Tensor, embedded: Tensor, pooled: Tensor, pairs: bool, training: bool | None
    ) -> tuple[Tensor, Tensor]:
        """The encoder's states, and their weighted mean over the `pooled` tokens."""
        types = self.tokenizer.token_types(ids) if pairs else None
        states = self.encoder.from_embedded(embedded, real_tokens(ids), types, training)
        return states, self.pooling(states, mask=pooled, training=training)

    def _build_pooling(self) -> int:
        self.pooling.build((None, None, self.width))
        # It starts as the plain mean, which is what sentence encoders were trained to give.
        self.pooling.queries.assign(ops.zeros_like(self.pooling.queries))
        return self.width

    def _make_embedding(self) -> keras.Layer | None:
        return None if self.fine_tunes else super()._make_embedding()

    def _default_batch_size(self, rows: int) -> int:
        size = super()._default_batch_size(rows)
        return min(size, 32) if self.fine_tunes else size

    def _batch_tokens(self) -> int:
        # An encoder is wider and deeper than our own, and keeps more for each token.
        return 4096 if self.fine_tunes else super()._batch_tokens()

    def _default_optimizer(self, total_steps: int | None) -> keras.Optimizer:
        if not self.fine_tunes:
            return super()._default_optimizer(total_steps)
        return FineTuningAdam(
            self._default_rate(total_steps, open_warmup_steps=100),
            new_layers=[self.pooling.name, self.head.name],
            factor=3e-3 / self.peak_rate,
            epsilon=1e-8,
            global_clipnorm=1.0,
        )
