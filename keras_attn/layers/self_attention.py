"""Multi-head attention of a sequence over itself, whole or step by step."""

from typing import Any, Self

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import SEQUENCE, STEP, register
from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.multi_head import MultiHeadLayer
from keras_attn.layers.core.projection import Projection
from keras_attn.layers.weights.from_keras import to_self_attention
from keras_attn.ops import loops
from keras_attn.ops.attention import Attended, Operands, Recipe, weigh
from keras_attn.ops.masks import clear_masked, mask_or_ones, real_lengths, real_positions
from keras_attn.ops.positions import rotate
from keras_attn.ops.tensors import Shape, Tensor, grouped_matmul, linear, split_heads

Cache = dict[str, Any]
"""Decoding state: a nest of batch-first tensors whose shapes stay the same from step to step."""


@register
class MultiHeadSelfAttention(MultiHeadLayer):
    """Heads `softmax(Q Kᵀ / √key_dim) V`, joined and projected (Vaswani et al. 2017, 3.2).

    `(batch, steps, width)` in and out; the weights are `(batch, heads, steps, steps)`.

    Args:
        window: Step i sees step j only when `|i - j| <= window`, counted in real tokens.
        rotary: Rotate queries and keys by their position (Su et al. 2021).
        num_heads, key_dim, **kwargs: Those of `MultiHeadLayer`, and of every attention layer.

    Call arguments:
        mask, inputs_mask: Two names for the `(batch, steps)` padding mask.
        attention_mask: `(batch, steps, steps)` or `(batch, heads, steps, steps)`.
        use_causal_mask: Hide later steps.
        return_attention_scores: Return `(output, weights)`.
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int | None = None,
        *,
        window: int | None = None,
        rotary: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads, key_dim, **kwargs)
        self.window = checks.optional_size("window", window)
        self.rotary = checks.flag("rotary", rotary)

    @classmethod
    def from_keras(cls, layer: Any, **options: Any) -> Self:
        """A built copy of a trained `keras.layers.MultiHeadAttention` or `GroupQueryAttention`.

        `new(x)` equals `layer(x, x)` wherever a query is real and sees a key. `options`, such
        as `name` or `jit_compile`, go to the constructor. What cannot be carried over is refused.
        """
        return to_self_attention(cls, layer, options)

    def build(self, inputs_shape: Shape) -> None:
        self.width = checks.layout("inputs", inputs_shape, SEQUENCE)
        self._size_heads(self.width)
        if self.rotary and self.head_width % 2:
            raise ValueError(
                f"`rotary` turns pairs of features, but a head is {self.head_width} wide. "
                "Pass an even `key_dim`."
            )
        fused = (self.num_heads + 2 * self.memory_heads) * self.head_width
        self._qkv = Projection(self, "qkv_kernel", (self.width, fused))
        self._build_output(self.width)

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        inputs = self._as_input("inputs", inputs, self.width, SEQUENCE)
        mask = self._inputs_mask(inputs, mask, inputs_mask)
        batch, steps, _ = inputs.shape
        positions = real_positions(mask_or_ones(mask, inputs))
        operands = Operands(
            *self._project(clear_masked(inputs, mask), positions),
            query_mask=mask,
            key_mask=mask,
            attention_mask=checks.attention_mask(
                attention_mask, (batch, self.num_heads, steps, steps)
            ),
            causal_offset=0 if use_causal_mask else None,
            centres=positions if self.window else None,
            seed=self._draw_seed(training),
        )
        rows, length, _ = ops.shape(inputs)
        shape = (rows, self.num_heads, length, length) if return_attention_scores else None
        attended = self._run(Recipe(window=self.window), operands, shape)
        output = with_mask(self._project_output(attended), mask)
        return (output, attended.weights) if return_attention_scores else output

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return tuple(inputs_shape)

    def init_cache(self, batch: int | Tensor, max_length: int | Tensor) -> Cache:
        """An empty cache with room for `max_length` steps. The layer must be built."""
        self._require_built("init_cache")
        for name, size in (("batch", batch), ("max_length", max_length)):
            if not ops.is_tensor(size):
                checks.size(name, size)
        shape = (batch, self.memory_heads, max_length, self.head_width)
        return {
            "key": ops.zeros(shape, self.compute_dtype),
            "value": ops.zeros(shape, self.compute_dtype),
            "mask": ops.zeros((batch, max_length), "bool"),
        }

    def step(
        self, x: Tensor, cache: Cache, index: int | Tensor, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Cache]:
        """Go on with a causal pass.

        Args:
            x: `(batch, width)` for one step, or `(batch, steps, width)` for any number.
            cache: From `init_cache` or the last step. It is not changed.
            index: The number of steps that the cache holds, padding included. A tensor is not
                checked against `max_length`, and steps past the end are not stored.
            mask: The padding mask of `x`, as for a batch of prompts of unequal length.

        Returns:
            What the full causal pass gives at these steps, and the new cache.
        """
        return run_step(self, x, cache, index, mask)

    def _check_arguments(self, args: tuple, kwargs: dict[str, Any]) -> None:
        super()._check_arguments(args, kwargs)
        if len(args) > 1 or kwargs.keys() & {"query", "value", "key"}:
            raise ValueError(
                "`MultiHeadSelfAttention` takes one tensor: call `layer(x)`. For "
                "`layer(query, value)`, as Keras's layer is called, use `MultiHeadCrossAttention`."
            )

    def _step(
        self, x: Tensor, cache: Cache, index: int | Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Cache]:
        _check_room(x, cache, index)

        index = ops.cast(ops.convert_to_tensor(index), "int32")
        slots = ops.arange(ops.shape(cache["mask"])[1], dtype="int32") - index
        earlier = ops.logical_and(cache["mask"], slots[None] < 0)
        new_mask = mask_or_ones(mask, x)
        positions = real_lengths(earlier)[:, None] + real_positions(new_mask)
        query, key, value = self._project(clear_masked(x, mask), positions, x.shape[1] == 1)
        cache = {
            **cache,
            "key": _write(cache["key"], key, slots, axis=2),
            "value": _write(cache["value"], value, slots, axis=2),
            "mask": _write(earlier, new_mask, slots, axis=1),
        }
        operands = Operands(
            query,
            cache["key"],
            cache["value"],
            query_mask=mask,
            key_mask=cache["mask"],
            causal_offset=index,
            centres=positions if self.window else None,
        )
        attended = self._run(Recipe(window=self.window), operands, None)
        return with_mask(self._project_output(attended), mask), cache

    def _branch(self, x: Tensor, cache: Cache, index: Tensor, seen: Tensor) -> tuple[Tensor, Cache]:
        """A step of several hypotheses that share one cache, so that it is never reordered.

        Only for a layer with no window and no rotation.

        Args:
            x: `(batch, hypotheses, width)`, which go into the cache's slots from `index`.
            seen: `(batch, hypotheses, slots)`: each one's own slot and those of its ancestors.
        """
        query, key, value = self._project(x, None, few_steps=True)
        key, value = (
            loops.append(cache[name], new, index, axis=2)
            for name, new in (("key", key), ("value", value))
        )
        operands = Operands(query, key, value, attention_mask=ops.expand_dims(seen, 1))
        _, weights, _, _ = weigh(Recipe(), operands)
        context = grouped_matmul(ops.cast(weights, self.compute_dtype), value)
        return self._project_output(Attended(context)), {"key": key, "value": value}

    def _project(
        self, inputs: Tensor, positions: Tensor | None, few_steps: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        queries, memory = self.num_heads * self.head_width, self.memory_heads * self.head_width

        def split(x: Tensor) -> list[Tensor]:
            return ops.split(x, [queries, queries + memory], axis=-1)

        # Split and scale whichever is smaller: the product, or the weights.
        if few_steps:
            query, key, value = split(self._qkv(inputs))
            query = query * self.query_scale
        else:
            kernels, biases = split(self._qkv.kernel), split(self._qkv.bias)
            query = linear(inputs, kernels[0] * self.query_scale, biases[0] * self.query_scale)
            key, value = (linear(inputs, kernels[i], biases[i]) for i in (1, 2))
        query = split_heads(query, self.num_heads)
        key, value = split_heads(key, self.memory_heads), split_heads(value, self.memory_heads)
        if self.rotary:
            query, key = rotate(query, positions), rotate(key, positions)
        return query, key, value


def run_step(
    layer: Any, x: Tensor, cache: Cache, index: int | Tensor, mask: Tensor | None
) -> tuple[Tensor, Cache]:
    """Check the arguments of a layer's `step`, and hand its `_step` a sequence."""
    layer._require_built("step")
    mask = mask_of(x, mask)
    x = layer._as_input("x", x, layer.width, SEQUENCE, STEP)
    mask = checks.padding_mask("mask", mask, x)
    if len(x.shape) == 3:
        return layer._step(x, cache, index, mask)
    y, cache = layer._step(x[:, None], cache, index, mask if mask is None else mask[:, None])
    return y[:, 0], cache


def _check_room(x: Tensor, cache: Cache, index: int | Tensor) -> None:
    rows, room = cache["mask"].shape
    checks.same_axes("x", x.shape[:1], "cache", (rows,), "batch size")
    if ops.is_tensor(checks.position("index", index)) or room is None:
        return
    if index > room - (x.shape[1] or 1):
        raise ValueError(
            f"The cache has room for {room} steps, so {x.shape[1]} more do not fit at "
            f"index={index}. Pass a larger `max_length` to `init_cache`."
        )


def _write(stored: Tensor, new: Tensor, slots: Tensor, axis: int) -> Tensor:
    """Put `new[i]` where `slots == i`. `slice_update` would need XLA, which TF Serving lacks."""
    steps = ops.shape(new)[axis]
    if new.shape[axis] != 1:
        new = ops.take(new, ops.clip(slots, 0, steps - 1), axis=axis)
    written = ops.logical_and(slots >= 0, slots < steps)
    trailing = (1,) * (len(stored.shape) - axis - 1)
    return ops.where(ops.reshape(written, (-1, *trailing)), new, stored)
