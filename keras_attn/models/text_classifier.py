"""A classifier of short and medium texts."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_attn.explain.protocol import ClassifierMaps
from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.models.base import real_tokens
from keras_attn.models.checks import size_if_used
from keras_attn.models.classifier import WholeTextClassifier
from keras_attn.models.encoders import ENCODERS
from keras_attn.ops.fast.paths import lengths_up_to
from keras_attn.ops.tensors import Tensor
from keras_attn.text.inputs import as_strings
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
class TextClassifier(WholeTextClassifier):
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
        tokenizer, labels, width, dropout, token_dropout, adversarial, subwords: As in every
            `Classifier`.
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
        **kwargs: Any,
    ) -> None:
        super().__init__(
            tokenizer, labels, width, units, dropout, token_dropout, max_length, **kwargs
        )
        self.architecture = checks.option("architecture", architecture, (*ENCODERS,))
        encoder = ENCODERS[architecture]
        unused = None if encoder.head_name else f"{architecture=}"
        self.heads = size_if_used("heads", heads, 4, unused)
        if not encoder.recurrent:
            self.peak_rate = 2e-3
        elif self.adversarial:
            self.peak_rate, self.epoch_range = 2e-2 * min(1, 64 / units), (3, 8)
        layers = encoder.layers(self, self._sublayer)
        self._stage_names = [layer.name for layer in layers]
        for layer in layers:
            setattr(self, layer.name, layer)
        self.build()

    @classmethod
    def _corpus_options(cls, texts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        name = checks.option("architecture", options.get("architecture", "lstm"), (*ENCODERS,))
        if ENCODERS[name].recurrent:
            return _RECURRENT_OPTIONS
        return {"width": 128} if len(texts) < _SMALL_CORPUS else {}

    def features(self, ids: Tensor, embedded: Tensor, training: bool | None) -> Tensor:
        x, mask, residual = embedded, real_tokens(ids), ENCODERS[self.architecture].residual
        with lengths_up_to(self.max_length):
            for name in self._stage_names:
                y = getattr(self, name)(x, mask=mask, training=training)
                x = x + y if name in residual else y
        return ops.reshape(x, (-1, math.prod(x.shape[1:])))

    def _build_encoder(self) -> int:
        shape: Any = (None, None, self.width)
        for name in self._stage_names:
            getattr(self, name).build(shape)
            shape = getattr(self, name).compute_output_shape(shape)
        return math.prod(shape[1:])

    def attention_maps(self, found: dict[str, Any]) -> ClassifierMaps:
        *encoder, pooling = found.values()
        return ClassifierMaps(pooling, ENCODERS[self.architecture].head_name or "", encoder)

    def tokenize(self, text: Tensor) -> tuple[Any, Tensor]:
        return super().tokenize(squeeze_spaces(text))

    def encode(self, texts: Any) -> tuple[Any, np.ndarray]:
        ids = self._tokenize_and_warn(as_tensor(as_strings(texts)))
        return ids, ids.row_lengths().numpy()
