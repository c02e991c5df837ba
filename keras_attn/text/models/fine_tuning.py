"""A pretrained model as a classifier's encoder."""

import os
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_attn.layers.pooling import AttentionPooling
from keras_attn.ops.tensors import Tensor
from keras_attn.text.models.base import real_tokens
from keras_attn.text.models.checks import NoEffect
from keras_attn.text.models.encoders import Encoder
from keras_attn.text.pretrained.encoder import BATCH_TOKENS, PretrainedEncoder
from keras_attn.text.pretrained.heads import Head
from keras_attn.text.pretrained.loading import load_pretrained
from keras_attn.text.pretrained_tokenizer import check_positions
from keras_attn.text.training.optimizers import FineTuningAdam

EncoderSource: TypeAlias = str | os.PathLike[str] | PretrainedEncoder

_DEFAULTS = {"units": 64, "dropout": 0.1, "token_dropout": 0.0}


class Pretrained(Encoder):
    """An `AttentionPooling` of the states of a `PretrainedEncoder`, which is `model.encoder`.

    Args:
        network: It becomes the model's own.
        splits_markers: Read a marker that is written in a text, such as "[MASK]", as plain text.
    """

    def __init__(self, network: PretrainedEncoder, splits_markers: bool = False) -> None:
        self.network, self.splits_markers = network, splits_markers
        network.head = network.sentences = None  # Neither fits it once it is trained further.
        network.infers_types = True

    @classmethod
    def of(cls, source: Any, labels: list[str], multi_label: bool, dtype: Any) -> "Pretrained":
        """From a constructor's `encoder`: with the checkpoint's head, if that is for `labels`."""
        if isinstance(source, Pretrained):
            return source
        if isinstance(source, PretrainedEncoder):
            head, network = source.head, source.copy()  # Or two models would train each other.
        else:
            network = load_pretrained(source, dtype=dtype)
            head = network.head
        if head is None:
            return cls(network)
        alike = sorted(head.labels) == sorted(labels) and head.multi_label == multi_label
        if alike and cls is Pretrained:
            return WithHead(network, head.activation, head)
        kind = "any number" if head.multi_label else "one"
        what = (
            f"gives a text {kind} of {head.labels!r:.200}" if head.labels else f"is a {head.name}"
        )
        warnings.warn(f"This model starts a new head, since the checkpoint's {what}.", stacklevel=3)
        return cls(network)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """A model's config, with an `Encoder` in place of the entries that `config` gave."""
        config = dict(config)
        network = keras.saving.deserialize_keras_object(config["encoder"])
        pooler, splits = config.pop("pooler", None), config.pop("splits_markers", True)
        return {**config, "encoder": WithHead(network, pooler) if pooler else cls(network, splits)}

    @staticmethod
    def for_corpus(make: Callable, options: dict[str, Any]) -> Any:
        """`make(**options)`, with the defaults that suit fine-tuning."""
        for name in ("width", "subwords", "episodes"):
            if options.pop(name, None):
                warnings.warn(f"`{name}` has no effect with `encoder`. Leave it out.", NoEffect, 4)
        model = make(**_DEFAULTS | options)
        check_positions(options.get("max_length", 0), model.encoder.max_length)
        # Updating the whole table costs much of a step, and most of its words never come.
        model.encoder.embedding.trainable = False
        return model

    def build(self, model: Any) -> int:
        model.peak_rate = 1e-4 * min(1, 384 / model.width) ** 1.5  # 3.5e-5 at BERT-base's width.
        model.useful_steps, model.epoch_range, model.fewest_steps = 1200, (2, 4), 300
        # It is wider and deeper than our own encoders, and keeps more for each token.
        model.open_warmup_steps, model.largest_batch, model.batch_tokens = 100, 32, BATCH_TOKENS
        model.encoder = self.network
        self._add_pooling(model)
        return model.width

    def features(self, model: Any, inputs: Any, embedded: Tensor, training: Any) -> Tensor:
        states = self.states(model, inputs, embedded, training)
        return model.pooling(states, mask=model.text_tokens(inputs), training=training)

    def states(self, model: Any, ids: Tensor, embedded: Tensor, training: Any) -> Tensor:
        types = model.tokenizer.token_types(ids) if self._reads_pairs(model) else None
        return self.network.from_embedded(embedded, real_tokens(ids), types, training)

    def token_weights(self, model: Any, found: dict[str, Any]) -> Tensor:
        return [*found.values()][-1]

    def settle(self, tokenizer: Any, width: int, max_length: int) -> tuple[Any, int, int]:
        network = self.network
        if tokenizer not in (None, network.tokenizer):
            raise ValueError("With an `encoder`, `tokenizer` must be None or `encoder.tokenizer`.")
        length = min(max_length, network.max_length)
        return network.tokenizer.with_zero_padding(), network.width, length

    def new_embedding(self, model: Any) -> None:
        return None

    def text_ids(self, model: Any, text: Tensor) -> Any:
        if self.splits_markers:
            return super().text_ids(model, text)
        return model.tokenizer.marked_ids(text, disguised=True)

    def fixed_vectors(self, model: Any) -> list[keras.Variable]:
        return self.network.embedding.non_trainable_weights

    def embed(self, model: Any, ids: Tensor, training: Any) -> Tensor:
        vectors = self.network.embedding(
            self.network.tokenizer.traded(model.tokenizer.undisguised(ids))
        )
        return model.token_noise(vectors, training=training)

    def optimizer(self, model: Any, rate: Any) -> keras.Optimizer:
        names = [] if self.has_own_head else ["pooling", "head"]
        new = {"new_layers": names, "factor": 3e-3 / model.peak_rate}
        return FineTuningAdam(rate, **new, epsilon=1e-8, global_clipnorm=1.0)

    def config(self, model: Any) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)  # It holds the tokenizer.
        del network["config"]["infers_types"]  # A checkpoint resumes only with the same entry.
        return {"encoder": network, "tokenizer": None, "splits_markers": self.splits_markers}

    def _add_pooling(self, model: Any) -> None:
        model.pooling = model.sublayer(AttentionPooling, "pooling", model.units)
        model.pooling.build((None, None, model.width))
        # It starts as the plain mean, which is what sentence encoders were trained to give.
        model.pooling.queries.assign(ops.zeros_like(model.pooling.queries))

    def _reads_pairs(self, model: Any) -> bool:
        return model.pairs or model.takes_aspects or self.has_own_head


class WithHead(Pretrained):
    """A dense layer on the first token's state, as in a checkpoint's own head.

    Args:
        pooler: That layer's activation.
        head: What it and the model's head start from.
    """

    has_own_head = True

    def __init__(self, network: PretrainedEncoder, pooler: str, head: Head | None = None) -> None:
        super().__init__(network)
        self.pooler, self.head = pooler, head

    def features(self, model: Any, inputs: Any, embedded: Tensor, training: Any) -> Tensor:
        first = ops.argmax(ops.cast(real_tokens(inputs), "int32"), axis=1)[:, None, None]
        states = self.states(model, inputs, embedded, training)
        return model.pooling(ops.take_along_axis(states, first, axis=1)[:, 0])

    def token_weights(self, model: Any, found: dict[str, Any]) -> Tensor:
        return [*found.values()][-1][:, :, 0]  # The last block's, from the first token.

    def config(self, model: Any) -> dict[str, Any]:
        return {**super().config(model), "pooler": self.pooler}

    def _add_pooling(self, model: Any) -> None:
        model.pooling = model.sublayer(keras.layers.Dense, "pooling", model.width, self.pooler)
        model.pooling.build((None, model.width))
        if self.head:
            order = [self.head.labels.index(label) for label in model.labels]
            model.pooling.set_weights(self.head.weights[:2])
            model.head.build((None, model.width))
            model.head.set_weights([x[..., order] for x in self.head.weights[2:]])
