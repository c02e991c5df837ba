"""A pretrained model as a classifier's encoder, and the optimizer that fine-tunes it."""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_attn.layers.pooling import AttentionPooling
from keras_attn.ops.tensors import Tensor
from keras_attn.text.graphs import tf
from keras_attn.text.models.base import real_tokens, register, warn_if_unused
from keras_attn.text.models.classifier import Encoder
from keras_attn.text.pretrained.encoder import BATCH_TOKENS, PretrainedEncoder
from keras_attn.text.pretrained.loading import load_pretrained
from keras_attn.text.tokenizer import squeeze_spaces

EncoderSource: TypeAlias = str | os.PathLike[str] | PretrainedEncoder


class Pretrained(Encoder):
    """An `AttentionPooling` of the states of `network`, which becomes `model.encoder`."""

    def __init__(self, network: PretrainedEncoder, splits_markers: bool = False) -> None:
        self.network = network
        self.splits_markers = splits_markers  # Older files read a written "[MASK]" as plain text.
        network.head = network.sentences = None  # Neither fits it once it is trained further.
        network.infers_types = True

    @classmethod
    def of(cls, source: Any, labels: list[str], multi_label: bool, dtype: Any) -> "Pretrained":
        """From a constructor's `encoder`: with the checkpoint's head, if that is for `labels`."""
        if isinstance(source, Pretrained):
            return source
        is_loaded = isinstance(source, PretrainedEncoder)
        # It is copied, or two models would train each other.
        network = source.copy() if is_loaded else load_pretrained(source, dtype=dtype)
        if head := network.head:
            alike = sorted(head.labels) == sorted(labels) and head.multi_label == multi_label
            if alike and cls is Pretrained:
                return WithHead(network, head.activation, head)
            count = "any number" if head.multi_label else "one"
            gives = f"gives a text {count} of {head.labels!r:.200}"
            what = gives if head.labels else f"is a {head.name}"
            warnings.warn(f"This model starts a new head: the checkpoint's {what}.", stacklevel=3)
        return cls(network)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """A model's config, with an `Encoder` in place of the entries that `config` gave."""
        config, network = dict(config), keras.saving.deserialize_keras_object(config["encoder"])
        pooler, splits = config.pop("pooler", None), config.pop("splits_markers", True)
        return {**config, "encoder": WithHead(network, pooler) if pooler else cls(network, splits)}

    @staticmethod
    def for_corpus(kind: type, labels: list[str], options: dict[str, Any]) -> Any:
        """A classifier of that `kind`, with the defaults that suit fine-tuning."""
        for name in ("width", "subwords", "episodes"):
            warn_if_unused(name, options.pop(name, None), "`encoder`")
        model = kind(None, labels, **{"units": 64, "dropout": 0.1, "token_dropout": 0.0, **options})
        model.tokenizer.check_positions(options.get("max_length", 0))
        # Updating the whole table costs much of a step, and most of its words never come.
        model.encoder.embedding.trainable = False
        return model

    def build(self, model: Any) -> int:
        model.peak_rate = 1e-4 * min(1, 384 / model.width) ** 1.5  # 3.5e-5 at BERT-base's width.
        model.useful_steps, model.epoch_range, model.fewest_steps = 1200, (2, 4), 300
        # It is wider and deeper than our own encoders, and keeps more for each token.
        model.open_warmup_steps, model.largest_batch, model.batch_tokens = 100, 32, BATCH_TOKENS
        new, factor = () if self.has_own_head else ("pooling", "head"), 3e-3 / model.peak_rate
        model._default_optimizer = functools.partial(FineTuningAdam, new_layers=new, factor=factor)
        model.encoder = self.network
        self._add_pooling(model)
        return model.width

    def features(self, model: Any, inputs: Any, embedded: Tensor, training: Any) -> Tensor:
        states = self.states(model, inputs, embedded, training)
        return model.pooling(states, mask=model.text_tokens(inputs), training=training)

    def states(self, model: Any, ids: Tensor, embedded: Tensor, training: Any) -> Tensor:
        reads_pairs = model.pairs or model.takes_aspects or self.has_own_head
        types = model.tokenizer.token_types(ids) if reads_pairs else None
        return self.network.from_embedded(embedded, real_tokens(ids), types, training)

    def text_ids(self, model: Any, text: Tensor) -> Any:
        if self.splits_markers:
            return model.tokenizer.plain_ids(squeeze_spaces(text))
        return model.tokenizer.marked_ids(text, disguised=True)

    def embed(self, model: Any, ids: Tensor, training: Any) -> Tensor:
        own_ids = self.network.tokenizer.traded(model.tokenizer.undisguised(ids))
        return model.token_noise(self.network.embedding(own_ids), training=training)

    def config(self, model: Any) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)  # It holds the tokenizer.
        del network["config"]["infers_types"]  # A checkpoint resumes only with the same entry.
        return {"encoder": network, "tokenizer": None, "splits_markers": self.splits_markers}

    def _add_pooling(self, model: Any) -> None:
        model.pooling = model.sublayer(AttentionPooling, "pooling", model.units)
        model.pooling.build((None, None, model.width))
        # It starts as the plain mean, which is what sentence encoders were trained to give.
        model.pooling.queries.assign(ops.zeros_like(model.pooling.queries))


class WithHead(Pretrained):
    """A dense layer with the activation `pooler` on the first token's state, as in `head`."""

    has_own_head = True

    def __init__(self, network: PretrainedEncoder, pooler: str, head: Any = None) -> None:
        super().__init__(network)
        self.pooler, self.head = pooler, head

    def features(self, model: Any, inputs: Any, embedded: Tensor, training: Any) -> Tensor:
        first = ops.argmax(ops.cast(real_tokens(inputs), "int32"), axis=1)[:, None, None]
        states = self.states(model, inputs, embedded, training)
        return model.pooling(ops.take_along_axis(states, first, axis=1)[:, 0])

    def token_weights(self, model: Any, last_weights: Any) -> Tensor:
        return last_weights[:, :, 0]  # The last block's, from the first token.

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


@register
class FineTuningAdam(keras.optimizers.Adam):
    """Adam in which the layers named in `new_layers` learn `factor` times as fast."""

    def __init__(
        self, *args: Any, new_layers: Sequence[str] = (), factor: float = 30.0, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.new_layers, self.factor = tuple(new_layers), factor

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            new = set(self.new_layers)
            self._are_new = tuple(not new.isdisjoint(x.path.split("/")) for x in variables)
            super().build(variables)

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        rate = learning_rate * (self.factor if self._are_new[index] else 1)
        if self.amsgrad or keras.backend.backend() != "tensorflow":
            return super().update_step(gradient, variable, rate)
        # One pass over the weights where Keras makes a dozen, which is much of a step on a CPU.
        given = {"lr": rate, "beta1": self.beta_1, "beta2": self.beta_2, "epsilon": self.epsilon}
        given = {name: ops.convert_to_tensor(x, variable.dtype) for name, x in given.items()}
        step = ops.cast(self.iterations + 1, variable.dtype)
        given |= {f"{name}_power": given[name] ** step for name in ("beta1", "beta2")}
        given["grad"] = ops.cast(tf.convert_to_tensor(gradient), variable.dtype)
        mean, square = self._momentums[index].value.handle, self._velocities[index].value.handle
        tf.raw_ops.ResourceApplyAdam(var=variable.handle, m=mean, v=square, **given)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "new_layers": list(self.new_layers), "factor": self.factor}
