"""One layer of a Transformer encoder or decoder."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.attention_layer import child_seed
from keras_attn.layers.core.base import is_ours, register
from keras_attn.layers.core.caches import Cache, run_step
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.steps import GRID, SEQUENCE, Steps
from keras_attn.layers.core.sublayers import made_order
from keras_attn.layers.core.weighted import WeightedLayer
from keras_attn.layers.cross_attention import MultiHeadCrossAttention
from keras_attn.layers.parts.dropout import QuickDropout
from keras_attn.layers.parts.feed_forward import FeedForward, checked_activation, gelu_tanh
from keras_attn.layers.parts.normalization import NORMS, ready_for_norms
from keras_attn.layers.self_attention import MultiHeadSelfAttention
from keras_attn.ops.masks import clear_masked, zero_masked
from keras_attn.ops.tensors import Shape, Tensor

# Options that the block only hands on: to both of its attentions, and to the self-attention.
_FOR_HEADS = (
    *("key_dim", "value_dim", "num_key_value_heads", "use_gate"),
    *("scale", "softcap", "qk_norm", "alignment", "jit_compile"),
)
_FOR_SELF = ("window", "rotary", "rotary_base", "position_bias")


@register
class TransformerBlock(WeightedLayer):
    """Self-attention, cross-attention if asked for, and a feed-forward network.

    From Vaswani et al. 2017, section 3.1. It maps `(batch, steps, width)`, or a grid, to the same
    shape. Call it as `block(x)`, or as `block(x, memory)` with `cross_attention`. The weights are
    `(batch, heads, steps, steps)`, or with a memory the pair (self, cross).

    Args:
        num_heads: The number of attention heads.
        ff_dim: The hidden width of the feed-forward network.
        dropout: The rate on each residual branch.
        attention_dropout: The rate on the attention weights.
        activation: For the feed-forward network: any of Keras's, or "gelu_tanh" as in GPT-2.
        gated: Make that network `W₂ (activation(W₁ x) ⊙ W₃ x)`.
        normalization: "layer" or "rms".
        norm_first: `x + f(norm(x))` in place of `norm(x + f(x))`. The last such block needs a
            norm after it, which `TransformerStack` adds.
        causal: Hide later steps from the self-attention.
        cross_attention: Also attend over a memory, such as an encoder's output.
        epsilon: The epsilon of the norms.
        seed: Seeds dropout. None follows `keras.utils.set_random_seed`.
        key_dim, value_dim, num_key_value_heads, use_gate, scale, softcap, qk_norm, alignment,
            jit_compile: As in `MultiHeadSelfAttention`, for both attentions.
        window, rotary, rotary_base, position_bias: The same, for the self-attention only.

    Call arguments:
        mask, inputs_mask: The `(batch, steps)` padding mask, under either name.
        memory: With `cross_attention`, `(batch, memory steps, width)` or a grid.
        memory_mask: The memory's padding mask.
        attention_mask, attention_bias, segment_ids: As in `MultiHeadSelfAttention`.
        return_attention_scores: Return `(output, weights)`.

    Example:
        >>> x, memory = keras.Input((5, 8)), keras.Input((7, 12))
        >>> keras_attn.TransformerBlock(num_heads=2, ff_dim=16)(x).shape
        (None, 5, 8)
        >>> decoder = keras_attn.TransformerBlock(2, 16, causal=True, cross_attention=True)
        >>> decoder(x, memory).shape
        (None, 5, 8)
    """

    config_keys = (*_FOR_HEADS, *_FOR_SELF)

    def __init__(
        self,
        num_heads: int,
        ff_dim: int,
        *,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        activation: str | Callable = "relu",
        gated: bool = False,
        normalization: str = "layer",
        norm_first: bool = False,
        causal: bool = False,
        cross_attention: bool = False,
        epsilon: float = 1e-5,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        heads, own = (
            {x: kwargs.pop(x) for x in names if x in kwargs} for names in (_FOR_HEADS, _FOR_SELF)
        )
        super().__init__(**kwargs)
        self.num_heads = checks.size("num_heads", num_heads)
        self.ff_dim = checks.size("ff_dim", ff_dim)
        self.dropout = checks.rate("dropout", dropout)
        self.attention_dropout = checks.rate("attention_dropout", attention_dropout)
        self.activation = checked_activation(activation)
        self.gated = checks.flag("gated", gated)
        self.normalization = checks.option("normalization", normalization, NORMS)
        self.norm_first = checks.flag("norm_first", norm_first)
        self.causal = checks.flag("causal", causal)
        self.cross_attention = checks.flag("cross_attention", cross_attention)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.seed = checks.seed(seed)
        self._make_sublayers(heads, own)
        for name in (*_FOR_HEADS, *_FOR_SELF):
            setattr(self, name, getattr(self.self_attention, name))

    def _make_sublayers(self, heads: dict[str, Any], own: dict[str, Any]) -> None:
        dtype = self.dtype_policy
        heads = {**heads, "num_heads": self.num_heads, "dropout": self.attention_dropout}
        self.self_attention = MultiHeadSelfAttention(
            **heads, **own, seed=child_seed(self.seed, 1), dtype=dtype, name="self_attention"
        )
        self.self_norm = self.new_norm("self_norm")
        if self.cross_attention:
            self.memory_attention = MultiHeadCrossAttention(
                **heads, seed=child_seed(self.seed, 2), dtype=dtype, name="memory_attention"
            )
            self.memory_norm = self.new_norm("memory_norm")
        self.feed_forward = FeedForward(
            self.ff_dim, self.activation, self.gated, dtype=dtype, name="feed_forward"
        )
        self.feed_forward_norm = self.new_norm("feed_forward_norm")
        self.branch_dropout = QuickDropout(
            self.dropout, seed=child_seed(self.seed, 3), dtype=dtype, name="branch_dropout"
        )

    def new_norm(self, name: str) -> keras.Layer:
        """A norm of this block's kind."""
        return NORMS[self.normalization](epsilon=self.epsilon, dtype=self.dtype_policy, name=name)

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self.width = checks.layout("inputs", inputs_shape, SEQUENCE, GRID)
        inputs_shape = (None, None, self.width)
        self._check_memory(memory_shape)
        if self.width == 1:
            warnings.warn(
                f"Layer '{self.name}' got inputs of width 1. Its norms are over that one number, "
                "which erases its value. Widen the inputs first, as with `keras.layers.Dense(32)`.",
                stacklevel=2,
            )
        if memory_shape is not None:
            checks.layout("memory", memory_shape, SEQUENCE, GRID)
            self.memory_attention.build(inputs_shape, memory_shape)
            self.memory_norm.build(inputs_shape)
        for layer in (
            self.self_attention,
            self.self_norm,
            self.feed_forward,
            self.feed_forward_norm,
        ):
            layer.build(inputs_shape)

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
        self.self_attention._check_order(steps, self.causal)
        pairwise = {"attention_mask": attention_mask, "attention_bias": attention_bias}
        if not return_attention_scores and self._packs(steps, **pairwise):
            steps, memory = steps.packed(), self._pack_memory(memory, memory_mask, inputs.shape[0])
            return steps.give_back(self._call_packed(steps, memory, training))

        options = {"return_attention_scores": return_attention_scores, "training": training}
        attend_to_self = functools.partial(
            self.self_attention,
            mask=steps.mask,
            segment_ids=steps.segments,
            use_causal_mask=self.causal,
            **pairwise,
            **options,
        )
        prepared = self._prepare_memory(memory, memory_mask, inputs.shape[0])
        read = self._reader(prepared, query_mask=steps.mask, **options)
        output, *weights = self._forward(steps.x, steps.mask, attend_to_self, read, training)
        output = steps.give_back(output)
        if not return_attention_scores:
            return output
        return output, tuple(weights) if self.cross_attention else weights[0]

    def init_cache(
        self,
        batch: int | Tensor,
        max_length: int | Tensor,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> Cache:
        """An empty cache with room for `max_length` steps. The block must be built and causal.

        The projected memory, which no step changes, lies under the key "memory".
        """
        self._require_built("init_cache")
        if not self.causal:
            raise ValueError(
                "Only a block with `causal=True` can run step by step: in this one, earlier "
                "steps depend on later ones."
            )
        cache = self.self_attention.init_cache(batch, max_length)
        prepared = self._prepare_memory(memory, memory_mask, batch)
        return cache if prepared is None else {**cache, "memory": prepared}

    def step(
        self, x: Tensor, cache: Cache, index: int | Tensor, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Cache]:
        """Continue a causal pass. The arguments are those of `MultiHeadSelfAttention.step`."""
        return run_step(self, x, cache, index, mask)

    def branch(self, x: Tensor, cache: Cache, index: Tensor, seen: Tensor) -> tuple[Tensor, Cache]:
        """A step of beam search. The arguments are those of `MultiHeadSelfAttention.branch`."""
        step = functools.partial(self.self_attention.branch, cache=cache, index=index, seen=seen)
        read = self._reader(cache.get("memory"), training=False)
        return self._forward(x, None, step, read, training=False)

    def _step(self, x: Tensor, cache: Cache, index: Any, mask: Any) -> tuple[Tensor, Cache]:
        step = functools.partial(self.self_attention.step, cache=cache, index=index, mask=mask)
        read = self._reader(cache.get("memory"), query_mask=mask, training=False)
        y, cache = self._forward(x, mask, step, read, training=False)
        return with_mask(y, mask), cache

    def compute_output_shape(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> Shape:
        return tuple(inputs_shape)

    def get_config(self) -> dict[str, Any]:
        ours = self.activation is gelu_tanh
        activation = "gelu_tanh" if ours else keras.activations.serialize(self.activation)
        return {**super().get_config(), "activation": activation}

    def _forward(
        self, x: Tensor, mask: Any, attend_to_self: Callable, read_memory: Callable, training: Any
    ) -> tuple[Any, ...]:
        """The output, then whatever else the attentions return: weights, or a cache."""
        before = functools.partial(self._before, training=training)
        add = functools.partial(self._add_and_norm, training=training)
        x, of_memory = ready_for_norms(clear_masked(x, mask), mask), []

        y, *of_self = _as_tuple(attend_to_self(before(self.self_norm, x)))
        x = add(self.self_norm, x, y)
        if self.cross_attention:
            y, *of_memory = _as_tuple(read_memory(before(self.memory_norm, x)))
            x = add(self.memory_norm, x, y)
        y = self.feed_forward(before(self.feed_forward_norm, x))
        x = add(self.feed_forward_norm, x, y)

        return zero_masked(x, mask), *of_self, *of_memory

    def _before(self, norm: keras.Layer, x: Tensor, training: bool | None) -> Tensor:
        return norm(x, training=training) if self.norm_first else x

    def _add_and_norm(self, norm: keras.Layer, x: Tensor, y: Tensor, training: Any) -> Tensor:
        x = x + ops.cast(self.branch_dropout(y, training=training), self.compute_dtype)
        return x if self.norm_first else ops.cast(norm(x, training=training), self.compute_dtype)

    def _packs(self, steps: Steps, **pairwise: Tensor | None) -> bool:
        """Whether to work on real tokens alone. A user's own part may need them in their rows."""
        if any(x is not None for x in pairwise.values()):
            return False
        ours = all(is_ours(x) and x.activity_regularizer is None for x in made_order(self))
        return ours and self.self_attention._packs(steps, self.causal)

    def _call_packed(self, steps: Steps, memory: Any, training: bool | None) -> Tensor:
        """The packed output, from packed inputs."""

        def attend_to_self(x: Tensor) -> Any:
            x = ops.cast(x, self.self_attention.compute_dtype)
            return self.self_attention._attend(steps._replace(x=x), self.causal, training)

        def read_memory(x: Tensor) -> Tensor:
            return self.memory_attention._attend_packed(steps._replace(x=x), memory, training)

        x = ops.cast(steps.x, self.compute_dtype)
        return self._forward(x, None, attend_to_self, read_memory, training)[0]

    def _reader(self, prepared: Any, **options: Any) -> Callable:
        return lambda query: self.memory_attention.attend(query, prepared, **options)

    def _pack_memory(self, memory: Tensor | None, mask: Tensor | None, batch: Any) -> Steps | None:
        self._check_memory(memory, mask)
        if memory is None:
            return None
        return Steps.of(*self.memory_attention._checked_memory(memory, mask, batch)).packed()

    def _prepare_memory(self, memory: Tensor | None, mask: Tensor | None, batch: Any) -> Any:
        self._check_memory(memory, mask)
        if memory is None:
            return None
        return self.memory_attention._prepare_as_memory(memory, mask, batch)

    def _check_memory(self, memory: Any, mask: Any = None) -> None:
        if self.cross_attention and memory is None:
            raise ValueError(
                "A block with `cross_attention=True` needs a `memory`: call `block(x, memory)`, "
                "or `block.init_cache(batch, max_length, memory)`."
            )
        if not self.cross_attention and memory is not None:
            raise ValueError(
                "This block was given a `memory` but has no cross-attention. "
                "Make it with `cross_attention=True`."
            )
        if memory is None and mask is not None:
            raise ValueError("`memory_mask` came with no `memory`. For the inputs, pass `mask`.")


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
