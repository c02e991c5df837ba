"""BERT and its kin, in this library's layers."""

import dataclasses
import json
import warnings
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.core.recording import current_record
from keras_attn.layers.parts.dropout import QuickDropout
from keras_attn.layers.parts.normalization import QuickNormalization
from keras_attn.layers.positional_encoding import PositionalEncoding
from keras_attn.layers.transformer_stack import TransformerStack
from keras_attn.ops import target
from keras_attn.ops.tensors import Shape, Tensor
from keras_attn.text.inputs import as_strings
from keras_attn.text.predicting import as_graph, predict_rows, warn_of_cuts
from keras_attn.text.pretrained.heads import Head
from keras_attn.text.pretrained.sentence_modules import SentenceModules
from keras_attn.text.pretrained_tokenizer import PretrainedTokenizer
from keras_attn.text.serving.text_models import sentence_endpoints
from keras_attn.text.tokenizer import as_tensor
from keras_attn.training.whole_model import WholeModel

_SIZES = ("vocab_size", "width", "num_layers", "num_heads", "ff_dim", "max_length", "num_types")
_OPTIONS = ("activation", "epsilon", "dropout", "attention_dropout")
BATCH_TOKENS = 4096  # What bounds the memory of a batch.


@register
class PretrainedEncoder(WholeModel):
    """`(batch, steps)` ids to `(batch, steps, width)` states. `load_pretrained` makes one.

    From Devlin et al. 2019: the norm of a token's, a position's and a type's embedding, then
    post-norm blocks. `tokenizer.pad_id` is masked wherever it stands, its states are zero, and
    the mask goes on to the next layer.

    Args:
        tokenizer: It is saved with the model.
        vocab_size: The rows of the embedding, which may be more than the tokenizer uses.
        max_length: The rows of the table of positions.
        num_types: The number of token types, or 0 for a model that has none.
        width, num_layers, num_heads, ff_dim, activation, epsilon, dropout, attention_dropout:
            As in `TransformerStack`.
        infers_types: Whether `token_types` by default follow from the ids, or are all 0.
        sentences: The `SentenceModules` that `embed` follows, in JSON.

    Call arguments:
        token_types: `(batch, steps)`. By default what follows the first separator is a second text.

    Attributes:
        head: The checkpoint's, for a classifier to take. It is not saved.
    """

    makes_mask = True  # So that a layer notices if a user's `call` drops it.

    def __init__(
        self,
        tokenizer: PretrainedTokenizer,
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
        sentences: str | None = None,
        name: str = "encoder",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.tokenizer = tokenizer
        self.vocab_size = checks.size("vocab_size", vocab_size)
        self.width = checks.size("width", width)
        self.num_layers, self.num_heads, self.ff_dim = num_layers, num_heads, ff_dim
        self.max_length, self.num_types = max_length, num_types
        self.activation, self.epsilon = activation, epsilon
        self.dropout, self.attention_dropout = dropout, attention_dropout
        self.infers_types, tokenizer.max_length = infers_types, max_length
        self.sentences = SentenceModules(**json.loads(sentences)) if sentences else None
        self.head: Head | None = None

        dtype = self.dtype_policy
        self.embedding = keras.layers.Embedding(vocab_size, width, dtype=dtype, name="embedding")
        self.positions = PositionalEncoding(
            learned=True, max_length=max_length, dtype=dtype, name="positions"
        )
        if num_types:
            self.types = keras.layers.Embedding(num_types, width, dtype=dtype, name="types")
        self.norm = QuickNormalization(epsilon=epsilon, dtype=dtype, name="norm")
        self.noise = QuickDropout(dropout, dtype=dtype, name="noise")
        options = {key: getattr(self, key) for key in _OPTIONS}
        self.stack = TransformerStack(
            num_layers, num_heads, ff_dim, **options, dtype=dtype, name="stack"
        )
        self.build()

    def build(self, ids_shape: Any = None) -> None:
        if self.built:
            return
        for table in (self.embedding, self.types) if self.num_types else (self.embedding,):
            table.build((None, None))
        for layer in (self.positions, self.norm, self.stack):
            layer.build((None, None, self.width))

    def call(
        self, ids: Tensor, token_types: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        if isinstance(ids, list | tuple | dict) or len(ids.shape) != 2:
            raise ValueError(
                "An encoder takes one (batch, steps) array of ids, as from "
                "`np.array(encoder.tokenizer.encode(texts, pad=True))`."
            )
        if token_types is None and self.infers_types and self.tokenizer.second_type:
            token_types = self.tokenizer.token_types(ids)
        mask = self.compute_mask(ids)
        return self.from_embedded(self.embedding(ids), mask, token_types, training)

    def from_embedded(
        self, embedded: Tensor, mask: Tensor, token_types: Tensor | None, training: bool | None
    ) -> Tensor:
        """All of `call` that comes after `embedding`."""
        if self.num_types:
            first = ops.zeros((1, 1), "int32")
            embedded = embedded + self.types(first if token_types is None else token_types)

        def encode(x: Tensor, mask: Tensor | None) -> Tensor:
            x = self.norm(self.positions(x, mask=mask), training=training)
            with target.resolved(longest=self.max_length):
                return self.stack(self.noise(x, training=training), mask=mask, training=training)

        if target.current().export == "server" and current_record() is None:
            return _with_way_for_one_row(encode, embedded, mask)
        return encode(embedded, mask)

    def embed(self, texts: Any) -> np.ndarray:
        """`(texts, width)` sentence vectors, as sentence-transformers makes of this checkpoint.

        Texts are cut to the checkpoint's limit, with a warning.
        """
        self._check_sentences()
        if not (texts := as_strings(texts)):
            return self.embed([""])[:0]
        ids, lengths = as_graph(self.sentence_ids, as_tensor(texts))
        warn_of_cuts(lengths, self.sentence_modules.max_length)

        def vectors(batch: Any) -> np.ndarray:
            return as_graph(self.sentence_vectors, batch).numpy()

        kept = ids.row_lengths().numpy()
        limits = {"max_rows": 512, "max_tokens": BATCH_TOKENS}
        return np.array(predict_rows(vectors, (ids, kept), kept, **limits))

    @property
    def sentence_modules(self) -> SentenceModules:
        return self.sentences or SentenceModules(self.max_length)

    def sentence_ids(self, text: Tensor) -> tuple[Any, Tensor]:
        """Strings to ragged ids, and each row's length before the cut. Works inside a graph."""
        import tensorflow as tf

        modules = self.sentence_modules
        text = modules.prompt + text if modules.prompt else text
        text = tf.strings.lower(text, "utf-8") if modules.lowercase else text
        return self.tokenizer.frame.around([self.tokenizer.marked_ids(text)], modules.max_length)

    def sentence_vectors(self, rows: tuple[Tensor, Tensor]) -> Tensor:
        """From right-padded ids, and the length of each row."""
        ids, lengths = rows
        mask = ops.arange(ops.shape(ids)[1], dtype="int32") < ops.cast(lengths, "int32")[:, None]
        states = self.from_embedded(self.embedding(ids), mask, None, False)
        return self.sentence_modules(states, mask)

    def serving_endpoints(self, warmup: Any) -> Any:
        """What `keras_attn.export` writes."""
        self._check_sentences()
        return sentence_endpoints(self, warmup)

    def copy(self) -> Self:
        """An encoder with weights of its own, which start as these."""
        other = type(self)(**{**self.get_config(), "tokenizer": self.tokenizer})
        other.set_weights(self.get_weights())
        return other

    def compute_mask(self, ids: Tensor, previous_mask: Any = None) -> Tensor:
        return ops.not_equal(ids, self.tokenizer.pad_id)

    def compute_output_shape(self, ids_shape: Shape) -> Shape:
        return (*ids_shape, self.width)

    def get_config(self) -> dict[str, Any]:
        modules = self.sentences and {"sentences": json.dumps(dataclasses.asdict(self.sentences))}
        return {
            **super().get_config(),
            "tokenizer": keras.saving.serialize_keras_object(self.tokenizer),
            **{key: getattr(self, key) for key in (*_SIZES, *_OPTIONS, "infers_types")},
            **(modules or {}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        tokenizer = keras.saving.deserialize_keras_object(config["tokenizer"])
        # A file without that option was trained with every type 0.
        return cls(**{"infers_types": False, **config, "tokenizer": tokenizer})

    def _check_sentences(self) -> None:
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


def _with_way_for_one_row(encode: Callable, x: Tensor, mask: Tensor) -> Tensor:
    """Most requests are one text, which has no padding to mask, pack or group."""
    import tensorflow as tf

    # Kept out of line, or the server would visit each op of the branch that it does not take.
    many = tf.function(encode, autograph=False, experimental_attributes={"_noinline": True})
    alone = (tf.shape(x)[0] == 1) & tf.reduce_all(mask)
    return tf.cond(alone, lambda: encode(x[0][None], None), lambda: many(x, mask))
