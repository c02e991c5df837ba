import functools
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.caches import Cache, Index
from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.real_tokens import Packed, token_runner
from keras_attn.layers.core.weighted import WeightedLayer
from keras_attn.layers.parts.normalization import ready_for_norms
from keras_attn.layers.position_bias import PositionBias
from keras_attn.layers.transformer_block import TransformerBlock, checked_memory
from keras_attn.ops import target
from keras_attn.ops.masks import zero_masked
from keras_attn.ops.positions import BASE
from keras_attn.ops.tensors import Shape, Tensor
from keras_attn.patterns import Pattern


class TransformerStack(WeightedLayer):
    """Several `TransformerBlock`s in turn and, if they have `norm_first`, a final norm.

    It maps `(batch, steps, width)`, or a grid, to the same shape, and adds no positions. Its
    attention weights and its cache are lists with an entry for each block.

    Args:
        num_layers: The number of blocks.
        pattern: One for all blocks, or a list that they cycle through, where None sees everything.
        drop_path: That of the last block. It rises evenly with depth (Huang et al. 2016).
        num_heads, ff_dim, seed, dropout, attention_dropout, layer_scale, activation, gated,
            normalization, norm_first, causal, cross_attention, epsilon, key_dim,
            num_key_value_heads, value_dim, use_gate, scale, softcap, qk_norm, alignment,
            jit_compile, window, rotary, rotary_dim, rotary_base, position_bias, grid_positions,
            find_mask: As in `TransformerBlock`, for every block. All share one `PositionBias`.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

    Call arguments:
        memory, mask, inputs_mask, memory_mask, attention_mask, attention_bias, segment_ids,
            return_attention_scores, packing: As in `TransformerBlock`.

    Example:
        >>> keras_attn.TransformerStack(2, num_heads=2, ff_dim=16)(keras.Input((5, 8))).shape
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
        super().__init__(**locals())
        cycle: tuple = tuple(pattern) if isinstance(pattern, list | tuple) else ()
        self.pattern, self._period = cycle or pattern, len(cycle) or 1
        self.blocks = [
            self._part(
                TransformerBlock,
                f"block_{index}",
                activation=activation,
                position_bias=position_bias,
                grid_positions=grid_positions,
                pattern=cycle[index % self._period] if cycle else pattern,
                drop_path=self.drop_path * (index + 1) / num_layers,
                seed=self._part_seed(index),
            )
            for index in range(num_layers)
        ]
        self.activation = self.blocks[0].activation
        self.norm = self.blocks[0].new_norm("norm") if norm_first else None

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self.width = checks.layout("inputs", inputs_shape)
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
        packing: Packed | None = None,
    ) -> Any:
        options = {"return_attention_scores": return_attention_scores, "training": training}
        if packing is None:
            steps = self._as_steps(inputs, self.width, mask, inputs_mask, segment_ids)
            masked = attention_mask is not None or attention_bias is not None
            whole = masked or return_attention_scores
            if not whole and (run := token_runner(self, steps, causal=self.causal)):
                memories = checked_memory(self, memory, memory_mask, steps.x.shape[0])
                call = functools.partial(TransformerStack.call, self, training=training)
                return run(call, *memories)
            mask = self._inputs_mask(inputs, mask, inputs_mask)
            options |= {"mask": mask, "memory_mask": memory_mask, "segment_ids": segment_ids}
            options |= {"attention_mask": attention_mask, "attention_bias": attention_bias}
        x, weights = inputs, list[Any]()
        # In a symbolic call, one block for each pattern gives every shape and every refusal.
        is_symbolic = target.current().longest == 0 and not return_attention_scores
        for block in self.blocks[: self._period if is_symbolic else None]:
            x = block(x, memory, packing=packing, **options)
            if return_attention_scores:
                x, weights = x[0], [*weights, x[1]]
        output = self._finish(x, mask, training)
        return (output, weights) if return_attention_scores else output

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
        mask, cache = checks.padding_mask("mask", mask_of(x, mask), x), list(cache)
        for number, (block, own) in enumerate(zip(self.blocks, cache, strict=True)):
            x, cache[number] = block.step(x, own, index, mask=mask)
        return self._finish(x, mask, False), cache

    def branch(self, x: Tensor, cache: list, index: Tensor, seen: Tensor) -> tuple[Tensor, list]:
        """A step of beam search. The arguments are those of `MultiHeadSelfAttention.branch`."""
        cache = list(cache)
        for number, block in enumerate(self.blocks):
            x, cache[number] = block.branch(x, cache[number], index, seen)
        return self._finish(x, None, False), cache

    @property
    def position_bias(self) -> str | PositionBias | None:
        """That of every block. As an attribute, it would be one more sublayer in a saved file."""
        return self.blocks[0].position_bias

    @property
    def grid_positions(self) -> str:  # type: ignore[override]
        return self.blocks[0].grid_positions

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activation": self.blocks[0].get_config()["activation"]}

    def _finish(self, x: Tensor, mask: Tensor | None, training: bool | None) -> Tensor:
        if not self.norm:
            return x
        normed = self.norm(ready_for_norms(x, mask), training=training)
        return with_mask(zero_masked(ops.cast(normed, self.compute_dtype), mask), mask)
