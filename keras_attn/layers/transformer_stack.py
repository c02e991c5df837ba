"""A stack of Transformer blocks over embeddings."""

import math
from typing import Any

from keras import ops

from keras_attn.layers.core.base import MaskedLayer
from keras_attn.layers.core.query import Prepared
from keras_attn.layers.parts.dropout import QuickDropout
from keras_attn.layers.parts.normalization import QuickNormalization
from keras_attn.layers.positional_encoding import PositionalEncoding
from keras_attn.layers.self_attention import Cache
from keras_attn.layers.transformer_block import TransformerBlock
from keras_attn.ops.fast.paths import lengths_up_to
from keras_attn.ops.positions import sinusoids
from keras_attn.ops.tensors import Shape, Tensor, dtype_of


class TransformerStack(MaskedLayer):
    """Scales embeddings by `√width`, adds positions, and runs pre-norm blocks and a last norm.

    A `decoder` is causal and attends over a memory. `longest` is the length to plan for.
    """

    def __init__(
        self,
        num_layers: int,
        num_heads: int,
        ff_dim: int,
        dropout: float,
        longest: int,
        *,
        decoder: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.longest = longest
        dtype = self.dtype_policy
        self.positions = PositionalEncoding(dtype=dtype, name="positions")
        self.noise = QuickDropout(dropout, dtype=dtype, name="noise")
        self.blocks = [
            TransformerBlock(
                num_heads,
                ff_dim,
                dropout=dropout,
                norm_first=True,
                causal=decoder,
                cross_attention=decoder,
                dtype=dtype,
                name=f"block_{index}",
            )
            for index in range(num_layers)
        ]
        self.norm = QuickNormalization(epsilon=1e-5, dtype=dtype, name="norm")

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self.scale = math.sqrt(inputs_shape[-1])
        self.positions.build(inputs_shape)
        for block in self.blocks:
            block.build(inputs_shape, memory_shape)
        self.norm.build(inputs_shape)

    def call(
        self,
        inputs: Tensor,
        memory: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        x = self.noise(self.positions(inputs * self.scale, mask=mask), training=training)
        with lengths_up_to(self.longest):
            for block in self.blocks:
                x = block(x, memory, mask=mask, memory_mask=memory_mask, training=training)
        return self.norm(x, training=training)

    def start(
        self, memory: Tensor, memory_mask: Tensor, max_length: int | Tensor
    ) -> tuple[list[Prepared], list[Cache]]:
        """For each block, its projection of the memory, which no step changes, and its cache."""
        batch = ops.shape(memory)[0]
        caches = [block.init_cache(batch, max_length, memory, memory_mask) for block in self.blocks]
        return [cache.pop("memory") for cache in caches], caches

    def step(
        self, x: Tensor, memories: list[Prepared], caches: list[Cache], index: Tensor
    ) -> tuple[Tensor, list[Cache]]:
        """Decode one `(batch, width)` step, from what `start` or the last step gave."""
        x = self.positions(x[:, None] * self.scale, start=index)
        x, caches = self._step_blocks(x, memories, caches, index)
        return x[:, 0], caches

    def branch(
        self, x: Tensor, memories: list[Prepared], caches: list[Cache], index: Tensor, seen: Tensor
    ) -> tuple[Tensor, list[Cache]]:
        """`step` for `(batch, beams, width)`. A row's beams share its caches, as `seen` says."""
        beams, width = x.shape[1:]
        x = x * self.scale + sinusoids(ops.reshape(index, (1, 1)), width, dtype_of(x))
        with lengths_up_to(self.longest):
            return self._step_blocks(x, memories, caches, index * beams, seen)

    def _step_blocks(
        self,
        x: Tensor,
        memories: list[Prepared],
        caches: list[Cache],
        index: Tensor,
        seen: Tensor | None = None,
    ) -> tuple[Tensor, list[Cache]]:
        updated = []
        for block, memory, cache in zip(self.blocks, memories, caches, strict=True):
            x, stepped = block._step(x, {**cache, "memory": memory}, index, None, seen)
            updated.append({name: stepped[name] for name in cache})
        return self.norm(x), updated

    def compute_output_shape(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> Shape:
        return tuple(inputs_shape)
