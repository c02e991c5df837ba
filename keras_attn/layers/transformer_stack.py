"""Several Transformer blocks, one after another."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.attention_layer import child_seed
from keras_attn.layers.core.base import for_bases, register
from keras_attn.layers.core.caches import Cache, Index
from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.real_tokens import on_real_tokens, skips_padding
from keras_attn.layers.core.steps import GRIDS, SEQUENCE
from keras_attn.layers.core.weighted import WeightedLayer
from keras_attn.layers.parts.normalization import ready_for_norms
from keras_attn.layers.position_bias import PositionBias
from keras_attn.layers.transformer_block import TransformerBlock, checked_memory
from keras_attn.ops.masks import zero_masked
from keras_attn.ops.positions import BASE
from keras_attn.ops.tensors import Shape, Tensor
from keras_attn.patterns import Pattern

_SAME_IN_EVERY_BLOCK = [
    key
    for key in TransformerBlock.config_keys
    if key not in (*WeightedLayer.config_keys, "find_mask", "pattern", "drop_path", "seed")
]


@register
class TransformerStack(WeightedLayer):
    """Several `TransformerBlock`s and, if they have `norm_first`, a final norm.

    It maps `(batch, steps, width)`, or a grid, to the same shape, and adds no positions. Its
    attention weights and its cache are lists with an entry for each block.

    Args:
        num_layers: The number of blocks.
        pattern: One for all blocks, or a list that they cycle through, where None sees everything.
        drop_path: That of the last block. It rises evenly with depth (Huang et al. 2016).
        num_heads, ff_dim, seed, dropout, attention_dropout, layer_scale, activation, gated,
            normalization, norm_first, causal, cross_attention, epsilon, key_dim,
            num_key_value_heads, value_dim, use_gate, scale, softcap, qk_norm, alignment,
            jit_compile, window, rotary, rotary_dim, rotary_base, position_bias, grid_positions: As
            in `TransformerBlock`, for every block. All share one `PositionBias`.
        find_mask: Look for a padding mask that an earlier step dropped. False says that there is no
            padding.
        use_bias, kernel_initializer, bias_initializer, kernel_regularizer, bias_regularizer,
            kernel_constraint, bias_constraint, lora_rank, lora_alpha: As in `keras.layers.Dense`,
            also for the layers inside this one.

    Call arguments:
        memory, mask, inputs_mask, memory_mask, attention_mask, attention_bias, segment_ids,
            return_attention_scores: As in `TransformerBlock`.

    Example:
        >>> stack = keras_attn.TransformerStack(2, num_heads=2, ff_dim=16, norm_first=True)
        >>> stack(keras.Input((5, 8))).shape
        (None, 5, 8)
    """

    lists_sublayers = True

    def __init__(
        self,
        num_layers: int,
        num_heads: int,
        ff_dim: int,
        *,
        seed: int | None = None,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        drop_path: float = 0.0,
        layer_scale: float | None = None,
        activation: str | Callable = "relu",
        gated: bool = False,
        normalization: str = "layer",
        norm_first: bool = False,
        causal: bool = False,
        cross_attention: bool = False,
        epsilon: float = 1e-5,
        key_dim: int | None = None,
        num_key_value_heads: int | None = None,
        value_dim: int | None = None,
        use_gate: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        qk_norm: bool = False,
        alignment: str = "softmax",
        jit_compile: bool | str = "auto",
        pattern: Pattern | Sequence[Pattern | None] | None = None,
        window: int | None = None,
        rotary: bool = False,
        rotary_dim: int | None = None,
        rotary_base: float = BASE,
        position_bias: str | PositionBias | None = None,
        grid_positions: str = "axes",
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
        arguments = dict(locals())
        super().__init__(**for_bases(arguments))
        self.num_layers = checks.size("num_layers", num_layers)
        self.seed = checks.seed(seed)
        self.drop_path = checks.rate("drop_path", drop_path)
        cycle: tuple = tuple(pattern) if isinstance(pattern, list | tuple) else ()
        self.pattern = cycle or pattern
        patterns: Iterator[Any] = itertools.cycle(cycle or [pattern])
        shared = {name: arguments[name] for name in _SAME_IN_EVERY_BLOCK}
        self.blocks = [
            TransformerBlock(
                **shared,
                pattern=next(patterns),
                drop_path=self.drop_path * (index + 1) / self.num_layers,
                seed=child_seed(self.seed, index),
                dtype=self.dtype_policy,
                name=f"block_{index}",
            )
            for index in range(self.num_layers)
        ]
        first = self.blocks[0]
        for name in shared.keys() - {"position_bias"}:
            setattr(self, name, getattr(first, name))
        self.norm = first.new_norm("norm") if first.norm_first else None

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self.width = checks.layout("inputs", inputs_shape, SEQUENCE, *GRIDS)
        for block in self.blocks:
            block.build(inputs_shape, memory_shape)
        self.memory_width = memory_shape and memory_shape[-1]
        if self.norm:
            self.norm.build((None, None, self.width))

    def call(
        self,
        inputs: Tensor,
        memory: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        segment_ids: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        steps = self._as_steps(inputs, self.width, mask, inputs_mask, segment_ids)
        pairwise = {"attention_mask": attention_mask, "attention_bias": attention_bias}
        whole = return_attention_scores or any(x is not None for x in pairwise.values())
        if not whole and skips_padding(self, steps, causal=self.causal):
            memories = checked_memory(self, memory, memory_mask, steps.x.shape[0])
            return on_real_tokens(
                self, functools.partial(self._forward, training=training), steps, memories
            )
        return self._forward(
            inputs,
            memory,
            mask=self._inputs_mask(inputs, mask, inputs_mask),
            memory_mask=memory_mask,
            **pairwise,
            segment_ids=segment_ids,
            return_attention_scores=return_attention_scores,
            training=training,
        )

    def init_cache(
        self,
        batch: int | Tensor,
        max_length: int | Tensor,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> list[Cache]:
        """Each block's `init_cache`."""
        self._require_built("init_cache")
        return [block.init_cache(batch, max_length, memory, memory_mask) for block in self.blocks]

    def step(
        self, x: Tensor, cache: list[Cache], index: Index = None, *, mask: Tensor | None = None
    ) -> tuple[Tensor, list[Cache]]:
        """Continue a causal pass. The arguments are those of `MultiHeadSelfAttention.step`."""
        mask, updated = checks.padding_mask("mask", mask_of(x, mask), x), []
        for block, own in zip(self.blocks, cache, strict=True):
            x, own = block.step(x, own, index, mask=mask)
            updated.append(own)
        return self._finish(x, mask, False), updated

    def branch(
        self, x: Tensor, cache: list[Cache], index: Tensor, seen: Tensor
    ) -> tuple[Tensor, list[Cache]]:
        """A step of beam search. The arguments are those of `MultiHeadSelfAttention.branch`."""
        updated = []
        for block, own in zip(self.blocks, cache, strict=True):
            x, own = block.branch(x, own, index, seen)
            updated.append(own)
        return self._finish(x, None, False), updated

    def compute_output_shape(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> Shape:
        return tuple(inputs_shape)

    @property
    def position_bias(self) -> str | PositionBias | None:
        """That of every block. As an attribute, it would be one more sublayer in a saved file."""
        return self.blocks[0].position_bias

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activation": self.blocks[0].get_config()["activation"]}

    def _forward(self, x: Tensor, memory: Tensor | None = None, **options: Any) -> Any:
        with_weights, weights = options.get("return_attention_scores"), []
        for block in self.blocks:
            x = block(x, memory, **options)
            if with_weights:
                x, found = x
                weights.append(found)
        output = self._finish(x, options.get("mask"), options["training"])
        return (output, weights) if with_weights else output

    def _finish(self, x: Tensor, mask: Tensor | None, training: bool | None) -> Tensor:
        if not self.norm:
            return x
        normed = ops.cast(
            self.norm(ready_for_norms(x, mask), training=training), self.compute_dtype
        )
        return with_mask(zero_masked(normed, mask), mask)
