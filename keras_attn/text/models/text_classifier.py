import dataclasses
import math
import os
from typing import Any, Self

from keras import ops

from keras_attn.layers.bidirectional_encoder import BidirectionalEncoder
from keras_attn.layers.core import checks
from keras_attn.layers.multi_dimensional import MultiDimensionalAttention
from keras_attn.layers.pooling import AttentionPooling
from keras_attn.layers.structured import StructuredSelfAttention
from keras_attn.layers.transformer_stack import TransformerStack
from keras_attn.ops import target
from keras_attn.ops.tensors import Tensor
from keras_attn.text.framing import columns
from keras_attn.text.inputs import as_labels
from keras_attn.text.models.base import real_tokens, register, warn_if_unused
from keras_attn.text.models.classifier import Classifier, Encoder
from keras_attn.text.models.embeddings import AddPositions
from keras_attn.text.models.fine_tuning import EncoderSource, Pretrained, WithHead
from keras_attn.text.pretrained.loading import load_checkpoint
from keras_attn.text.tokenizer import Tokenizer

_ARCHITECTURES = ("lstm", "structured", "multidim", "transformer")
_SMALL_CORPUS = 4000  # Texts.
# What `for_corpus` gives a BiLSTM. The constructor's own defaults are those of the Transformer.
_RECURRENT = {"width": 128, "units": 64, "dropout": 0.2, "token_dropout": 0.15, "adversarial": 0.08}


@register
class TextClassifier(Classifier):
    """An encoder and attention, for short and medium texts. `call` takes `(batch, steps)` ids.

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
        heads: The number of hops, groups or heads, 4 by default. "lstm" has none.
        dropout: The rate on the embedding and on the text's vector.
        token_dropout: The share of whole tokens blanked in training.
        max_length: Texts are cut to this many tokens, with a warning.
        pairs: A row is two texts, with a marker between their ids. A pretrained encoder reads
            them together. Any other reads each alone, and the head gets `[u; v; |u - v|; u ⊙ v]`.
        encoder: A name or folder for `load_pretrained`, or an encoder from it, which is copied. It
            takes the place of `architecture`, `width` and `tokenizer`, which may be None, and
            limits `max_length`. A checkpoint's head is kept if it is for these labels.
        adversarial: Also train on each text's embeddings moved this share of their length towards
            a higher loss. It doubles the cost of a step.
        subwords: Add to a piece's embedding those of the shorter pieces inside it. With
            pretrained vectors it has no effect.
        pretrained_sizes: Set by `for_corpus(vectors=)`: the width of the vectors, and the number
            of ids that the training texts use.
        multi_label: A text has any number of labels, each with a sigmoid of its own.
    """

    weight_decay = 0.05
    useful_steps = 6000
    largest_batch = 64
    embedding_stddev = 0.1
    merge_factor = 1.3
    pretrained_encoder = Pretrained

    def __init__(
        self,
        tokenizer: Tokenizer | None,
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
        encoder: EncoderSource | None = None,
        adversarial: float = 0.0,
        subwords: bool = False,
        pretrained_sizes: tuple[int, int] | None = None,
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        is_lstm = checks.option("architecture", architecture, _ARCHITECTURES) == "lstm"
        if encoder is not None and not is_lstm:
            raise ValueError(f"`encoder` takes the place of {architecture=}. Leave one out.")
        labels, dtype = as_labels(labels), kwargs.get("dtype")
        ours = _Stages() if encoder is None else Pretrained.of(encoder, labels, multi_label, dtype)
        sizes = (width, units, dropout, token_dropout, max_length)
        options = (adversarial, subwords, pretrained_sizes, multi_label)
        super().__init__(tokenizer, labels, ours, *sizes, *options, **kwargs)
        self.architecture, self.pairs = architecture, checks.flag("pairs", pairs)
        self.heads = checks.optional_size("heads", heads) or 4
        warn_if_unused("heads", heads and is_lstm, "`encoder`" if encoder else f"{architecture=}")
        self.tokenizer.frame.check_room(self.max_length, 1 + self.pairs)
        self.build()

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        labels: Any = None,
        pairs: bool | None = None,
        **options: Any,
    ) -> Self:
        """A fine-tuned BERT, DistilBERT or XLM-RoBERTa classifier, with its own head and labels.

        Args:
            model, revision: As in `load_pretrained`.
            labels: Other names for the checkpoint's labels, in their order.
            pairs: Whether a row is two texts. By default it is for a head with a label
                "entailment"; or with one logit, as a reranker has, which gives its sigmoid.
            options: For the constructor, such as `dtype` or a shorter `max_length`.
        """
        network = load_checkpoint(model, options.get("dtype"), revision, classifier=True)
        head: Any = network.head
        if pairs is None:
            pairs = len(head.labels) == 1 or "entailment" in map(str.lower, head.labels)
        names = head.labels if labels is None else as_labels(labels)
        if len(names) != len(head.labels):
            raise ValueError(f"`labels` must rename each of {head.labels!r:.200}, but is {names}.")
        encoder = WithHead(network, head.activation, dataclasses.replace(head, labels=names))
        own = {"pairs": pairs, "multi_label": head.multi_label, "max_length": head.max_length}
        return Pretrained.for_corpus(cls, names, {**own, **options, "encoder": encoder})

    def tokenize(self, text: Tensor) -> tuple[Any, Tensor]:
        """From a string for each row, or for pairs from `(batch, 2)` strings."""
        ids = [self._encoder.text_ids(self, column) for column in columns(text)]
        return self.tokenizer.frame.around(ids, self.max_length)

    @classmethod
    def _untrained(cls, texts: list[str], names: list[str], vectors: Any, options: dict) -> Self:
        if options.get("architecture") != "transformer":
            options = {**_RECURRENT, "subwords": True, **options}
        elif len(texts) < _SMALL_CORPUS:
            options = {"width": 128, **options}
        return super()._untrained(texts, names, vectors, options)


class _Stages(Encoder):
    """The layers of an `architecture`, which run in turn. The last one pools."""

    def build(self, model: Any) -> int:
        make, kind, units, heads = model.sublayer, model.architecture, model.units, model.heads
        if kind == "transformer":
            model.peak_rate = 2e-3
            model.positions = make(AddPositions, "positions", dropout=0.1)
            model.encoder = make(TransformerStack, "encoder", 2, heads, 2 * units, norm_first=True)
        else:
            if model.adversarial:
                model.peak_rate, model.epoch_range = 2e-2 * min(1, 64 / units), (3, 8)
            model.encoder = make(BidirectionalEncoder, "encoder", units)
        if kind == "structured":
            model.pooling = make(StructuredSelfAttention, "pooling", units, heads, penalty=0.01)
        elif kind == "multidim":
            model.mixing = make(MultiDimensionalAttention, "mixing", heads)
            model.pooling = make(AttentionPooling, "pooling", units, groups=heads)
        else:
            model.pooling = make(AttentionPooling, "pooling", units)
        self.names = [x for x in ("positions", "encoder", "mixing", "pooling") if hasattr(model, x)]
        shape: Any = (None, None, model.width)
        for name in self.names:
            getattr(model, name).build(shape)
            shape = getattr(model, name).compute_output_shape(shape)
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

    def token_weights(self, model: Any, last_weights: Any) -> Tensor:
        # Each of a pair's two readings is zero at the other text.
        return (last_weights[::2] + last_weights[1::2]) / 2 if model.pairs else last_weights

    def _read(self, model: Any, x: Tensor, mask: Tensor, training: Any) -> Tensor:
        with target.resolved(longest=model.max_length, by_length=bool(training)):
            for name in self.names:
                y = getattr(model, name)(x, mask=mask, training=training)
                x = x + y if name == "mixing" else y
        return ops.reshape(x, (-1, math.prod(x.shape[1:])))
