import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.query import Prepared, QueryAttention
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.weighted import Projection, WeightedLayer
from keras_attn.ops import loops, masks
from keras_attn.ops.attention import Attended
from keras_attn.ops.noise import vary_seed
from keras_attn.ops.tensors import Shape, Tensor, at_least_one, shape_of, widen

State = list[Tensor]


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
        find_mask: Look for a mask that an earlier step dropped. False if there is no padding.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

    Call arguments:
        inputs: `(batch, steps, width)`.
        memory: `(batch, keys, width)`, or an image's `(batch, height, columns, width)`.
        initial_state: The cell's state, or a whole state from `return_state`. Default zeros.
        memory_mask: The memory's padding mask.
        position: For monotonic local attention, the number of steps before `initial_state`.
        mask, inputs_mask, return_attention_scores: As in `AttentionPooling`.

    Example:
        >>> cell, attention = keras.layers.GRUCell(16), keras_attn.LuongAttention()
        >>> decoder = keras_attn.AttentionDecoder(cell, attention, style="luong")
        >>> decoder(keras.Input((5, 8)), keras.Input((7, 12))).shape
        (None, 5, 16)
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
        super().__init__(**locals())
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
        self.cell, self.attention = cell, attention
        self.style = checks.option("style", style, ("bahdanau", "luong"))

    def build(self, inputs_shape: Shape, memory_shape: Shape) -> None:
        self.width = checks.layout("inputs", inputs_shape, checks.SEQUENCE)
        checks.layout("memory", memory_shape)
        hidden, context = _output_width(self.cell), self._context_width(memory_shape)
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
        inputs = self._as_input("inputs", inputs, self.width, checks.SEQUENCE)
        mask = self._inputs_mask(inputs, mask, inputs_mask)
        prepared, real = self.prepare(memory, memory_mask), masks.mask_or_ones(mask, inputs)
        checks.same_batch(inputs=inputs, memory=prepared.value)
        (batch, steps, _), seed = shape_of(inputs), self.attention._core.seed(training)
        with_weights = return_attention_scores or bool(self.coverage_penalty)

        def step(state: State, now: tuple[Tensor, ...]) -> tuple[State, dict[str, Tensor]]:
            x, real, position, index = now
            options = real, None if seed is None else vary_seed(seed, step=index), with_weights
            found, stepped = self._step(x, state, training, prepared, position, *options)
            state = [ops.where(real[:, None], *pair) for pair in zip(stepped, state, strict=True)]
            return state, {name: x for name, x in found._asdict().items() if x is not None}

        x, kept = at_least_one(masks.clear_masked(inputs, mask)), at_least_one(real)
        start = masks.as_column(checks.position("position", position, inputs))
        by_step = [ops.moveaxis(y, 1, 0) for y in (x, kept, start + masks.real_positions(kept))]
        indices = ops.arange(shape_of(x)[1], dtype="int32")
        state = self.initial_state(batch, initial_state)
        with _fixed_dropout(self.cell, batch, self.cell_input_width, training):
            state, stacked = loops.scan(step, state, (*by_step, indices))
        found = Attended(**{name: x[:steps] for name, x in stacked.items()})

        weights = ops.moveaxis(found.weights, 0, -2) if with_weights else None
        if found.statistics is not None:
            self.attention._report(ops.moveaxis(found.statistics, 0, 1))
        if self.coverage_penalty:
            self.add_loss(self.coverage_penalty * _uncovered(weights, real, prepared))
        output = with_mask(masks.zero_masked(ops.moveaxis(found.context, 0, 1), mask), mask)
        extras = [*(state if self.return_state else []), *[weights] * return_attention_scores]
        return (output, *extras) if extras else output

    def prepare(self, memory: Tensor, memory_mask: Tensor | None = None) -> Prepared:
        """Project the memory once, for `step`. The decoder must be built."""
        self._require_built("prepare")
        self._as_memory("memory", memory, memory_mask, self.attention.value_width)  # Its errors.
        return self.attention.prepare(memory, value_mask=memory_mask)

    def initial_state(self, batch: int | Tensor, given: Any = None) -> State:
        """The first state for `step`: the parts that are `given`, and zeros for the rest."""
        widths, whole = _state_widths(self.cell), self._all_state_widths()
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
        x = self._as_input("x", x, self.width, checks.STEP)
        checks.same_batch(x=x, prepared=prepared.value)
        checks.same_batch(x=x, state=state[0])
        found, state = self._step(x, state, False, prepared, position)
        return found.context, state

    def compute_output_shape(self, inputs_shape: Shape, memory_shape: Shape) -> Any:
        width = _output_width(self.cell)
        if self.style == "bahdanau":
            width += self._context_width(memory_shape) + inputs_shape[-1]
        output, states = (*inputs_shape[:2], width), self._all_state_widths()
        return (output, *((inputs_shape[0], n) for n in states)) if self.return_state else output

    def _all_state_widths(self) -> list[int]:
        fed_back = [_output_width(self.cell)] if self.style == "luong" else []
        return _state_widths(self.cell) + fed_back

    def _query_shape(self) -> Shape:
        index = -1 if self.style == "luong" else _hidden_index(self.cell)
        return None, self._all_state_widths()[index]

    def _context_width(self, memory_shape: Shape) -> int:
        return self.attention.compute_output_shape(self._query_shape(), memory_shape)[-1]

    def _step(self, x: Tensor, state: State, training: Any, *args: Any) -> tuple[Attended, State]:
        """The attention's result for `args`, with this layer's output as context, and the state."""

        def read(query: Tensor) -> tuple[Tensor, Attended]:
            found = self.attention._attend(ops.cast(query, self.attention.compute_dtype), *args)
            return ops.cast(found.context, self.compute_dtype), found

        def run_cell(fed: Tensor, state: State) -> list[Tensor]:
            results = _run_cell(self.cell, ops.concatenate([x, fed], -1), state, training)
            return [ops.cast(part, self.compute_dtype) for part in results]

        if self.style == "bahdanau":
            context, found = read(state[_hidden_index(self.cell)])
            hidden, *state = run_cell(context, state)
            return found._replace(context=ops.concatenate([hidden, context, x], -1)), state
        hidden, *state = run_cell(state[-1], state[:-1])
        context, found = read(hidden)
        output = ops.tanh(self._output(ops.concatenate([context, hidden], -1)))
        return found._replace(context=output), [*state, output]


def _uncovered(weights: Tensor, mask: Tensor, prepared: Prepared) -> Tensor:
    gaps = ops.square(1.0 - ops.sum(widen(weights), axis=-2))
    if len(gaps.shape) == 3:
        gaps = ops.mean(gaps, axis=1)
    keys = masks.mask_or_ones(prepared.mask, prepared.key, axis=2)
    non_empty = ops.logical_and(ops.any(mask, axis=1), ops.any(keys, axis=1))
    return masks.mean_of_rows(ops.sum(ops.where(keys, gaps, 0.0), axis=1), non_empty)


def _leaves(cell: keras.Layer) -> list[keras.Layer]:
    if isinstance(cell, keras.layers.StackedRNNCells):
        return [leaf for inner in cell.cells for leaf in _leaves(inner)]
    return [cell]


def _state_widths(cell: keras.Layer) -> list[int]:
    return list(keras.tree.flatten(cell.state_size))


def _hidden_index(cell: keras.Layer) -> int:
    """Where the state keeps the top cell's hidden vector."""
    return len(_state_widths(cell)) - len(_state_widths(_leaves(cell)[-1]))


def _output_width(cell: keras.Layer) -> int:
    return getattr(cell, "output_size", None) or _state_widths(cell)[_hidden_index(cell)]


def _run_cell(
    cell: keras.Layer, inputs: Tensor, state: list[Tensor], training: Any
) -> list[Tensor]:
    nested = keras.tree.pack_sequence_as(cell.state_size, state)
    takes_training = "training" in inspect.signature(cell.call).parameters
    options = {"training": bool(training)} if takes_training else {}
    output, state = cell(inputs, nested if keras.tree.is_nested(nested) else [nested], **options)
    return [output, *keras.tree.flatten(state)]


@contextlib.contextmanager
def _fixed_dropout(
    cell: keras.Layer, batch: Any, input_width: int, training: Any
) -> Iterator[None]:
    """Draw the cells' dropout masks once, outside the loop, and forget them afterwards.

    Keras's cells keep their masks until told otherwise, which `keras.layers.RNN` does for them.
    """
    dropping = []
    for leaf in _leaves(cell):
        if training and hasattr(leaf, "get_dropout_mask"):
            dropping.append(leaf)
            dtype = leaf.compute_dtype
            leaf.get_dropout_mask(ops.ones((batch, input_width), dtype))
            leaf.get_recurrent_dropout_mask(ops.ones((batch, _state_widths(leaf)[0]), dtype))
        input_width = _output_width(leaf)
    try:
        yield
    finally:
        for leaf in dropping:
            leaf.reset_dropout_mask()
            leaf.reset_recurrent_dropout_mask()
