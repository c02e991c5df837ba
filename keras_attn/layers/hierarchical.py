from typing import Any

from keras import ops

from keras_attn.layers.bidirectional_encoder import RNNS, BidirectionalEncoder
from keras_attn.layers.core import checks
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.weighted import OneInputAttention, WeightedLayer
from keras_attn.layers.pooling import AttentionPooling
from keras_attn.ops import target
from keras_attn.ops.masks import non_empty, real_positions, zero_masked
from keras_attn.ops.tensors import Shape, Tensor, shape_of


class _Level(WeightedLayer):
    """Encode a sequence, then pool it. Returns the vector, and any weights."""

    config_keys = ("units", "alignment", "dropout", "seed", "jit_compile")
    keeps_mask = False

    def __init__(self, encoder: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.encoder = encoder and self._part(BidirectionalEncoder, "encoder", cell=encoder)
        hidden = 2 * self.units if encoder else self.units
        self.pooling = self._part(AttentionPooling, "pooling", units=hidden)

    def build(self, inputs_shape: Shape) -> None:
        if self.encoder:
            self.encoder.build(inputs_shape)
            inputs_shape = self.encoder.compute_output_shape(inputs_shape)
        self.pooling.build(inputs_shape)

    def call(self, inputs: Tensor, mask: Any, like: Any = None, training: Any = None) -> Any:
        """The weights get the shape of `like`, less its last axis. Without it there are none."""
        if self.encoder:
            inputs = self.encoder(inputs, mask=mask, training=training)
        inputs = ops.cast(inputs, self.pooling.compute_dtype)
        shape = None if like is None else shape_of(like)[:-1]
        attended = self.pooling._pool(inputs, mask, 1, training, shape)
        vectors = ops.squeeze(attended.context, (1, 2))
        return vectors if like is None else (vectors, attended.weights)


class HierarchicalAttention(OneInputAttention):
    """Encode and pool the words of each sentence, then the sentences (Yang et al. 2016).

    `(batch, sentences, words, width)` to `(batch, 2 * units)`, or to `(batch, width)` with no
    encoder. The weights are the pair of `(batch, sentences, words)` and `(batch, sentences)`.
    A sentence with no real word is masked, wherever it stands. It also skips the word encoder,
    except under `model.compile(jit_compile=True)`, which needs fixed shapes.

    Args:
        units: The width of each direction of the encoders or, with none, the pooling's hidden one.
        encoder: "gru", "lstm" or None.
        alignment, dropout, seed, jit_compile, find_mask: As in `LuongAttention`, for both levels.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

    Call arguments:
        mask, inputs_mask, return_attention_scores: As in `AttentionPooling`.

    Example:
        >>> keras_attn.HierarchicalAttention(16)(keras.Input((3, 7, 12))).shape
        (None, 32)
    """

    weight_axes = (Axes("words"), Axes("sentences"))
    keeps_mask = False
    _layouts = ("batch, sentences, words, width",)

    def __init__(
        self,
        units: int,
        *,
        encoder: str | None = "gru",
        alignment: str = "softmax",
        dropout: float = 0.0,
        seed: int | None = None,
        jit_compile: bool | str = "auto",
        find_mask: bool = True,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**locals())
        checks.size("units", units)
        self.encoder = checks.option("encoder", encoder, (*RNNS, None))
        self.word_level, self.sentence_level = (
            self._part(_Level, name, encoder=encoder, seed=self._part_seed(index))
            for index, name in enumerate(("word_level", "sentence_level"), 1)
        )

    def build(self, inputs_shape: Shape) -> None:
        self.width = checks.layout("inputs", inputs_shape, *self._layouts)
        self.word_level.build((None, None, self.width))
        self.sentence_level.build((None, None, self.compute_output_shape(inputs_shape)[-1]))

    def _attend(self, x: Tensor, mask: Any, with_weights: bool, training: Any) -> tuple:
        batch, sentences, words, width = shape_of(x)
        rows = ops.reshape(x, (batch * sentences, words, width))
        mask = None if mask is None else ops.reshape(mask, (batch * sentences, words))
        if with_weights:
            vectors, word_weights = self.word_level(rows, mask=mask, like=x, training=training)
        else:
            vectors = self._pool_words(rows, mask, training)
        vectors = ops.reshape(vectors, (batch, sentences, vectors.shape[-1]))
        real = non_empty(mask, rows)
        real = None if real is None else ops.reshape(real, (batch, sentences))
        if not with_weights:
            return self.sentence_level(vectors, mask=real, training=training), None
        output, weights = self.sentence_level(vectors, mask=real, like=vectors, training=training)
        return output, (word_weights, weights)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (inputs_shape[0], 2 * self.units if self.encoder else inputs_shape[-1])

    def _pool_words(self, sentences: Tensor, mask: Tensor | None, training: bool | None) -> Any:
        """Run the word level on the sentences that hold a word, where shapes may depend on data."""
        if mask is None or not target.current().frees_shapes(mask):
            return self.word_level(sentences, mask=mask, training=training)
        # The first sentence is always encoded, so that empty ones have a valid row to gather.
        first = ops.equal(ops.arange(shape_of(mask)[0]), 0)
        kept = ops.logical_or(ops.any(mask, axis=1), first)
        rows = ops.nonzero(kept)[0]
        sentences, mask = ops.take(sentences, rows, axis=0), ops.take(mask, rows, axis=0)
        pooled = self.word_level(sentences, mask=mask, training=training)
        places = ops.where(kept, real_positions(kept), 0)
        return zero_masked(ops.take(pooled, places, axis=0), kept)
