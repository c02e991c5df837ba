"""A pretrained model as a classifier's encoder."""

import os
import warnings
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_attn.layers.pooling import AttentionPooling
from keras_attn.ops.tensors import Tensor
from keras_attn.text.explain.protocol import ClassifierMaps
from keras_attn.text.models.base import real_tokens
from keras_attn.text.models.checks import NoEffect
from keras_attn.text.models.encoders import Encoder
from keras_attn.text.pretrained.encoder import PretrainedEncoder
from keras_attn.text.pretrained.loading import load_pretrained
from keras_attn.text.training.optimizers import FineTuningAdam

EncoderSource: TypeAlias = str | os.PathLike[str] | PretrainedEncoder

_DEFAULTS = {"units": 64, "dropout": 0.1, "token_dropout": 0.0}


class Pretrained(Encoder):
    """An `AttentionPooling` of the states of a `PretrainedEncoder`, which is `model.encoder`."""

    def __init__(self, network: Any) -> None:
        self.network = network

    @staticmethod
    def corpus_options(options: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments, from those that `for_corpus` got with an `encoder`."""
        for name in ("width", "subwords", "episodes"):
            if options.pop(name, None):
                warnings.warn(f"`{name}` has no effect with `encoder`. Leave it out.", NoEffect, 4)
        if not isinstance(network := options["encoder"], PretrainedEncoder):
            network = load_pretrained(network, dtype=options.get("dtype"))
        if options.get("max_length", 0) > network.max_length:
            raise ValueError(
                f"This encoder has {network.max_length} positions, so `max_length` can be no more. "
                f"Received: max_length={options['max_length']}"
            )
        # Updating the whole table costs much of a step, and most of its words never come.
        network.embedding.trainable = False
        return _DEFAULTS | options | {"encoder": network, "tokenizer": network.tokenizer}

    def build(self, model: Any) -> int:
        model.peak_rate = 1e-4 * min(1, 384 / model.width) ** 1.5  # 3.5e-5 at BERT-base's width.
        model.useful_steps, model.epoch_range, model.fewest_steps = 1200, (2, 4), 300
        # It is wider and deeper than our own encoders, and keeps more for each token.
        model.open_warmup_steps, model.largest_batch, model.batch_tokens = 100, 32, 4096
        model.encoder = self.network
        model.pooling = model.sublayer(AttentionPooling, "pooling", model.units)
        model.pooling.build((None, None, model.width))
        # It starts as the plain mean, which is what sentence encoders were trained to give.
        model.pooling.queries.assign(ops.zeros_like(model.pooling.queries))
        return model.width

    def features(self, model: Any, inputs: Any, embedded: Tensor, training: Any) -> Tensor:
        states = self.states(model, inputs, embedded, training)
        return model.pooling(states, mask=model.text_tokens(inputs), training=training)

    def states(self, model: Any, ids: Tensor, embedded: Tensor, training: Any) -> Tensor:
        types = model.tokenizer.token_types(ids) if model.pairs or model.takes_aspects else None
        return self.network.from_embedded(embedded, real_tokens(ids), types, training)

    def attention_maps(self, model: Any, found: dict[str, Any]) -> ClassifierMaps:
        *encoder, pooling = found.values()
        return ClassifierMaps(pooling, "", encoder)

    def settle(self, tokenizer: Any, width: int, max_length: int) -> tuple[Any, int, int]:
        network = self.network
        if not isinstance(network, PretrainedEncoder) or tokenizer is not network.tokenizer:
            raise ValueError(
                "The constructor takes an encoder from `load_pretrained`, with "
                "`encoder.tokenizer` as the tokenizer. `for_corpus` also takes its name."
            )
        return tokenizer.with_zero_padding(), network.width, min(max_length, network.max_length)

    def new_embedding(self, model: Any) -> None:
        return None

    def embed(self, model: Any, ids: Tensor, training: Any) -> Tensor:
        vectors = self.network.embedding(self.network.tokenizer.traded(ids))
        return model.token_noise(vectors, training=training)

    def optimizer(self, model: Any, rate: Any) -> keras.Optimizer:
        new = {"new_layers": ["pooling", "head"], "factor": 3e-3 / model.peak_rate}
        return FineTuningAdam(rate, **new, epsilon=1e-8, global_clipnorm=1.0)

    def config(self, model: Any) -> dict[str, Any]:
        # The network holds the tokenizer.
        return {"encoder": keras.saving.serialize_keras_object(self.network), "tokenizer": None}
