import functools
from collections.abc import Sequence
from typing import Any, Self

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.caches import Cache, Index, first_slot, run_step, write
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.placing import Placing, placing_of
from keras_attn.layers.core.real_tokens import Packed, token_runner
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.running import Core, Heads
from keras_attn.layers.core.steps import Steps, over_itself, refuse_grid
from keras_attn.layers.core.weighted import Projection, WeightedLayer
from keras_attn.layers.position_bias import PositionBias
from keras_attn.layers.weights.from_keras import convert
from keras_attn.ops import backend, loops, rules, target
from keras_attn.ops.attention import Attended, Operands, weigh
from keras_attn.ops.guards import refuse_where
from keras_attn.ops.masks import clear_masked, mask_or_ones, real_lengths, real_positions
from keras_attn.ops.positions import BASE, alibi, rotate
from keras_attn.ops.tensors import Shape, Tensor, grouped_matmul, linear, shape_of, widen
from keras_attn.patterns import Causal, Pattern, Window


class MultiHeadSelfAttention(WeightedLayer):
    """Heads `softmax(Q Kᵀ / √key_dim) V`, joined and projected (Vaswani et al. 2017, 3.2).

    `(batch, steps, width)` in and out; the weights are `(batch, heads, steps, steps)`. A grid
    of two or three axes comes back as a grid, and its weights list the cells row by row.

    Args:
        num_heads: The number of heads.
        key_dim: The width of a head. None means the query's width over `num_heads`.
        num_key_value_heads: Fewer heads of keys and values, each shared by neighbouring query
            heads (Ainslie et al. 2023). It must divide `num_heads`.
        value_dim: The width of a head's values. None means `key_dim`.
        output_dim: The width of the output. None means the query's width.
        use_gate: Multiply the heads' contexts by the sigmoid of a projection of the query.
        scale: The factor on the scores. None means `1 / √key_dim`.
        softcap: c in `c · tanh(score / c)`, which bounds the scores.
        qk_norm: Apply an RMS norm (epsilon 1e-6) to each head's queries and keys, before `rotary`.
        pattern: Who sees whom, from `keras_attn.patterns`.
        window: Short for `pattern=Window(window)`: so many real tokens on each side.
        rotary: Rotate queries and keys by their position (Su et al. 2021). Feature i of a head
            pairs with feature `i + rotary_dim / 2`, as in Hugging Face's Llama.
        rotary_dim: How many of a head's first features turn. None means all.
        rotary_base: Pair i of a head turns by `position / rotary_base^(2i / rotary_dim)`.
        position_bias: "alibi" (Press et al. 2022), or a `PositionBias`.
        grid_positions: On a grid, rotary angles and biases work along each of the "axes". "flat"
            counts the cells along the rows instead.
        alignment, dropout, seed, jit_compile, find_mask: As in `LuongAttention`.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

    Call arguments:
        attention_mask: Booleans, `(batch, steps, steps)` or `(batch, heads, steps, steps)`.
        attention_bias: Floats in those shapes, added to the scores. `-inf` hides a key.
        segment_ids: Integers shaped like the mask. Steps that share an id form one text.
        use_causal_mask: Hide later steps.
        mask, inputs_mask, return_attention_scores: As in `AttentionPooling`.
        packing: Given only by an enclosing block or stack that has left the padding out.

    Example:
        >>> keras_attn.MultiHeadSelfAttention(num_heads=2, rotary=True)(keras.Input((7, 12))).shape
        (None, 7, 12)
    """

    weight_axes = (Axes("self"),)

    def __init__(
        self,
        num_heads: int,
        key_dim: int | None = None,
        *,
        pattern: Pattern | None = None,
        window: int | None = None,
        rotary: bool = False,
        rotary_dim: int | None = None,
        rotary_base: float = BASE,
        position_bias: str | PositionBias | None = None,
        grid_positions: str = "axes",
        num_key_value_heads: int | None = None,
        value_dim: int | None = None,
        output_dim: int | None = None,
        use_gate: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        qk_norm: bool = False,
        alignment: str = "softmax",
        dropout: float = 0.0,
        seed: int | None = None,
        jit_compile: bool | str = "auto",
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
        self._core, self._heads = Core(self), Heads(self)
        self.pattern = checks.pattern(pattern)
        if (rotary_base != BASE or rotary_dim) and not rotary:
            raise ValueError("`rotary_base` and `rotary_dim` do nothing without `rotary=True`.")
        self.grid_positions = checks.option("grid_positions", grid_positions, ("axes", "flat"))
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
        return convert(layer, cls, options, alone=True)

    def build(self, inputs_shape: Shape) -> None:
        self.width = checks.layout("inputs", inputs_shape)
        self._heads.size_for(self.width)
        head = self._heads.key_width
        self._turning = self.rotary_dim or head
        if self.rotary and (self._turning % 2 or self._turning > head):
            raise ValueError(
                f"`rotary` turns pairs of features, but a head is {head} wide, and {self._turning} "
                "would turn. Pass an even `key_dim`, or an even `rotary_dim` that is no larger."
            )
        has_positions = self.rotary or self.position_bias is not None
        self._places_a_grid = has_positions and len(inputs_shape) > 3
        self._qkv = Projection(self, "qkv_kernel", (self.width, sum(self._heads.widths)))
        self._heads.build(self.width)
        if isinstance(self.position_bias, PositionBias):
            axes = len(inputs_shape) - 2 if self.grid_positions == "axes" else 1
            self.position_bias.build_for(self.num_heads, axes)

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
        packing: Packed | None = None,
    ) -> Any:
        x, given, causal = inputs, list[rules.Rule](), use_causal_mask
        if packing:
            steps = packing.steps
        else:
            steps = self._as_steps(inputs, self.width, mask, inputs_mask, segment_ids)
            x, given = over_itself(steps, attention_mask, attention_bias, self.num_heads)
            whole = bool(given) or return_attention_scores
            if not whole and (run := token_runner(self, steps, causal=causal)):
                options: dict[str, Any] = {"use_causal_mask": causal, "training": training}
                return run(functools.partial(MultiHeadSelfAttention.call, self, **options))
            x, given = clear_masked(x, steps.mask), [rules.Padding(steps.mask, steps.mask), *given]
        own, positions = self._place(steps, packing, causal)
        heads, seed = self._project(x, positions), self._core.seed(training)
        batch, length, _ = shape_of(steps.x)
        attended = self._core.run(
            Operands(*heads, rules=(*given, *own), seed=seed),
            (batch, self.num_heads, length, length) if return_attention_scores else None,
            (packing.mask,) if packing else (),
        )
        output = self._heads.join(attended, x)
        output = output if packing else steps.give_back(output)
        return (output, attended.weights) if return_attention_scores else output

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (*inputs_shape[:-1], self.output_dim or inputs_shape[-1])

    def init_cache(self, batch: int | Tensor, max_length: int | Tensor) -> Cache:
        """An empty cache with room for `max_length` steps. The layer must be built."""
        self._require_built("init_cache")
        for name, size in (("batch", batch), ("max_length", max_length)):
            if not ops.is_tensor(size):
                checks.size(name, size)
        shape = (batch, self._heads.shared, max_length)
        return {
            "key": ops.zeros((*shape, self._heads.key_width), self.compute_dtype),
            "value": ops.zeros((*shape, self._heads.value_width), self.compute_dtype),
            "mask": ops.zeros((batch, max_length), "bool"),
            "used": ops.zeros((batch,), "int32"),
        }

    def step(
        self, x: Tensor, cache: Cache, index: Index = None, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Cache]:
        """Continue a causal pass through the key/value cache, without dropout.

        Args:
            x: `(batch, width)` for one step, or `(batch, steps, width)` for any number.
            cache: From `init_cache` or the last step. It is not changed.
            index: Only to go back: how many of the cache's steps to keep, padding included.
            mask: The padding mask of `x`, as for a batch of prompts of unequal length.

        Returns:
            What the full causal pass gives at these steps, and the new cache. Steps that do not
            fit are an error, or give NaN under XLA, which cannot raise one.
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
        batch, beams, _ = shape_of(x)
        positions = ops.zeros((batch, beams), "int32") + index
        query, key, value = self._project(x, [positions], few_steps=True)
        key, value = (
            loops.append(cache[name], new, index * beams, axis=2)
            for name, new in (("key", key), ("value", value))
        )
        slots = shape_of(key)[2]
        placing = Placing((positions,), (rules.indices(slots) // beams,), (slots,))
        own = (rules.Allowed(ops.expand_dims(seen, 1)), *self._rules(placing))
        _, weights, active, _ = weigh(self._core.recipe(), Operands(query, key, value, (), own))
        context = grouped_matmul(ops.cast(weights, self.compute_dtype), value)
        attended = Attended(context, active=None if self.pattern is None else active)
        return self._heads.join(attended, x), {**cache, "key": key, "value": value}

    def _check_arguments(self, args: tuple, kwargs: dict[str, Any]) -> None:
        super()._check_arguments(args, kwargs)
        if len(args) > 1 or kwargs.keys() & {"query", "value", "key"}:
            raise ValueError(
                "`MultiHeadSelfAttention` takes one tensor: call `layer(x)`. For "
                "`layer(query, value)`, as Keras's layer is called, use `MultiHeadCrossAttention`."
            )

    def _place(self, steps: Steps, packing: Packed | None, causal: bool) -> tuple[list, Sequence]:
        """The rules that depend on where the steps lie, and the positions that turn them."""
        own: list[rules.Rule] = []
        if causal or Causal() in self._patterns():
            if steps.grid:
                refuse_grid("A causal mask", "inputs")
            length = shape_of(steps.x)[1]
            own.append(rules.causal(length, length, 0))
        if steps.segments is not None:
            ids = packing.pick(steps.segments) if packing else steps.segments
            own.append(rules.Segments(ids, ids))
        if not (self.rotary or self.position_bias is not None or self._patterns()):
            return own, ()
        placing = placing_of(steps, packing, flat=self.grid_positions == "flat")
        positions: Sequence[Tensor] = placing.along(placing.queries)
        if packing and placing.in_order and len(positions) == 1:
            positions = [packing.pick(steps.positions())] if self.rotary else ()
        return own + self._rules(placing), positions

    def _step(self, x: Tensor, cache: Cache, index: Index, mask: Any) -> tuple[Tensor, Cache]:
        x, first = first_slot(x, cache, index)
        steps, room = shape_of(x)[1], shape_of(cache["mask"])[1]
        slots = ops.arange(room, dtype="int32") - first
        earlier, real = ops.logical_and(cache["mask"], slots[None] < 0), mask_or_ones(mask, x)
        positions = real_lengths(earlier)[:, None] + real_positions(real)
        own: list[rules.Rule] = [rules.causal(steps, room, first)]
        if prefix := self.pattern is not None and self.pattern._looks_ahead:
            held, own = real_lengths(earlier) + real_lengths(real), []
            x = refuse_where(
                ops.expand_dims(ops.logical_and(held > 0, held < prefix), (1, 2)),
                x,
                f"The first {prefix} tokens see each other, so `step` must get them all at once.",
            )
        x = clear_masked(x, mask)
        query, key, value = self._project(x, [positions], x.shape[1] == 1)
        cache = {
            **cache,
            "key": write(cache["key"], key, slots, axis=2),
            "value": write(cache["value"], value, slots, axis=2),
            "mask": write(earlier, real, slots, axis=1),
            "used": ops.zeros_like(cache["used"]) + first + steps,
        }
        placing = Placing((positions,), (real_positions(cache["mask"]),), (room,), whole_rows=True)
        own += [rules.Padding(mask, cache["mask"]), *self._rules(placing)]
        operands = Operands(query, cache["key"], cache["value"], rules=tuple(own))
        attended = self._core.run(operands, None)
        return with_mask(self._heads.join(attended, x), mask), cache

    def _patterns(self) -> list[Pattern]:
        """Those that must all hold."""
        window = [Window(self.window)] if self.window else []
        return [*window, *([] if self.pattern is None else self.pattern._parts())]

    def _rules(self, placing: Placing) -> list[rules.Rule]:
        """All that depends on where two steps lie, but for a causal mask."""
        found = [placing.rule_of(pattern) for pattern in self._patterns() if pattern != Causal()]
        return found if self.position_bias is None else [*found, placing.rule_of_bias(self._bias)]

    def _bias(self, distances: Sequence[Tensor]) -> Tensor:
        if isinstance(self.position_bias, PositionBias):
            return widen(self.position_bias.along(distances))
        return alibi(sum(map(ops.abs, distances)), self.num_heads, self.compute_dtype)

    def _project(
        self, inputs: Tensor, positions: Sequence[Tensor], few_steps: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        def split(x: Tensor | None) -> list[Any]:
            return [None] * 3 if x is None else backend.split(x, self._heads.widths, axis=-1)

        # Split and scale whichever is smaller: the product or, but for a request, the weights.
        scale = self._heads.scale
        if few_steps or target.current().export == "server":
            parts = split(self._qkv(inputs))
        else:
            kernels, biases = split(self._qkv.kernel), split(self._qkv.bias)
            if not self.qk_norm:
                kernels = [kernels[0] * scale, *kernels[1:]]
                biases = [None if biases[0] is None else biases[0] * scale, *biases[1:]]
                scale = 1
            parts = [linear(inputs, *pair) for pair in zip(kernels, biases, strict=True)]
        query, key, value = map(self._heads.split, ("query", "key", "value"), parts)
        if self.rotary:
            query = rotate(query, positions, self._turning, self.rotary_base)
            key = rotate(key, positions, self._turning, self.rotary_base)
        return query if scale == 1 else query * scale, key, value
