"""Multi-head attention of a sequence over itself, whole or step by step."""

from typing import Any, Self

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.core.caches import Cache, check_room, run_step, write
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.multi_head import MultiHeadLayer
from keras_attn.layers.core.projection import Projection
from keras_attn.layers.core.steps import GRID, SEQUENCE, Steps, refuse_grid
from keras_attn.layers.position_bias import PositionBias
from keras_attn.layers.weights.from_keras import to_self_attention
from keras_attn.ops import backend, loops
from keras_attn.ops.attention import Attended, Operands, Recipe, weigh
from keras_attn.ops.fast.paths import is_long_and_causal
from keras_attn.ops.masks import clear_masked, mask_or_ones, real_lengths, real_positions
from keras_attn.ops.positions import BASE, alibi, rotate
from keras_attn.ops.tensors import Shape, Tensor, grouped_matmul, linear, split_heads, widen


@register
class MultiHeadSelfAttention(MultiHeadLayer):
    """Heads `softmax(Q Kᵀ / √key_dim) V`, joined and projected (Vaswani et al. 2017, 3.2).

    `(batch, steps, width)` in and out; the weights are `(batch, heads, steps, steps)`. A grid,
    `(batch, height, columns, width)`, is read row by row and comes back as a grid.

    Args:
        window: Step i sees step j only when `|i - j| <= window`, counted in real tokens.
        rotary: Rotate queries and keys by their position (Su et al. 2021). Feature i of a head
            pairs with feature `i + key_dim / 2`, as in Hugging Face's Llama.
        rotary_base: Pair i of a head turns by `position / rotary_base^(2i / key_dim)`.
        position_bias: "alibi" (Press et al. 2022), or a `PositionBias`.

    Call arguments:
        mask, inputs_mask: The `(batch, steps)` padding mask, under either name.
        attention_mask: Booleans, `(batch, steps, steps)` or `(batch, heads, steps, steps)`.
        attention_bias: Floats in those shapes, added to the scores. `-inf` hides a key.
        segment_ids: Integers shaped like the mask. Steps that share an id form one text.
        use_causal_mask: Hide later steps.
        return_attention_scores: Return `(output, weights)`.

    Example:
        >>> layer = keras_attn.MultiHeadSelfAttention(num_heads=2, rotary=True)
        >>> output, weights = layer(keras.Input((7, 12)), return_attention_scores=True)
        >>> output.shape, weights.shape
        ((None, 7, 12), (None, 2, 7, 7))
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int | None = None,
        *,
        window: int | None = None,
        rotary: bool = False,
        rotary_base: float = BASE,
        position_bias: str | PositionBias | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads, key_dim, **kwargs)
        self.window = checks.optional_size("window", window)
        self.rotary = checks.flag("rotary", rotary)
        self.rotary_base = checks.positive("rotary_base", rotary_base)
        if rotary_base != BASE and not rotary:
            raise ValueError(f"`rotary_base` needs `rotary=True`. Received: {rotary_base=}")
        if not (isinstance(position_bias, PositionBias) or position_bias in (None, "alibi")):
            raise ValueError(
                '`position_bias` must be None, "alibi", or an instance of `RelativePositionBias` '
                f"or of your own subclass of `PositionBias`. Received: {position_bias=}"
            )
        self.position_bias = position_bias

    @classmethod
    def from_keras(cls, layer: Any, **options: Any) -> Self:
        """A built copy of a trained `keras.layers.MultiHeadAttention` or `GroupQueryAttention`.

        `new(x)` equals `layer(x, x)` wherever a query is real and sees a key. `options`, such
        as `name` or `jit_compile`, go to the constructor. What cannot be carried over is refused.
        """
        return to_self_attention(cls, layer, options)

    def build(self, inputs_shape: Shape) -> None:
        self.width = checks.layout("inputs", inputs_shape, SEQUENCE, GRID)
        self._widths = self._size_heads(self.width)
        if self.rotary and self.head_width % 2:
            raise ValueError(
                f"`rotary` turns pairs of features, but a head is {self.head_width} wide. "
                "Pass an even `key_dim`."
            )
        self._qkv = Projection(self, "qkv_kernel", (self.width, sum(self._widths)))
        self._build_output(self.width)
        if isinstance(self.position_bias, PositionBias):
            self.position_bias.build_for(self.num_heads)

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        segment_ids: Tensor | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        steps = self._as_steps(inputs, self.width, mask, inputs_mask, segment_ids)
        self._check_order(steps, use_causal_mask)
        pairs = (steps.x.shape[0], self.num_heads, steps.x.shape[1], steps.x.shape[1])
        pairwise = checks.pairwise(attention_mask, attention_bias, pairs)
        whole = return_attention_scores or attention_mask is not None or attention_bias is not None
        if not whole and self._packs(steps, use_causal_mask):
            steps = steps.packed()
        output, weights = self._attend(
            steps, use_causal_mask, training, return_attention_scores, **pairwise
        )
        output = steps.give_back(output)
        return (output, weights) if return_attention_scores else output

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (*inputs_shape[:-1], self.output_dim or inputs_shape[-1])

    def init_cache(self, batch: int | Tensor, max_length: int | Tensor) -> Cache:
        """An empty cache with room for `max_length` steps. The layer must be built."""
        self._require_built("init_cache")
        for name, size in (("batch", batch), ("max_length", max_length)):
            if not ops.is_tensor(size):
                checks.size(name, size)
        shape = (batch, self.memory_heads, max_length)
        return {
            "key": ops.zeros((*shape, self.head_width), self.compute_dtype),
            "value": ops.zeros((*shape, self.head_value_width), self.compute_dtype),
            "mask": ops.zeros((batch, max_length), "bool"),
        }

    def step(
        self, x: Tensor, cache: Cache, index: int | Tensor, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Cache]:
        """Continue a causal pass through the key/value cache, without dropout.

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

    def branch(self, x: Tensor, cache: Cache, index: Tensor, seen: Tensor) -> tuple[Tensor, Cache]:
        """A step of beam search, whose hypotheses share one cache so that it is never reordered.

        Args:
            x: `(batch, hypotheses, width)`, which take the cache's next slots.
            cache: As for `step`. Outside XLA, its "key" and "value" start with no slots, and grow.
            index: The number of steps so far.
            seen: `(batch, hypotheses, slots)`: each one's own slot and those of its ancestors.
        """
        batch, beams, _ = ops.shape(x)
        positions = ops.zeros((batch, beams), "int32") + index
        query, key, value = self._project(x, positions, few_steps=True)
        key, value = (
            loops.append(cache[name], new, index * beams, axis=2)
            for name, new in (("key", key), ("value", value))
        )
        slots = ops.shape(key)[2]
        taken_at = ops.expand_dims(ops.arange(slots, dtype="int32") // beams, 0)
        placement = self._placement(positions, slots, taken_at)
        operands = Operands(query, key, value, attention_mask=ops.expand_dims(seen, 1), **placement)
        _, weights, _, _ = weigh(self._recipe(), operands)
        context = grouped_matmul(ops.cast(weights, self.compute_dtype), value)
        return self._project_output(Attended(context), x), {**cache, "key": key, "value": value}

    def _check_arguments(self, args: tuple, kwargs: dict[str, Any]) -> None:
        super()._check_arguments(args, kwargs)
        if len(args) > 1 or kwargs.keys() & {"query", "value", "key"}:
            raise ValueError(
                "`MultiHeadSelfAttention` takes one tensor: call `layer(x)`. For "
                "`layer(query, value)`, as Keras's layer is called, use `MultiHeadCrossAttention`."
            )

    def _packs(self, steps: Steps, causal: bool) -> bool:
        """Packing would turn flash attention off, which needs whole rows."""
        flash = causal and is_long_and_causal(steps.x.shape[1], self.num_heads)
        return not flash and self._packing_pays(steps)

    def _attend(
        self, steps: Steps, causal: bool, training: Any, weights: bool = False, **pairwise: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The output for steps that may be packed, and the weights if they are wanted."""
        x, packing = clear_masked(steps.x, steps.mask), steps.packing
        placed = self.rotary or self.window or self.position_bias is not None
        positions = steps.positions() if placed else None
        batch, length, _ = ops.shape((steps.padded or steps).x)
        query, key, value = self._project(x, positions)
        operands = Operands(
            query,
            key,
            value,
            query_mask=steps.mask,
            key_mask=steps.mask,
            queries_from=packing and packing.mask,
            query_segments=steps.segments,
            key_segments=steps.segments,
            causal_offset=0 if causal else None,
            seed=self._draw_seed(training),
            **self._placement(positions, length, None if steps.segments is None else positions),
            **pairwise,
        )
        shape = (batch, self.num_heads, length, length) if weights else None
        attended = self._run(self._recipe(), operands, shape)
        return self._project_output(attended, x), attended.weights

    def _step(
        self, x: Tensor, cache: Cache, index: int | Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Cache]:
        check_room(x, cache, index)

        index = ops.cast(ops.convert_to_tensor(index), "int32")
        slots = ops.arange(ops.shape(cache["mask"])[1], dtype="int32") - index
        earlier = ops.logical_and(cache["mask"], slots[None] < 0)
        new_mask = mask_or_ones(mask, x)
        positions = real_lengths(earlier)[:, None] + real_positions(new_mask)
        x = clear_masked(x, mask)
        query, key, value = self._project(x, positions, x.shape[1] == 1)
        cache = {
            **cache,
            "key": write(cache["key"], key, slots, axis=2),
            "value": write(cache["value"], value, slots, axis=2),
            "mask": write(earlier, new_mask, slots, axis=1),
        }
        operands = Operands(
            query,
            cache["key"],
            cache["value"],
            query_mask=mask,
            key_mask=cache["mask"],
            causal_offset=index,
            **self._placement(positions, ops.shape(cache["mask"])[1]),
        )
        attended = self._run(self._recipe(), operands, None)
        return with_mask(self._project_output(attended, x), mask), cache

    def _check_order(self, steps: Steps, causal: bool) -> None:
        if steps.grid and (causal or self.window):
            refuse_grid("A causal mask" if causal else "A `window`", "inputs")

    def _recipe(self, **choices: Any) -> Recipe:
        return super()._recipe(window=self.window, centred_on_self=bool(self.window))

    def _placement(self, positions: Tensor, keys: Any, key_positions: Any = None) -> dict[str, Any]:
        """The `Operands` for whatever depends on how far apart two steps are."""
        if self.position_bias is None and not self.window:
            return {}
        found = {"centres": positions, "key_positions": key_positions}
        if self.position_bias is None:
            return found
        far = ops.arange(keys, dtype="int32")
        distances = ops.reshape(ops.stack([-far, far], axis=1), (-1,))
        if isinstance(self.position_bias, PositionBias):
            biases = widen(self.position_bias(distances))
        else:
            biases = alibi(distances, self.num_heads, self.compute_dtype)
        return {**found, "distance_bias": ops.reshape(biases, (keys, 2, self.num_heads))}

    def _project(
        self, inputs: Tensor, positions: Tensor, few_steps: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        def split(x: Tensor | None) -> list[Any]:
            return [None] * 3 if x is None else backend.split(x, self._widths, axis=-1)

        # Split and scale whichever is smaller: the product, or the weights.
        scale = self.query_scale
        if few_steps:
            query, key, value = split(self._qkv(inputs))
        else:
            kernels, biases = split(self._qkv.kernel), split(self._qkv.bias)
            if not self.qk_norm:
                kernels = [kernels[0] * scale, *kernels[1:]]
                biases = [None if biases[0] is None else biases[0] * scale, *biases[1:]]
                scale = 1
            query, key, value = (
                linear(inputs, *pair) for pair in zip(kernels, biases, strict=True)
            )
        query = self._normed("query", split_heads(query, self.num_heads))
        key = self._normed("key", split_heads(key, self.memory_heads))
        if self.rotary:
            query, key = (rotate(x, positions, self.rotary_base) for x in (query, key))
        return query if scale == 1 else query * scale, key, split_heads(value, self.memory_heads)
