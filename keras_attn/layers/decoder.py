"""An RNN that attends over a memory at every step."""

from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import for_bases, register
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.projection import Projection
from keras_attn.layers.core.query import Prepared, QueryAttention, Reading
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.steps import GRIDS, SEQUENCE, STEP
from keras_attn.layers.core.weighted import WeightedLayer
from keras_attn.layers.parts import cells
from keras_attn.ops import loops
from keras_attn.ops.masks import (
    as_column,
    clear_masked,
    mask_or_ones,
    mean_of_rows,
    real_positions,
    zero_masked,
)
from keras_attn.ops.noise import vary_seed
from keras_attn.ops.tensors import Shape, Tensor, at_least_one, widen

State = list[Tensor]


@register
class AttentionDecoder(WeightedLayer):
    """Runs any RNN cell over its inputs y, with any query layer reading a memory.

    "bahdanau" (Bahdanau, Cho and Bengio 2015) attends first, from the previous state:
    `c_t = attend(s_(t-1))`, `s_t = cell([y_t; c_t], s_(t-1))`; the output is `[s_t; c_t; y_t]`.

    "luong" (Luong, Pham and Manning 2015) steps first, fed its own last output:
    `h_t = cell([y_t; h̃_(t-1)])`, `c_t = attend(h_t)`; the output is `h̃_t = tanh(W [c_t; h_t])`.

    The output is `(batch, steps, its width)`. The weights are the attention layer's own, with one
    query for each step. `dropout`, `seed`, `alignment` and `jit_compile` are set on that layer.

    Args:
        cell: A Keras RNN cell, such as `keras.layers.GRUCell` or `StackedRNNCells`.
        attention: A query layer, such as `BahdanauAttention` or `LocalAttention`.
        style: "bahdanau" or "luong".
        coverage_penalty: λ in the loss `λ Σ_j (1 - Σ_t a_tj)²`, over real steps and keys
            (Xu et al. 2015, section 4.2.1), averaged over heads and non-empty rows.
        return_state: Return `(output, *state)`, as Keras's RNNs do, and any weights last. The
            state is the cell's, followed in the "luong" style by h̃.
        find_mask: Look for a padding mask that an earlier step dropped. False says that there is no
            padding.
        use_bias, kernel_initializer, bias_initializer, kernel_regularizer, bias_regularizer,
            kernel_constraint, bias_constraint, lora_rank, lora_alpha: As in `keras.layers.Dense`,
            also for the layers inside this one.

    Call arguments:
        inputs: `(batch, steps, width)`.
        memory: `(batch, keys, width)`, or an image's `(batch, height, columns, width)`.
        initial_state: The cell's state, or a whole state from `return_state`. Default zeros.
        mask, inputs_mask: The `(batch, steps)` padding mask, under either name.
        memory_mask: The memory's padding mask.
        position: For monotonic local attention, the number of steps before `initial_state`.
        return_attention_scores: Also return the weights.

    Example:
        >>> inputs, memory = keras.Input((5, 8)), keras.Input((7, 12))
        >>> cell, attention = keras.layers.GRUCell(16), keras_attn.LuongAttention()
        >>> decoder = keras_attn.AttentionDecoder(cell, attention, style="luong")
        >>> output, weights = decoder(inputs, memory, return_attention_scores=True)
        >>> output.shape, weights.shape
        ((None, 5, 16), (None, 5, 7))
    """

    weight_axes = (Axes("cross", keys="memory"),)

    def __init__(
        self,
        cell: keras.Layer,
        attention: QueryAttention,
        *,
        style: str = "bahdanau",
        coverage_penalty: float = 0.0,
        return_state: bool = False,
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
        super().__init__(**for_bases(locals()))
        if not hasattr(cell, "state_size") or isinstance(cell, keras.layers.RNN):
            raise ValueError(
                "`cell` must be an RNN cell, such as `keras.layers.GRUCell(64)` rather than "
                f"`keras.layers.GRU(64)`. Received: cell={cell!r}"
            )
        if not isinstance(attention, QueryAttention):
            raise ValueError(
                "`attention` must be a query layer, such as `BahdanauAttention(64)` or "
                f"`MultiHeadCrossAttention(4)`. Received: attention={attention!r}"
            )
        self.cell = cell
        self.attention = attention
        self.style = checks.option("style", style, ("bahdanau", "luong"))
        self.coverage_penalty = checks.non_negative("coverage_penalty", coverage_penalty)
        self.return_state = checks.flag("return_state", return_state)

    def build(self, inputs_shape: Shape, memory_shape: Shape) -> None:
        self.width = checks.layout("inputs", inputs_shape, SEQUENCE)
        checks.layout("memory", memory_shape, SEQUENCE, *GRIDS)
        hidden, context = cells.output_width(self.cell), self._context_width(memory_shape)
        self.cell_input_width = self.width + (hidden if self.style == "luong" else context)
        if self.style == "luong":
            self._output = Projection(self, "output_kernel", (context + hidden, hidden), bias=None)
        if not self.cell.built:
            self.cell.build((None, self.cell_input_width))
        if not self.attention.built:
            self.attention.build(self._query_shape(), memory_shape)
        if self.attention.query_width != self._query_shape()[-1]:
            raise ValueError(
                f"`attention` was built for queries of width {self.attention.query_width}, but "
                f"the cell's are {self._query_shape()[-1]} wide. Pass a new attention layer."
            )

    def call(
        self,
        inputs: Tensor,
        memory: Tensor,
        initial_state: Any = None,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        position: int | Tensor = 0,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        inputs = self._as_input("inputs", inputs, self.width, SEQUENCE)
        mask = self._inputs_mask(inputs, mask, inputs_mask)
        prepared = self._prepare(memory, memory_mask, inputs.shape[0])
        state, stacked = self._scan(
            clear_masked(inputs, mask),
            mask_or_ones(mask, inputs),
            prepared,
            self.initial_state(ops.shape(inputs)[0], initial_state),
            as_column(checks.position("position", position, inputs)),
            training,
            return_weights=return_attention_scores or bool(self.coverage_penalty),
        )
        weights = ops.moveaxis(stacked["weights"], 0, -2) if "weights" in stacked else None
        if "statistics" in stacked:
            self.attention._report(ops.moveaxis(stacked["statistics"], 0, 1))
        if self.coverage_penalty:
            uncovered = _uncovered(weights, mask_or_ones(mask, inputs), prepared)
            self.add_loss(self.coverage_penalty * uncovered)

        output = with_mask(zero_masked(ops.moveaxis(stacked["output"], 0, 1), mask), mask)
        extras = [*(state if self.return_state else []), *[weights] * return_attention_scores]
        return (output, *extras) if extras else output

    def prepare(self, memory: Tensor, memory_mask: Tensor | None = None) -> Prepared:
        """Project the memory once, for `step`. The decoder must be built."""
        self._require_built("prepare")
        return self._prepare(memory, memory_mask, None)

    def initial_state(self, batch: int | Tensor, given: Any = None) -> State:
        """The first state for `step`: the parts that are `given`, and zeros for the rest."""
        widths = cells.state_widths(self.cell)
        whole = [*widths, cells.output_width(self.cell)] if self.style == "luong" else widths
        state = [] if given is None else keras.tree.flatten(given)
        shapes = [tuple(x.shape) for x in state]
        if len(state) not in (0, len(widths), len(whole)) or not all(
            checks.fits(shape, (batch, width)) for shape, width in zip(shapes, whole, strict=False)
        ):
            raise ValueError(
                f"`initial_state` must hold a (batch, width) tensor for each of the widths "
                f"{widths}, the cell's `state_size`. Received: shapes {shapes}"
            )
        zeros = [ops.zeros((batch, width), self.compute_dtype) for width in whole[len(state) :]]
        return [*(ops.cast(x, self.compute_dtype) for x in state), *zeros]

    def step(
        self, x: Tensor, state: State, prepared: Prepared, position: int | Tensor = 0
    ) -> tuple[Tensor, State]:
        """One step of inference on a `(batch, width)` input: the output and the new state."""
        self._require_built("step")
        x = self._as_input("x", x, self.width, STEP)
        checks.same_axes("x", x.shape[:1], "prepared", prepared.value.shape[:1], "batch size")
        checks.same_axes("x", x.shape[:1], "state", state[0].shape[:1], "batch size")
        reading, state = self._step(x, state, prepared, position, training=False)
        return reading.output, state

    def compute_output_shape(self, inputs_shape: Shape, memory_shape: Shape) -> Any:
        width = hidden = cells.output_width(self.cell)
        widths = cells.state_widths(self.cell)
        if self.style == "luong":
            widths.append(hidden)
        else:
            width += self._context_width(memory_shape) + inputs_shape[-1]
        output = (*inputs_shape[:2], width)
        return (output, *((inputs_shape[0], n) for n in widths)) if self.return_state else output

    def _prepare(self, memory: Tensor, mask: Tensor | None, batch: Any) -> Prepared:
        self._as_memory("memory", memory, mask, self.attention.value_width, batch)  # Its errors.
        return self.attention.prepare(memory, value_mask=mask)

    def _query_shape(self) -> Shape:
        if self.style == "luong":
            return (None, cells.output_width(self.cell))
        return (None, cells.state_widths(self.cell)[cells.hidden_index(self.cell)])

    def _context_width(self, memory_shape: Shape) -> int:
        return self.attention.compute_output_shape(self._query_shape(), memory_shape)[-1]

    def _scan(
        self,
        inputs: Tensor,
        mask: Tensor,
        prepared: Prepared,
        state: State,
        start: Tensor,
        training: bool | None,
        return_weights: bool,
    ) -> tuple[State, dict[str, Tensor]]:
        """Run every step. Returns the last state and the fields of `Reading`, time-major."""
        batch, steps, _ = ops.shape(inputs)
        inputs, mask = at_least_one(inputs), at_least_one(mask)
        seed = self.attention._draw_seed(training)

        def step(state: State, now: tuple[Tensor, ...]) -> tuple[State, dict[str, Tensor]]:
            x, real, position, index = now
            reading, stepped = self._step(
                x,
                state,
                prepared,
                position,
                training,
                query_mask=real,
                seed=None if seed is None else vary_seed(seed, step=index),
                return_weights=return_weights,
            )
            state = [ops.where(real[:, None], *pair) for pair in zip(stepped, state, strict=True)]
            return state, {name: x for name, x in reading._asdict().items() if x is not None}

        rows = (inputs, mask, start + real_positions(mask))
        indices = ops.arange(ops.shape(inputs)[1], dtype="int32")
        time_major = (*(ops.moveaxis(x, 1, 0) for x in rows), indices)
        with cells.fixed_dropout(self.cell, batch, self.cell_input_width, training):
            state, stacked = loops.scan(step, state, time_major)
        return state, {name: x[:steps] for name, x in stacked.items()}

    def _step(
        self,
        x: Tensor,
        state: State,
        prepared: Prepared,
        position: int | Tensor,
        training: bool | None,
        **options: Any,
    ) -> tuple[Reading, State]:
        """One step: the attention's reading with the decoder's output in it, and the new state."""

        def read(query: Tensor) -> tuple[Tensor, Reading]:
            query = ops.cast(query, self.attention.compute_dtype)
            reading = self.attention._attend(query, prepared, position, **options)
            return ops.cast(reading.output, self.compute_dtype), reading

        def run_cell(fed: Tensor, state: State) -> tuple[Tensor, State]:
            hidden, state = cells.run(self.cell, ops.concatenate([x, fed], -1), state, training)
            hidden, *state = (ops.cast(part, self.compute_dtype) for part in (hidden, *state))
            return hidden, state

        if self.style == "bahdanau":
            context, reading = read(state[cells.hidden_index(self.cell)])
            hidden, state = run_cell(context, state)
            return reading._replace(output=ops.concatenate([hidden, context, x], -1)), state
        hidden, state = run_cell(state[-1], state[:-1])
        context, reading = read(hidden)
        output = ops.tanh(self._output(ops.concatenate([context, hidden], -1)))
        return reading._replace(output=output), [*state, output]


def _uncovered(weights: Tensor, mask: Tensor, prepared: Prepared) -> Tensor:
    """`Σ_j (1 - Σ_t a_tj)²` over real keys, averaged over heads and non-empty rows."""
    gaps = ops.square(1.0 - ops.sum(widen(weights), axis=-2))
    if len(gaps.shape) == 3:
        gaps = ops.mean(gaps, axis=1)
    keys = mask_or_ones(prepared.mask, prepared.key, axis=2)
    non_empty = ops.logical_and(ops.any(mask, axis=1), ops.any(keys, axis=1))
    return mean_of_rows(ops.sum(ops.where(keys, gaps, 0.0), axis=1), non_empty)
