import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.caches import Cache, Index, run_step
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.real_tokens import Packed, token_runner
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.steps import Steps, over_itself
from keras_attn.layers.core.weighted import Projection, WeightedLayer, own_weight
from keras_attn.layers.cross_attention import MultiHeadCrossAttention
from keras_attn.layers.parts.dropout import QuickDropout
from keras_attn.layers.parts.normalization import NORMS, ready_for_norms
from keras_attn.layers.position_bias import PositionBias
from keras_attn.layers.self_attention import MultiHeadSelfAttention
from keras_attn.ops.masks import clear_masked, zero_masked
from keras_attn.ops.noise import drop
from keras_attn.ops.positions import BASE
from keras_attn.ops.tensors import Shape, Tensor, shape_of
from keras_attn.patterns import Pattern


def gelu_tanh(x: Tensor) -> Tensor:
    """GPT-2's approximation of GELU, for which Keras has no name."""
    return keras.activations.gelu(x, approximate=True)


# oneDNN applies these inside a matrix product.
_FUSED = (keras.activations.relu, keras.activations.gelu, gelu_tanh)


def checked_activation(activation: Any) -> Callable:
    found = keras.activations.get(gelu_tanh if activation == "gelu_tanh" else activation)
    if found is keras.activations.glu:
        raise ValueError(
            '`activation="glu"` would halve the width. For a gated network pass `gated=True`, with '
            'activation="sigmoid" for GLU, "silu" for SwiGLU or "gelu" for GEGLU.'
        )
    return found


class FeedForward(WeightedLayer):
    """`W₂ activation(W₁ x + b₁) + b₂`. If `gated`, the activation is multiplied by `W₃ x + b₃`."""

    config_keys = ("ff_dim", "gated")

    def __init__(self, activation: Callable, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activation

    def build(self, inputs_shape: Shape) -> None:
        self._hidden = Projection(self, "hidden_kernel", (inputs_shape[-1], self.ff_dim))
        self._output = Projection(self, "output_kernel", (self.ff_dim, inputs_shape[-1]))
        if self.gated:
            self._linear = Projection(self, "linear_kernel", (inputs_shape[-1], self.ff_dim))

    def call(self, inputs: Tensor) -> Tensor:
        if self.activation in _FUSED:
            hidden = self._hidden(inputs, self.activation)
        else:  # A user's own may count on the axes.
            hidden = self.activation(self._hidden(inputs))
        return self._output(hidden * self._linear(inputs) if self.gated else hidden)


class TransformerBlock(WeightedLayer):
    """An encoder or decoder layer: self-attention, any cross-attention, a feed-forward network.

    From Vaswani et al. 2017, section 3.1. It maps `(batch, steps, width)`, or a grid, to the same
    shape. Call it as `block(x)`, or as `block(x, memory)` with `cross_attention`. The weights are
    `(batch, heads, steps, steps)`, or with a memory the pair (self, cross).

    Args:
        num_heads: The number of attention heads.
        ff_dim: The hidden width of the feed-forward network.
        dropout: The rate on each residual branch.
        attention_dropout: The rate on the attention weights.
        drop_path: The chance that a row skips a residual branch in training (Huang et al. 2016).
        layer_scale: The first value of a learnt factor for each feature of each branch
            (Touvron et al. 2021). None means no factor.
        activation: For the feed-forward network: any of Keras's, or "gelu_tanh" as in GPT-2.
        gated: Make that network `W₂ (activation(W₁ x) ⊙ W₃ x)`.
        normalization: "layer" or "rms".
        norm_first: `x + f(norm(x))` in place of `norm(x + f(x))`. The last such block needs a
            norm after it, which `TransformerStack` adds.
        causal: Hide later steps from the self-attention.
        cross_attention: Also attend over a memory, such as an encoder's output.
        epsilon: The epsilon of the norms.
        key_dim, value_dim, num_key_value_heads, use_gate, scale, softcap, qk_norm, alignment,
            seed, jit_compile, find_mask: As in `MultiHeadSelfAttention`, for both attentions.
        pattern, window, rotary, rotary_dim, rotary_base, position_bias, grid_positions: The same,
            for the self-attention only.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

    Call arguments:
        memory: With `cross_attention`, `(batch, memory steps, width)` or a grid.
        memory_mask: The memory's padding mask.
        mask, inputs_mask, attention_mask, attention_bias, segment_ids, return_attention_scores,
            packing: As in `MultiHeadSelfAttention`.

    Example:
        >>> decoder = keras_attn.TransformerBlock(2, 16, causal=True, cross_attention=True)
        >>> decoder(keras.Input((5, 8)), keras.Input((7, 12))).shape
        (None, 5, 8)
    """

    weight_axes = (Axes("self"), Axes("cross", keys="memory"))

    def __init__(
        self,
        num_heads: int,
        ff_dim: int,
        *,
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
        seed: int | None = None,
        key_dim: int | None = None,
        num_key_value_heads: int | None = None,
        value_dim: int | None = None,
        use_gate: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        qk_norm: bool = False,
        alignment: str = "softmax",
        jit_compile: bool | str = "auto",
        pattern: Pattern | None = None,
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
        self.activation, self.pattern = checked_activation(activation), pattern
        self.self_attention = self._part(
            MultiHeadSelfAttention,
            "self_attention",
            pattern=pattern,
            position_bias=position_bias,
            grid_positions=grid_positions,
            dropout=attention_dropout,
            seed=self._part_seed(1),
        )
        self.self_norm = self.new_norm("self_norm")
        if cross_attention:
            own = {"dropout": attention_dropout, "seed": self._part_seed(2)}
            self.memory_attention = self._part(MultiHeadCrossAttention, "memory_attention", **own)
            self.memory_norm = self.new_norm("memory_norm")
        self.feed_forward = self._part(FeedForward, "feed_forward", activation=self.activation)
        self.feed_forward_norm = self.new_norm("feed_forward_norm")
        self.branch_dropout = QuickDropout(
            self.dropout, seed=self._part_seed(3), dtype=self.dtype_policy, name="branch_dropout"
        )
        if drop_path:
            self.seed_generator = keras.random.SeedGenerator(self._part_seed(4))
        self.position_bias = position_bias
        if causal and pattern is not None and pattern._looks_ahead:
            raise ValueError(
                f"`causal=True` would hide the later keys that {pattern!r} shows. Leave it out: "
                "the pattern is causal after its prefix."
            )

    @property
    def grid_positions(self) -> str:  # The attention's own, which older weights may change.
        return self.self_attention.grid_positions

    @grid_positions.setter
    def grid_positions(self, value: str) -> None:
        self.self_attention.grid_positions = value

    def new_norm(self, name: str) -> keras.Layer:
        return NORMS[self.normalization](epsilon=self.epsilon, dtype=self.dtype_policy, name=name)

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self.width = checks.layout("inputs", inputs_shape)
        line = (None, None, self.width)
        _check_memory(self, memory_shape)
        if self.width == 1:
            warnings.warn(
                f"Layer '{self.name}' got inputs of width 1. Its norms are over that one number, "
                "which erases its value. Widen the inputs first, as with `keras.layers.Dense(32)`.",
                stacklevel=2,
            )
        if memory_shape is not None:
            self.memory_width = checks.layout("memory", memory_shape)
            self.memory_attention.build(line, memory_shape)
            self.memory_norm.build(line)
        self.self_attention.build((None,) * (len(inputs_shape) - 1) + (self.width,))
        for layer in (self.self_norm, self.feed_forward, self.feed_forward_norm):
            layer.build(line)
        branches = ("self", *["memory"] * self.cross_attention, "feed_forward")
        for name in branches if self.layer_scale else ():
            start = keras.initializers.Constant(self.layer_scale)
            own_weight(self, f"{name}_scale", (self.width,), start)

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
        x, of_self, of_memory = inputs, {"packing": packing}, {"packing": packing}
        if packing is None:
            steps = self._as_steps(inputs, self.width, mask, inputs_mask, segment_ids)
            memories = checked_memory(self, memory, memory_mask, steps.x.shape[0])
            x, given = over_itself(steps, attention_mask, attention_bias, self.num_heads)
            whole = bool(given) or return_attention_scores
            if not whole and (run := token_runner(self, steps, causal=self.causal)):
                call = functools.partial(TransformerBlock.call, self, training=training)
                return run(call, *memories)
            mask = self._inputs_mask(inputs, mask, inputs_mask)
            x = ops.reshape(x, shape_of(inputs)) if steps.grid else x
            x = ready_for_norms(clear_masked(x, mask), mask)
            of_self = {"mask": mask, "segment_ids": segment_ids}
            of_self |= {"attention_mask": attention_mask, "attention_bias": attention_bias}
            of_memory = {"query_mask": steps.mask, "value_mask": memory_mask}

        options = {"return_attention_scores": return_attention_scores, "training": training}
        query = self._before("self", x, training)
        found = self.self_attention(query, use_causal_mask=self.causal, **of_self, **options)
        y, weights = found if return_attention_scores else (found, None)
        x = self._after("self", x, y, training, packing)
        if self.cross_attention:
            line = Steps.of(self._before("memory", x, training), None)
            found = self.memory_attention(line.x, memory, **of_memory, **options)
            if return_attention_scores:
                found, weights = found[0], (weights, found[1])
            x = self._after("memory", x, line.give_back(found), training, packing)
        output = self._feed_forward(x, mask, training, packing)
        return (output, weights) if return_attention_scores else output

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
        if not self.causal and (self.pattern is None or self.pattern._looks_ahead is None):
            raise ValueError(
                "Only a block with `causal=True`, or whose pattern is within `Causal()` or a "
                "`Prefix`, can run step by step: in this one, earlier steps depend on later ones."
            )
        cache = self.self_attention.init_cache(batch, max_length)
        for steps in checked_memory(self, memory, memory_mask, batch):
            cache["memory"] = self.memory_attention.prepare(steps.x, value_mask=steps.mask)
        return cache

    def step(
        self, x: Tensor, cache: Cache, index: Index = None, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Cache]:
        """Continue a causal pass. The arguments are those of `MultiHeadSelfAttention.step`."""
        return run_step(self, x, cache, index, mask)

    def branch(self, x: Tensor, cache: Cache, index: Tensor, seen: Tensor) -> tuple[Tensor, Cache]:
        """A step of beam search. The arguments are those of `MultiHeadSelfAttention.branch`."""
        y, cache = self.self_attention.branch(self._before("self", x), cache, index, seen)
        return self._rest_of_step(x, y, cache, None), cache

    def get_config(self) -> dict[str, Any]:
        ours = self.activation is gelu_tanh
        activation = "gelu_tanh" if ours else keras.activations.serialize(self.activation)
        return {**super().get_config(), "activation": activation}

    def _step(self, x: Tensor, cache: Cache, index: Index, mask: Any) -> tuple[Tensor, Cache]:
        x = ready_for_norms(clear_masked(x, mask), mask)
        y, cache = self.self_attention.step(self._before("self", x), cache, index, mask=mask)
        return self._rest_of_step(x, y, cache, mask), cache

    def _rest_of_step(self, x: Tensor, y: Tensor, cache: Cache, mask: Tensor | None) -> Tensor:
        x = self._after("self", x, y)
        if self.cross_attention:
            query, memory = self._before("memory", x), cache["memory"]
            y = self.memory_attention.attend(query, memory, query_mask=mask, training=False)
            x = self._after("memory", x, y)
        return self._feed_forward(x, mask, False, None)

    def _feed_forward(self, x: Tensor, mask: Any, training: Any, packing: Packed | None) -> Tensor:
        y = self.feed_forward(self._before("feed_forward", x, training))
        x = self._after("feed_forward", x, y, training, packing)
        return with_mask(zero_masked(x, mask), mask)

    def _before(self, branch: str, x: Tensor, training: Any = False) -> Tensor:
        return getattr(self, f"{branch}_norm")(x, training=training) if self.norm_first else x

    def _after(
        self, branch: str, x: Tensor, y: Tensor, training: Any = False, packing: Any = None
    ) -> Tensor:
        """`x` plus a branch's output `y`, after its dropout, its scale and the dropping of rows."""
        dtype = self.compute_dtype
        y = ops.cast(self.branch_dropout(y, training=training), dtype)
        if self.layer_scale:
            y = y * ops.cast(getattr(self, f"{branch}_scale"), dtype)
        if training and self.drop_path:
            rows = ops.ones((shape_of(packing.mask if packing else y)[0], 1), dtype)
            kept = drop(rows, self.drop_path, self.seed_generator.next())
            kept = packing.pick(kept) if packing else kept
            y = y * ops.expand_dims(kept, tuple(range(2, len(y.shape))))
        if self.norm_first:
            return x + y
        return ops.cast(getattr(self, f"{branch}_norm")(x + y, training=training), dtype)


def checked_memory(layer: Any, memory: Tensor | None, mask: Any, batch: Any) -> list[Steps]:
    """The memory of a block or a stack, in a list that is empty if it takes none."""
    _check_memory(layer, memory)
    if memory is not None:
        return [layer._as_memory("memory", memory, mask, layer.memory_width, batch)]
    if mask is not None:
        raise ValueError("`memory_mask` came with no `memory`. For the inputs, pass `mask`.")
    return []


def _check_memory(layer: Any, memory: Any) -> None:
    if layer.cross_attention and memory is None:
        raise ValueError("`cross_attention=True` needs a `memory`, in a call and in `init_cache`.")
    if not layer.cross_attention and memory is not None:
        raise ValueError("This block has no cross-attention. Pass `cross_attention=True` for one.")
