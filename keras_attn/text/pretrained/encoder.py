import dataclasses
import json
import warnings
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.recording import current_record
from keras_attn.layers.parts.dropout import QuickDropout
from keras_attn.layers.parts.normalization import QuickNormalization
from keras_attn.layers.positional_encoding import PositionalEncoding
from keras_attn.layers.transformer_stack import TransformerStack
from keras_attn.ops import target
from keras_attn.ops.tensors import Shape, Tensor, Tensors
from keras_attn.text import serving
from keras_attn.text.batches import predict_rows
from keras_attn.text.framing import warn_of_cuts
from keras_attn.text.graphs import as_graph, tf
from keras_attn.text.inputs import as_strings
from keras_attn.text.models.base import WithTokenizer, register
from keras_attn.text.pretrained.sentence_modules import SentenceModules
from keras_attn.text.tokenizer import as_tensor

BATCH_TOKENS = 4096  # What bounds the memory of a batch.


@register
class PretrainedEncoder(WithTokenizer):
    """`(batch, steps)` ids to `(batch, steps, width)` states. `load_pretrained` makes one.

    BERT and its kin (Devlin et al. 2019): the norm of a token's, a position's and a type's
    embedding, then post-norm blocks. Padding is masked wherever it stands, and its states are zero.
    Unless `call` is given `token_types`, what follows the first separator is a second text.
    """

    makes_mask = True  # So that a layer notices if a user's `call` drops it.
    head: Any = None  # The checkpoint's, for a classifier to take. It is not saved.

    def __init__(
        self,
        tokenizer: Any,
        *,
        vocab_size: int,
        width: int,
        num_layers: int,
        num_heads: int,
        ff_dim: int,
        max_length: int,
        num_types: int = 0,
        activation: str = "gelu",
        epsilon: float = 1e-12,
        dropout: float = 0.1,
        attention_dropout: float = 0.1,
        infers_types: bool = True,
        sentences: str | None = None,  # The `SentenceModules` that `embed` follows, in JSON.
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "encoder", **kwargs})
        self.tokenizer, self.vocab_size, self.width = tokenizer, vocab_size, width
        self.num_layers, self.num_heads, self.ff_dim = num_layers, num_heads, ff_dim
        self.num_types, self.infers_types = num_types, infers_types
        self.activation, self.epsilon = activation, epsilon
        self.dropout, self.attention_dropout = dropout, attention_dropout
        self.max_length = tokenizer.max_length = max_length
        self.sentences = SentenceModules(**json.loads(sentences)) if sentences else None

        make, table = self.sublayer, keras.layers.Embedding
        self.embedding = make(table, "embedding", vocab_size, width)
        self.positions = make(PositionalEncoding, "positions", learned=True, max_length=max_length)
        if num_types:
            self.types = make(table, "types", num_types, width)
        self.norm = make(QuickNormalization, "norm", epsilon=epsilon)
        self.noise = make(QuickDropout, "noise", dropout)
        options = {"activation": activation, "epsilon": epsilon, "dropout": dropout}
        options["attention_dropout"] = attention_dropout
        self.stack = make(TransformerStack, "stack", num_layers, num_heads, ff_dim, **options)
        self.build()

    def build(self, ids_shape: Any = None) -> None:
        if not self.built:
            for table in (self.embedding, self.types) if self.num_types else (self.embedding,):
                table.build((None, None))
            for layer in (self.positions, self.norm, self.stack):
                layer.build((None, None, self.width))

    def call(self, ids: Tensor, token_types: Tensor | None = None, training: Any = None) -> Tensor:
        if isinstance(ids, list | tuple | dict) or len(ids.shape) != 2:
            source = "`np.array(encoder.tokenizer.encode(texts, pad=True))`"
            raise ValueError(f"An encoder takes one (batch, steps) array of ids, as from {source}.")
        if token_types is None and self.infers_types and self.tokenizer.second_type:
            token_types = self.tokenizer.token_types(ids)
        mask = self.compute_mask(ids)
        return self.from_embedded(self.embedding(ids), mask, token_types, training)

    def from_embedded(self, embedded: Tensor, mask: Tensor, types: Any, training: Any) -> Tensor:
        if self.num_types:
            embedded = embedded + self.types(ops.zeros((1, 1), "int32") if types is None else types)

        def encode(x: Tensor, mask: Tensor | None) -> Tensor:
            x = self.norm(self.positions(x, mask=mask), training=training)
            with target.resolved(longest=self.max_length):
                return self.stack(self.noise(x, training=training), mask=mask, training=training)

        if target.current().export == "server" and current_record() is None:
            return _with_way_for_one_row(encode, embedded, mask)
        return encode(embedded, mask)

    def embed(self, texts: Any) -> np.ndarray:
        """`(texts, width)` sentence vectors, as sentence-transformers makes of this checkpoint."""
        if not (texts := as_strings(texts)):
            return self.embed([""])[:0]
        modules = self._modules_or_mean()
        ids, lengths = as_graph(self._sentence_ids, as_tensor(texts))
        warn_of_cuts(lengths, modules.max_length)

        def vectors(batch: Any) -> np.ndarray:
            return as_graph(self._sentence_vectors, batch).numpy()

        kept, limits = ids.row_lengths().numpy(), {"max_rows": 512, "max_tokens": BATCH_TOKENS}
        return np.array(predict_rows(vectors, (ids, kept), kept, **limits))

    def serving_endpoints(self, warmup: Any) -> Any:
        limit = self._modules_or_mean().max_length

        def answer(request: Tensors, explain: bool) -> Tensors:
            ids, lengths = self._sentence_ids(request["text"])
            vectors = self._sentence_vectors((ids.to_tensor(), ids.row_lengths()))
            return {"embedding": vectors, "truncated": lengths > limit}

        endpoints = serving.endpoints(answer, limit, warmup)
        del endpoints.signatures["explain"]
        return endpoints

    def copy(self) -> Self:
        """An encoder with weights of its own, which start as these."""
        other = type(self)(**{**self.get_config(), "tokenizer": self.tokenizer})
        other.set_weights(self.get_weights())
        other.head = self.head
        return other

    def compute_mask(self, ids: Tensor, previous_mask: Any = None) -> Tensor:
        return ops.not_equal(ids, self.tokenizer.pad_id)

    def compute_output_shape(self, ids_shape: Shape) -> Shape:
        return (*ids_shape, self.width)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if modules := config.pop("sentences"):
            config["sentences"] = json.dumps(dataclasses.asdict(modules))
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        # A file without that option was trained with every type 0.
        return super().from_config({"infers_types": False, **config})

    def _sentence_ids(self, text: Tensor) -> tuple[Any, Tensor]:
        modules = self.sentences or SentenceModules(self.max_length)
        text = modules.prompt + text if modules.prompt else text
        text = tf.strings.lower(text, "utf-8") if modules.lowercase else text
        return self.tokenizer.framed(text, modules.max_length)

    def _sentence_vectors(self, rows: tuple[Tensor, Tensor]) -> Tensor:
        ids, lengths = rows
        mask = tf.sequence_mask(lengths, tf.shape(ids)[1])
        states = self.from_embedded(self.embedding(ids), mask, None, False)
        return (self.sentences or SentenceModules(self.max_length))(states, mask)

    def _modules_or_mean(self) -> SentenceModules:
        if not self.sentences:
            warnings.warn(
                "This encoder came with no sentence-transformers modules, so a text's vector is "
                "the mean of its states. A checkpoint that was trained for sentences does better.",
                stacklevel=3,
            )
        elif self.sentences.unsupported:
            raise ValueError(
                f"This checkpoint has {self.sentences.unsupported}, so its sentence vectors cannot "
                "be made here. Take another, or pool the states of `encoder(ids)` yourself."
            )
        return self.sentences or SentenceModules(self.max_length)


def _with_way_for_one_row(encode: Callable, x: Tensor, mask: Tensor) -> Tensor:
    """Most requests are one text, which has no padding to mask, pack or group."""
    # Kept out of line, or the server would visit each op of the branch that it does not take.
    many = tf.function(encode, autograph=False, experimental_attributes={"_noinline": True})
    alone = (tf.shape(x)[0] == 1) & tf.reduce_all(mask)
    return tf.cond(alone, lambda: encode(x[0][None], None), lambda: many(x, mask))
