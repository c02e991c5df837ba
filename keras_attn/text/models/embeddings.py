"""The classifiers' embeddings that are more than one table."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.ops import target
from keras_attn.ops.tensors import Shape, Tensor, dtype_of
from keras_attn.text.tokenizer import PAD, RESERVED, Tokenizer, text_pieces

# Saved weights mean something only under these values.
_MOST_PARTS = 8
_SHORTEST_PART = 3  # In bytes: three Latin letters, or one Chinese character.
_CORRECTION_SHARE = 0.2


class SubwordEmbedding(keras.layers.Embedding):
    """A piece's vector is the sum of `n` rows over `√n`: its own, and those of pieces inside it.

    So a rare word shares what its stem has learnt (Bojanowski et al. 2017), in one step of the RNN.
    """

    def __init__(self, tokenizer: Tokenizer, width: int, initializer: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer.vocab_size, width, initializer, **kwargs)
        self.parts = part_ids(text_pieces(tokenizer))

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
        inside = dict.fromkeys(
            piece[start : start + size]
            for size in range(len(piece) - 1, 0, -1)
            for start in range(len(piece) - size + 1)
        )
        found = [numbers[p] for p in inside if p in numbers and len(p.encode()) >= _SHORTEST_PART]
        parts[number, 1 : 1 + len(found)] = found[: _MOST_PARTS - 1]
    return parts


class PretrainedEmbedding(keras.Layer):
    """`vectors[id] · projection + share · corrections[id]`.

    The vectors never change, so whatever the projection learns from the words of the training
    texts holds for other words too. Only the first `trained` ids have a correction. Its share is
    1 for an id with no vector, and small for the others, so that the projection learns first.
    """

    dtype_policy: Any

    def __init__(
        self, ids: int, width: int, vector_width: int, trained: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.vectors = self.add_weight(
            (ids, vector_width), "zeros", "float16", trainable=False, autocast=False, name="vectors"
        )
        self.projection = self.add_weight(
            (vector_width, width), keras.initializers.RandomNormal(stddev=0.1), name="projection"
        )
        self.corrections = self.add_weight((trained, width), "zeros", name="corrections")

    def build(self, ids_shape: Shape) -> None:
        if self.quantization_mode:  # Loaded from a quantized model.
            self._to_int8()

    def call(self, ids: Tensor) -> Tensor:
        import tensorflow as tf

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

    def _to_int8(self) -> None:
        wide = ops.cast(self.vectors, "float32")
        values, scales = keras.quantizers.abs_max_quantize(wide, axis=-1)
        del self.vectors
        fixed = {"trainable": False, "autocast": False}
        self.vectors = self.add_weight(values.shape, "zeros", "int8", name="vectors", **fixed)
        self.scales = self.add_weight(scales.shape, "ones", "float32", name="scales", **fixed)
        self.vectors.assign(values)
        self.scales.assign(scales)
        self._is_quantized = True  # Or Keras quantizes again when the policy is set.

    def _rows(self, ids: Tensor) -> Tensor:
        trained = self.corrections.shape[0]
        vectors = ops.take(self.vectors, ids, axis=0)
        if self.quantization_mode:
            vectors = ops.cast(vectors, "float32") / ops.take(self.scales, ids, axis=0)
        vectors = ops.cast(vectors, self.compute_dtype)
        shares = ops.where(ops.any(vectors != 0, axis=1), _CORRECTION_SHARE, 1.0)
        shares = ops.cast(ops.where(ids < trained, shares, 0.0), self.compute_dtype)
        corrections = ops.take(self.corrections, ops.minimum(ids, trained - 1), axis=0)
        return ops.matmul(vectors, self.projection) + shares[:, None] * corrections
