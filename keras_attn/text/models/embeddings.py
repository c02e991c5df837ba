"""The text models' embeddings that are more than one table."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.parts.dropout import QuickDropout
from keras_attn.layers.positional_encoding import PositionalEncoding
from keras_attn.ops import target
from keras_attn.ops.tensors import Shape, Tensor, dtype_of
from keras_attn.text.graphs import tf
from keras_attn.text.tokenizer import PAD, RESERVED, Tokenizer

# Saved weights mean something only under these values.
_MOST_PARTS = 8
_SHORTEST_PART = 3  # In bytes: three Latin letters, or one Chinese character.
_CORRECTION_SHARE = 0.2


def new_embedding(model: Any) -> keras.Layer:
    make, sizes = model.sublayer, (model.tokenizer.vocab_size, model.width)
    if model.pretrained_sizes:
        return make(PretrainedEmbedding, "embedding", *sizes, *model.pretrained_sizes)
    start = keras.initializers.RandomNormal(stddev=model.embedding_stddev)
    if model.subwords:
        return make(SubwordEmbedding, "embedding", model.tokenizer, model.width, start)
    return make(keras.layers.Embedding, "embedding", *sizes, start)


class AddPositions(keras.Layer):
    """`dropout(√width · embeddings + sinusoids)` (Vaswani et al. 2017, sections 3.4 and 5.4)."""

    def __init__(self, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        self.encoding = PositionalEncoding(dtype=self.dtype_policy, name="encoding")
        self.noise = QuickDropout(dropout, dtype=self.dtype_policy, name="noise")

    def build(self, inputs_shape: Shape) -> None:
        self.encoding.build(inputs_shape)

    def call(self, x: Tensor, mask: Any = None, start: Any = 0, training: Any = None) -> Tensor:
        placed = self.encoding(x * math.sqrt(x.shape[-1]), mask=mask, start=start)
        return self.noise(placed, training=training)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape


class SubwordEmbedding(keras.layers.Embedding):
    """The sum of `n` rows over `√n`: a piece's and those inside it (Bojanowski et al. 2017)."""

    def __init__(self, tokenizer: Tokenizer, width: int, initializer: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer.vocab_size, width, initializer, **kwargs)
        self.parts = part_ids(tokenizer.text_pieces())

    def call(self, ids: Tensor) -> Tensor:
        return self._sum_parts(super().call, ids)

    def quantized_call(self, ids: Tensor) -> Tensor:
        return self._sum_parts(super().quantized_call, ids)

    def quantize(self, mode: str, type_check: bool = True, config: Any = None) -> None:
        super().quantize(mode, type_check=False, config=config)

    def _sum_parts(self, look_up: Callable, ids: Tensor) -> Tensor:
        parts = ops.take(self.parts, ops.cast(ids, "int32"), axis=0)
        rows = look_up(parts)
        real = ops.cast(parts != PAD, dtype_of(rows))
        shares = real * ops.rsqrt(ops.maximum(ops.sum(real, axis=-1, keepdims=True), 1))
        return ops.sum(rows * shares[..., None], axis=-2)


def part_ids(pieces: list[str]) -> np.ndarray:
    """`(ids, parts)`: each id, then the longest pieces inside it, then padding."""
    numbers = {piece: number for number, piece in enumerate(pieces, RESERVED)}
    parts = np.zeros((RESERVED + len(pieces), _MOST_PARTS), "int32")
    parts[:, 0] = np.arange(len(parts))
    for piece, number in numbers.items():
        sizes = range(len(piece) - 1, 0, -1)
        inside = dict.fromkeys(piece[i : i + n] for n in sizes for i in range(len(piece) - n + 1))
        found = [numbers[p] for p in inside if p in numbers and len(p.encode()) >= _SHORTEST_PART]
        parts[number, 1 : 1 + len(found)] = found[: _MOST_PARTS - 1]
    return parts


class PretrainedEmbedding(keras.Layer):
    """`vectors[id] · projection + share · corrections[id]`, with vectors that never change.

    Only the first `trained` ids have a correction. Its share is 1 for an id with no vector, and
    small for the others, so that the projection, which holds for unseen words too, learns first.
    """

    dtype_policy: Any

    def __init__(self, ids: int, width: int, given_width: int, trained: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.vectors = self._fixed("vectors", (ids, given_width), "float16")
        start = keras.initializers.RandomNormal(stddev=0.1)
        self.projection = self.add_weight((given_width, width), start, name="projection")
        self.corrections = self.add_weight((trained, width), "zeros", name="corrections")

    def build(self, ids_shape: Shape) -> None:
        if self.quantization_mode:  # Loaded from a quantized model.
            self._to_int8()

    def call(self, ids: Tensor) -> Tensor:
        flat = ops.reshape(ops.cast(ids, "int32"), (-1,))
        if target.current().frees_shapes(flat):  # Long texts repeat most of their ids.
            distinct, places = tf.unique(flat)
            rows = ops.take(self._rows(distinct), places, axis=0)
        else:
            rows = self._rows(flat)
        return ops.reshape(rows, (*ops.shape(ids), rows.shape[-1]))

    def quantized_call(self, ids: Tensor) -> Tensor:
        return self.call(ids)

    def quantize(self, mode: str, type_check: bool = True, config: Any = None) -> None:
        """Keep the vectors, which are nearly all of the layer, in one byte for each number."""
        if mode != "int8":
            raise NotImplementedError(f'Pretrained vectors take only "int8", not {mode!r}.')
        self._to_int8()
        self.dtype_policy = f"int8_from_{self.dtype_policy.name}"

    def compute_output_shape(self, ids_shape: Shape) -> Shape:
        return (*ids_shape, self.projection.shape[1])

    def _fixed(self, name: str, shape: Shape, dtype: str) -> keras.Variable:
        return self.add_weight(shape, "zeros", dtype, trainable=False, autocast=False, name=name)

    def _to_int8(self) -> None:
        values, scales = keras.quantizers.abs_max_quantize(ops.cast(self.vectors, "float32"), -1)
        del self.vectors
        self.vectors = self._fixed("vectors", values.shape, "int8")
        self.scales = self._fixed("scales", scales.shape, "float32")
        self.vectors.assign(values)
        self.scales.assign(scales)
        self._is_quantized = True  # Or Keras quantizes again when the policy is set.

    def _rows(self, ids: Tensor) -> Tensor:
        vectors, trained = ops.take(self.vectors, ids, axis=0), self.corrections.shape[0]
        if self.quantization_mode:
            vectors = ops.cast(vectors, "float32") / ops.take(self.scales, ids, axis=0)
        vectors = ops.cast(vectors, self.compute_dtype)
        shares = ops.where(ops.any(vectors != 0, axis=1), _CORRECTION_SHARE, 1.0)
        shares = ops.cast(ops.where(ids < trained, shares, 0.0), self.compute_dtype)
        corrections = ops.take(self.corrections, ops.minimum(ids, trained - 1), axis=0)
        return ops.matmul(vectors, self.projection) + shares[:, None] * corrections
