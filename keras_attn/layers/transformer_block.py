"""One layer of a Transformer encoder or decoder."""

from collections.abc import Callable
from typing import Any

import keras

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import SEQUENCE, MaskedLayer, child_seed, register
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.query import GRID
from keras_attn.layers.cross_attention import MultiHeadCrossAttention
from keras_attn.layers.parts.dropout import QuickDropout
from keras_attn.layers.parts.normalization import QuickNormalization
from keras_attn.layers.self_attention import Cache, MultiHeadSelfAttention, run_step
from keras_attn.ops.masks import clear_masked, zero_masked
from keras_attn.ops.tensors import Shape, Tensor, linear


def _gelu_tanh(x: Tensor) -> Tensor:
    """GPT-2's approximation of GELU, for which Keras has no name."""
    return keras.activations.gelu(x, approximate=True)


class _FeedForward(MaskedLayer):
    """`W₂ activation(W₁ x + b₁) + b₂`."""

    def __init__(self, units: int, activation: Callable, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.activation = activation

    def build(self, inputs_shape: Shape) -> None:
        self.hidden_kernel = self._kernel("hidden_kernel", inputs_shape[-1], self.units)
        self.hidden_bias = self._bias("hidden_bias", self.units)
        self.output_kernel = self._kernel("output_kernel", self.units, inputs_shape[-1])
        self.output_bias = self._bias("output_bias", inputs_shape[-1])

    def call(self, inputs: Tensor) -> Tensor:
        hidden = self.activation(linear(inputs, self.hidden_kernel, self.hidden_bias))
        return linear(hidden, self.output_kernel, self.output_bias)


@register
class TransformerBlock(MaskedLayer):
    """Self-attention, cross-attention if asked for, and a feed-forward network.

    From Vaswani et al. 2017, section 3.1. `(batch, steps, width)` in and out. Call it as
    `block(x)`, or as `block(x, memory)` with `cross_attention`. The weights are
    `(batch, heads, steps, steps)`, or with a memory the pair (self, cross).

    Args:
        num_heads: The number of attention heads.
        ff_dim: The hidden width of the feed-forward network.
        dropout: The rate on each residual branch.
        attention_dropout: The rate on the attention weights.
        activation: That of the feed-forward network: any of Keras's, or "gelu_tanh".
        norm_first: `x + f(norm(x))` in place of `norm(x + f(x))`. End a stack of such blocks
            with a `LayerNormalization`.
        causal: Hide later steps from the self-attention.
        cross_attention: Also attend over a memory, such as an encoder's output.
        epsilon: That of the layer normalisations.
        key_dim, num_key_value_heads: As in `MultiHeadSelfAttention`, for both attentions.
        window, rotary: As in `MultiHeadSelfAttention`, for the self-attention alone.
        seed, jit_compile: As in every attention layer.

    Call arguments:
        mask, inputs_mask: Two names for the `(batch, steps)` padding mask.
        memory_mask: `(batch, memory steps)`.
        attention_mask: For the self-attention.
        return_attention_scores: Return `(output, weights)`.
    """

    config_keys = (
        *("num_heads", "ff_dim", "dropout", "attention_dropout", "norm_first", "causal"),
        *("cross_attention", "epsilon", "key_dim", "window", "num_key_value_heads", "rotary"),
        *("seed", "jit_compile"),
    )

    def __init__(
        self,
        num_heads: int,
        ff_dim: int,
        *,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        activation: str | Callable = "relu",
        norm_first: bool = False,
        causal: bool = False,
        cross_attention: bool = False,
        epsilon: float = 1e-5,
        key_dim: int | None = None,
        window: int | None = None,
        num_key_value_heads: int | None = None,
        rotary: bool = False,
        seed: int | None = None,
        jit_compile: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = checks.size("num_heads", num_heads)
        self.ff_dim = checks.size("ff_dim", ff_dim)
        self.dropout = checks.rate("dropout", dropout)
        self.attention_dropout = checks.rate("attention_dropout", attention_dropout)
        self.activation = keras.activations.get(
            _gelu_tanh if activation == "gelu_tanh" else activation
        )
        self.norm_first = checks.flag("norm_first", norm_first)
        self.causal = checks.flag("causal", causal)
        self.cross_attention = checks.flag("cross_attention", cross_attention)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.key_dim = checks.optional_size("key_dim", key_dim)
        self.window = checks.optional_size("window", window)
        self.num_key_value_heads = checks.optional_size("num_key_value_heads", num_key_value_heads)
        self.rotary = checks.flag("rotary", rotary)
        self.seed = checks.seed(seed)
        self.jit_compile = jit_compile
        self._make_sublayers()

    def _make_sublayers(self) -> None:
        dtype = self.dtype_policy

        def attention(kind: type, name: str, index: int, **options: Any) -> Any:
            return kind(
                self.num_heads,
                key_dim=self.key_dim,
                num_key_value_heads=self.num_key_value_heads,
                dropout=self.attention_dropout,
                seed=child_seed(self.seed, index),
                jit_compile=self.jit_compile,
                dtype=dtype,
                name=name,
                **options,
            )

        def norm(name: str) -> keras.Layer:
            return QuickNormalization(epsilon=self.epsilon, dtype=dtype, name=name)

        self.self_attention = attention(
            MultiHeadSelfAttention, "self_attention", 1, window=self.window, rotary=self.rotary
        )
        self.self_norm = norm("self_norm")
        if self.cross_attention:
            self.memory_attention = attention(MultiHeadCrossAttention, "memory_attention", 2)
            self.memory_norm = norm("memory_norm")
        self.feed_forward = _FeedForward(
            self.ff_dim, self.activation, dtype=dtype, name="feed_forward"
        )
        self.feed_forward_norm = norm("feed_forward_norm")
        self.branch_dropout = QuickDropout(
            self.dropout, seed=child_seed(self.seed, 3), dtype=dtype, name="branch_dropout"
        )

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self.width = checks.layout("inputs", inputs_shape, SEQUENCE)
        self._check_memory(memory_shape)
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
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        inputs = self._as_input("inputs", inputs, self.width, SEQUENCE)
        mask = self._inputs_mask(inputs, mask, inputs_mask)
        prepared = self._prepare_memory(memory, memory_mask, inputs.shape[0])
        options = {"return_attention_scores": return_attention_scores, "training": training}
        weights = []

        def output_of(result: Any) -> Tensor:
            if not return_attention_scores:
                return result
            weights.append(result[1])
            return result[0]

        def attend_to_self(x: Tensor) -> Tensor:
            masks = {"mask": mask, "attention_mask": attention_mask}
            return output_of(
                self.self_attention(x, use_causal_mask=self.causal, **masks, **options)
            )

        def attend_to_memory(x: Tensor) -> Tensor:
            return output_of(self.memory_attention.attend(x, prepared, query_mask=mask, **options))

        output = self._run_branches(inputs, mask, attend_to_self, attend_to_memory, training)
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
        """Go on with a causal pass. The arguments are those of `MultiHeadSelfAttention.step`."""
        return run_step(self, x, cache, index, mask)

    def _step(
        self,
        x: Tensor,
        cache: Cache,
        index: int | Tensor,
        mask: Tensor | None,
        seen: Tensor | None = None,
    ) -> tuple[Tensor, Cache]:
        """With `seen`, the steps are the hypotheses of `MultiHeadSelfAttention._branch`."""
        updated = dict(cache)

        def attend_to_self(x: Tensor) -> Tensor:
            if seen is None:
                y, new_cache = self.self_attention.step(x, cache, index, mask=mask)
            else:
                y, new_cache = self.self_attention._branch(x, cache, index, seen)
            updated.update(new_cache)
            return y

        def attend_to_memory(x: Tensor) -> Tensor:
            return self.memory_attention.attend(x, cache["memory"], query_mask=mask)

        return self._run_branches(x, mask, attend_to_self, attend_to_memory, False), updated

    def compute_output_shape(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> Shape:
        return tuple(inputs_shape)

    def get_config(self) -> dict[str, Any]:
        ours = self.activation is _gelu_tanh
        activation = "gelu_tanh" if ours else keras.activations.serialize(self.activation)
        return {**super().get_config(), "activation": activation}

    def _run_branches(
        self,
        x: Tensor,
        mask: Tensor | None,
        attend_to_self: Callable,
        attend_to_memory: Callable,
        training: bool | None,
    ) -> Tensor:
        branches: list[tuple[Callable, keras.Layer]] = [
            (attend_to_self, self.self_norm),
            (self.feed_forward, self.feed_forward_norm),
        ]
        if self.cross_attention:
            branches.insert(1, (attend_to_memory, self.memory_norm))
        x = clear_masked(x, mask)
        for branch, norm in branches:
            change = branch(norm(x, training=training) if self.norm_first else x)
            x = x + self.branch_dropout(change, training=training)
            x = x if self.norm_first else norm(x, training=training)
        return with_mask(zero_masked(x, mask), mask)

    def _prepare_memory(self, memory: Tensor | None, mask: Tensor | None, batch: Any) -> Any:
        self._check_memory(memory)
        if memory is None and mask is not None:
            raise ValueError("`memory_mask` came with no `memory`. For the inputs, pass `mask`.")
        if memory is None:
            return None
        return self.memory_attention._prepare_as_memory(memory, mask, batch)

    def _check_memory(self, memory: Any) -> None:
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
