"""A classifier of short and medium texts."""

import dataclasses
import functools
import os
from typing import Any, Self

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.ops.tensors import Tensor
from keras_attn.text.inputs import as_labels
from keras_attn.text.models.checks import size_if_used
from keras_attn.text.models.classifier import Classifier
from keras_attn.text.models.encoders import ENCODERS
from keras_attn.text.models.fine_tuning import EncoderSource, Pretrained, WithHead
from keras_attn.text.pretrained.loading import load_checkpoint
from keras_attn.text.tokenizer import Tokenizer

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
class TextClassifier(Classifier):
    """Embedding, encoder, attention, softmax. `call` takes `(batch, steps)` ids.

    Args:
        tokenizer: From `Tokenizer.train`.
        labels: The names of the classes, in the order of the probabilities.
        width: That of the embedding.
        dropout: The rate on the embedding and on the text's vector.
        token_dropout: The share of whole tokens blanked in training.
        adversarial: Also train on each text's embeddings moved this share of their length towards
            a higher loss. It doubles the cost of a step.
        subwords: Add to a piece's embedding those of the shorter pieces inside it. With
            pretrained vectors it has no effect.
        pretrained_sizes: Set by `for_corpus(vectors=)`: the width of the vectors, and the number
            of ids that the training texts use.
        multi_label: A text has any number of labels, each with a sigmoid of its own.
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
        encoder: A name or folder for `load_pretrained`, or an encoder from it, which is copied. It
            takes the place of `architecture`, `width` and `tokenizer`, which may be None, and
            limits `max_length`. A checkpoint's head is kept if it is for these labels.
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
        stages = ENCODERS[checks.option("architecture", architecture, ENCODERS)]
        if encoder is not None and architecture != "lstm":
            raise ValueError(f"`encoder` takes the place of {architecture=}. Leave one out.")
        labels, dtype = as_labels(labels), kwargs.get("dtype")
        chosen = stages if encoder is None else Pretrained.of(encoder, labels, multi_label, dtype)
        sizes = (width, units, dropout, token_dropout, max_length)
        options = (adversarial, subwords, pretrained_sizes, multi_label)
        super().__init__(tokenizer, labels, chosen, *sizes, *options, **kwargs)
        self.architecture = architecture
        self.pairs = checks.flag("pairs", pairs)
        unused = f"{architecture=}" if encoder is None else "`encoder`"
        self.heads = size_if_used("heads", heads, 4, None if stages.has_heads else unused)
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

        A head with one logit, as a reranker has, gives its sigmoid.

        Args:
            model, revision: As in `load_pretrained`.
            labels: Other names for the checkpoint's labels, in their order.
            pairs: Whether a row is two texts. By default it is for a head with one logit, or with
                a label "entailment".
            options: For the constructor, such as `dtype` or a shorter `max_length`.
        """
        network = load_checkpoint(model, options.get("dtype"), revision, classifier=True)
        head: Any = network.head
        if pairs is None:
            pairs = len(head.labels) == 1 or "entailment" in map(str.lower, head.labels)
        names = head.labels if labels is None else as_labels(labels)
        if len(names) != len(head.labels):
            raise ValueError(
                f"`labels` must rename each of {head.labels!r:.200}. Received: {names}"
            )
        encoder = WithHead(network, head.activation, dataclasses.replace(head, labels=names))
        own = {"pairs": pairs, "multi_label": head.multi_label, "max_length": head.max_length}
        make = functools.partial(cls, None, names)
        return Pretrained.for_corpus(make, {**own, **options, "encoder": encoder})

    @classmethod
    def _corpus_options(cls, texts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        name = checks.option("architecture", options.get("architecture", "lstm"), ENCODERS)
        if ENCODERS[name].recurrent:
            return _RECURRENT_OPTIONS
        return {"width": 128} if len(texts) < _SMALL_CORPUS else {}

    def tokenize(self, text: Tensor) -> tuple[Any, Tensor]:
        """From a string for each row, or for pairs from `(batch, 2)` strings."""
        import tensorflow as tf

        texts = tf.unstack(text, 2, axis=1) if text.shape.rank == 2 else [text]
        ids = [self._encoder.text_ids(self, part) for part in texts]
        return self.tokenizer.frame.around(ids, self.max_length)
