"""Several Transformer blocks, one after another."""

from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.attention_layer import child_seed
from keras_attn.layers.core.base import is_ours, register
from keras_attn.layers.core.caches import Cache
from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.recording import current_record
from keras_attn.layers.core.steps import GRID, SEQUENCE, Steps
from keras_attn.layers.core.weighted import WeightedLayer
from keras_attn.layers.parts.normalization import ready_for_norms
from keras_attn.layers.transformer_block import TransformerBlock
from keras_attn.ops.masks import zero_masked
from keras_attn.ops.tensors import Shape, Tensor

_BLOCK_OPTIONS = [
    key
    for key in TransformerBlock.config_keys
    if key not in (*WeightedLayer.config_keys, "num_heads", "ff_dim", "seed")
]


@register
class TransformerStack(WeightedLayer):
    """Several `TransformerBlock`s and, if they have `norm_first`, a final norm.

    It maps `(batch, steps, width)`, or a grid, to the same shape, and adds no positions. Its
    attention weights and its cache are lists with an entry for each block.

    Args:
        num_layers: The number of blocks.
        num_heads, ff_dim, seed, **kwargs: The arguments of `TransformerBlock`, for every block. All
            blocks share one `PositionBias`.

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
        **kwargs: Any,
    ) -> None:
        options = {key: kwargs.pop(key) for key in _BLOCK_OPTIONS if key in kwargs}
        super().__init__(**kwargs)
        self.num_layers = checks.size("num_layers", num_layers)
        self.seed = checks.seed(seed)
        options |= {"num_heads": num_heads, "ff_dim": ff_dim, "dtype": self.dtype_policy}
        self.blocks = [
            TransformerBlock(**options, seed=child_seed(self.seed, index), name=f"block_{index}")
            for index in range(self.num_layers)
        ]
        first = self.blocks[0]
        self.num_heads, self.ff_dim = first.num_heads, first.ff_dim
        self.norm = first.new_norm("norm") if first.norm_first else None

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self.width = checks.layout("inputs", inputs_shape, SEQUENCE, GRID)
        for block in self.blocks:
            block.build(inputs_shape, memory_shape)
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
        x = self._as_input("inputs", inputs, self.width, SEQUENCE, GRID)
        mask, weights = self._inputs_mask(x, mask, inputs_mask), []
        steps = Steps.of(x, mask, segment_ids)
        pairwise = {"attention_mask": attention_mask, "attention_bias": attention_bias}
        if not return_attention_scores and self._packs(steps, **pairwise):
            return self._call_packed(steps, memory, memory_mask, training)
        for block in self.blocks:
            x = block(
                x,
                memory,
                mask=mask,
                memory_mask=memory_mask,
                **pairwise,
                segment_ids=segment_ids,
                return_attention_scores=return_attention_scores,
                training=training,
            )
            if return_attention_scores:
                x, found = x
                weights.append(found)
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
        self, x: Tensor, cache: list[Cache], index: int | Tensor, *, mask: Tensor | None = None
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

    def get_config(self) -> dict[str, Any]:
        of_block = self.blocks[0].get_config()
        return {**super().get_config(), **{key: of_block[key] for key in _BLOCK_OPTIONS}}

    @classmethod
    def _object_keys(cls) -> tuple[str, ...]:
        return (*cls.config_keys, *_BLOCK_OPTIONS)

    def _packs(self, steps: Steps, **pairwise: Tensor | None) -> bool:
        """Whether to pack once for all blocks, which are then not called, nor heard, as layers."""
        return current_record() is None and all(
            is_ours(block)
            and block.activity_regularizer is None
            and block._packs(steps, **pairwise)
            for block in self.blocks
        )

    def _call_packed(self, steps: Steps, memory: Any, memory_mask: Any, training: Any) -> Tensor:
        first = self.blocks[0]
        first.self_attention._check_order(steps, first.causal)
        memory = first._pack_memory(memory, memory_mask, steps.x.shape[0])
        steps = steps.packed()
        for block in self.blocks:
            steps = steps._replace(x=block._call_packed(steps, memory, training))
        return steps.give_back(self._finish(steps.x, None, training))

    def _finish(self, x: Tensor, mask: Tensor | None, training: bool | None) -> Tensor:
        if not self.norm:
            return x
        normed = ops.cast(
            self.norm(ready_for_norms(x, mask), training=training), self.compute_dtype
        )
        return with_mask(zero_masked(normed, mask), mask)
