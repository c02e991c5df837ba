"""A classifier's encoder, which is its way from ids to one vector, and `TextClassifier`'s own."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.layers.bidirectional_encoder import BidirectionalEncoder
from keras_attn.layers.multi_dimensional import MultiDimensionalAttention
from keras_attn.layers.pooling import AttentionPooling
from keras_attn.layers.structured import StructuredSelfAttention
from keras_attn.layers.transformer_stack import TransformerStack
from keras_attn.ops import target
from keras_attn.ops.tensors import Tensor
from keras_attn.text.models.base import real_tokens
from keras_attn.text.models.checks import own_tokenizer
from keras_attn.text.models.embeddings import PretrainedEmbedding, SubwordEmbedding
from keras_attn.text.models.positions import AddPositions
from keras_attn.text.sentences import squeeze_spaces


class Encoder:
    """It is no layer: its layers are attributes of the model, which is where saved files have them.

    A subclass supplies the first three methods. The others suit one that is trained from nothing.
    """

    has_own_head = False
    """Whether the model's head came trained, from a checkpoint."""

    def build(self, model: Any) -> int:
        """Give the model its layers and its training defaults. Returns the width of `features`."""
        raise NotImplementedError

    def features(self, model: Any, inputs: Any, embedded: Tensor, training: Any) -> Tensor:
        """One vector for each text."""
        raise NotImplementedError

    def token_weights(self, model: Any, found: dict[str, Any]) -> Tensor:
        """As in `Classifier`."""
        raise NotImplementedError

    def settle(self, tokenizer: Any, width: int, max_length: int) -> tuple[Any, int, int]:
        """What the model takes of these arguments."""
        return own_tokenizer(tokenizer), width, max_length

    def new_embedding(self, model: Any) -> keras.Layer | None:
        make, sizes = model.sublayer, (model.tokenizer.vocab_size, model.width)
        if model.pretrained_sizes:
            return make(PretrainedEmbedding, "embedding", *sizes, *model.pretrained_sizes)
        start = keras.initializers.RandomNormal(stddev=model.embedding_stddev)
        if model.subwords:
            return make(SubwordEmbedding, "embedding", model.tokenizer, model.width, start)
        return make(keras.layers.Embedding, "embedding", *sizes, start)

    def text_ids(self, model: Any, text: Tensor) -> Any:
        """`(batch,)` strings to ragged ids, with no markers around them."""
        return model.tokenizer.plain_ids(squeeze_spaces(text))

    def embed(self, model: Any, ids: Tensor, training: Any) -> Tensor:
        vectors = model.token_noise(model.embedding(ids), training=training)
        return model.feature_noise(vectors, training=training)

    def fixed_vectors(self, model: Any) -> list[keras.Variable]:
        """The weights that hold frozen, pretrained word vectors."""
        return [x for x in model.embedding.weights if x.name in ("vectors", "scales")]

    def optimizer(self, model: Any, rate: Any) -> keras.Optimizer | None:
        """The default one, if it is not that of every text model."""
        return None

    def config(self, model: Any) -> dict[str, Any]:
        """Its entries in the model's config."""
        return {"encoder": None}


@dataclasses.dataclass(frozen=True)
class Stages(Encoder):
    """Layers that run in turn, of which the last pools.

    Attributes:
        layers: From `(model, its sublayer method)` to them. Their names are paths in saved files.
        has_heads: Whether it uses the model's `heads`.
        recurrent: Whether it is trained as an RNN is.
        residual: The names of the layers whose output is added to their input.
    """

    layers: Callable[[Any, Callable], list[keras.Layer]]
    has_heads: bool = True
    recurrent: bool = True
    residual: tuple[str, ...] = ()

    def build(self, model: Any) -> int:
        if not self.recurrent:
            model.peak_rate = 2e-3
        elif model.adversarial:
            model.peak_rate, model.epoch_range = 2e-2 * min(1, 64 / model.units), (3, 8)
        layers = self.layers(model, model.sublayer)
        shape: Any = (None, None, model.width)
        model.stage_names = [layer.name for layer in layers]
        for layer in layers:
            setattr(model, layer.name, layer)
            layer.build(shape)
            shape = layer.compute_output_shape(shape)
        return math.prod(shape[1:]) * (4 if model.pairs else 1)

    def features(self, model: Any, inputs: Any, embedded: Tensor, training: Any) -> Tensor:
        if not model.pairs:
            return self._read(model, embedded, real_tokens(inputs), training)
        # Each row is read twice, with one of its texts masked.
        text, second = model.text_tokens(inputs), model.tokenizer.frame.in_second(inputs)
        masks = ops.stack([text & ~second, text & second], axis=1)
        twice = ops.repeat(embedded, 2, axis=0)
        both = self._read(model, twice, ops.reshape(masks, ops.shape(twice)[:2]), training)
        u, v = both[::2], both[1::2]
        return ops.concatenate([u, v, ops.abs(u - v), u * v], axis=-1)

    def token_weights(self, model: Any, found: dict[str, Any]) -> Tensor:
        *_, pooling = found.values()
        # Each of a pair's two readings is zero at the other text.
        return (pooling[::2] + pooling[1::2]) / 2 if model.pairs else pooling

    def _read(self, model: Any, x: Tensor, mask: Tensor, training: Any) -> Tensor:
        with target.resolved(longest=model.max_length, by_length=bool(training)):
            for name in model.stage_names:
                y = getattr(model, name)(x, mask=mask, training=training)
                x = x + y if name in self.residual else y
        return ops.reshape(x, (-1, math.prod(x.shape[1:])))


def _lstm(model: Any, make: Callable) -> list[keras.Layer]:
    return [
        make(BidirectionalEncoder, "encoder", model.units),
        make(AttentionPooling, "pooling", model.units),
    ]


def _structured(model: Any, make: Callable) -> list[keras.Layer]:
    return [
        make(BidirectionalEncoder, "encoder", model.units),
        make(StructuredSelfAttention, "pooling", model.units, model.heads, penalty=0.01),
    ]


def _multidim(model: Any, make: Callable) -> list[keras.Layer]:
    return [
        make(BidirectionalEncoder, "encoder", model.units),
        make(MultiDimensionalAttention, "mixing", model.heads),
        make(AttentionPooling, "pooling", model.units, groups=model.heads),
    ]


def _transformer(model: Any, make: Callable) -> list[keras.Layer]:
    return [
        make(AddPositions, "positions", dropout=0.1),
        make(TransformerStack, "encoder", 2, model.heads, 2 * model.units, norm_first=True),
        make(AttentionPooling, "pooling", model.units),
    ]


ENCODERS = {
    "lstm": Stages(_lstm, has_heads=False),
    "structured": Stages(_structured),
    "multidim": Stages(_multidim, residual=("mixing",)),
    "transformer": Stages(_transformer, recurrent=False),
}
