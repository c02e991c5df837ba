import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.sublayers import all_layers
from keras_attn.layers.core.weighted import WeightedLayer
from keras_attn.ops import backend, target
from keras_attn.ops.masks import clear_masked, real_lengths, real_positions, zero_masked
from keras_attn.ops.tensors import Shape, Tensor, at_least_one, shape_of, widen

RNNS = {"gru": keras.layers.GRU, "lstm": keras.layers.LSTM}

_cudnn_switch = threading.RLock()


class _BothWays(WeightedLayer):
    """Keras's `Bidirectional`, under its names for the weights.

    That one copies its RNN by serialising it. While a file loads, Keras shares such copies by `id`,
    so a reused address can make two RNNs one.
    """

    def __init__(self, units: int, cell: str, **kwargs: Any) -> None:
        super().__init__(**locals())
        self.cell = cell
        options = {"return_sequences": True, "zero_output_for_mask": True}
        make = functools.partial(RNNS[cell], units, dtype=self.dtype_policy, **options)
        self.forward_layer = make(name=f"forward_{cell}")
        self.backward_layer = make(name=f"backward_{cell}", go_backwards=True)

    def build(self, inputs_shape: Shape) -> None:
        self.forward_layer.build(inputs_shape)
        self.backward_layer.build(inputs_shape)

    def call(self, inputs: Tensor, mask: Tensor | None = None, training: Any = None) -> Tensor:
        forward, backward = (
            ops.cast(rnn(inputs, mask=mask, training=training), self.compute_dtype)
            for rnn in (self.forward_layer, self.backward_layer)
        )
        return ops.concatenate([forward, ops.flip(backward, axis=1)], axis=-1)


class BidirectionalEncoder(WeightedLayer):
    """An LSTM or a GRU that runs in both directions.

    It maps `(batch, steps, width)` to `(batch, steps, 2 * units)`, with the forward states first.
    Padding may lie anywhere and a row may be empty, also where cuDNN runs the RNN.

    Args:
        units: The width of each direction.
        cell: "lstm" or "gru".
        find_mask: Look for a mask that an earlier step dropped. False if there is no padding.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

    Call arguments:
        mask, inputs_mask: The `(batch, steps)` padding mask, under either name.

    Example:
        >>> keras_attn.BidirectionalEncoder(16, cell="gru")(keras.Input((5, 8))).shape
        (None, 5, 32)
    """

    def __init__(
        self,
        units: int,
        *,
        cell: str = "lstm",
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
        checks.size("units", units)
        self.cell = checks.option("cell", cell, RNNS)
        self.rnn = self._part(_BothWays, "rnn", cell=cell)

    def build(self, inputs_shape: Shape) -> None:
        self.width = checks.layout("inputs", inputs_shape, checks.SEQUENCE)
        self.rnn.build((None, None, self.width))

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        inputs = self._as_input("inputs", inputs, self.width, checks.SEQUENCE)
        real = mask = self._inputs_mask(inputs, mask, inputs_mask)
        batch, steps, _ = shape_of(inputs)
        if target.current().longest == 0 or backend.is_shape_only(inputs):  # Spare the loops.
            return ops.zeros((batch, steps, 2 * self.units), self.compute_dtype)
        if backend.on("tensorflow") and target.current().suits_ragged_work(inputs):
            return with_mask(self._encode_real_tokens(inputs, mask), mask)
        inputs = clear_masked(inputs, mask)
        for axis in (0, 1):  # Keras's RNNs fail on no rows and on no steps.
            inputs = at_least_one(inputs, axis)
            real = None if real is None else at_least_one(real, axis)
        return with_mask(self._encode(inputs, real, training)[:batch, :steps], mask)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (*inputs_shape[:2], 2 * self.units)

    def _encode_real_tokens(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        from keras_attn.ops.fast.recurrence import Weights, both_ways  # It needs TensorFlow.

        cells = (self.rnn.forward_layer.cell, self.rnn.backward_layer.cell)
        weights = (Weights(cell.kernel, cell.recurrent_kernel, cell.bias) for cell in cells)
        encoded = both_ways(self.cell, widen(inputs), mask, *weights)
        return ops.cast(encoded, self.compute_dtype)

    def _encode(self, inputs: Tensor, mask: Tensor | None, training: bool | None) -> Tensor:
        # A server may have no GPU, and XLA cannot compile cuDNN's ops.
        if target.current().export or target.current().compiled:
            with without_cudnn(self.rnn):
                return self.rnn(inputs, mask=mask, training=training)
        if mask is None or not backend.gpu_visible():
            return self.rnn(inputs, mask=mask, training=training)

        # cuDNN takes only padding on the right, and no row that is all padding.
        lengths = real_lengths(mask)[:, None]
        places = ops.where(mask, real_positions(mask), lengths + real_positions(~mask))
        packed_mask = ops.arange(shape_of(mask)[1], dtype="int32") < ops.maximum(lengths, 1)
        packed = _take_steps(inputs, ops.argsort(places, axis=1))
        encoded = self.rnn(packed, mask=packed_mask, training=training)
        return zero_masked(_take_steps(encoded, places), mask)


@contextlib.contextmanager
def without_cudnn(root: keras.Layer) -> Iterator[None]:
    """Inside the block, every LSTM and GRU under `root` runs on plain ops. Threads take turns."""
    with _cudnn_switch:
        rnns = {rnn: rnn.use_cudnn for rnn in all_layers(root) if hasattr(rnn, "use_cudnn")}
        for rnn in rnns:
            rnn.use_cudnn = False
        try:
            yield
        finally:
            for rnn, before in rnns.items():
                rnn.use_cudnn = before


def _take_steps(x: Tensor, indices: Tensor) -> Tensor:
    batch, steps, width = shape_of(x)
    row_starts = ops.arange(batch, dtype="int32")[:, None] * steps
    return ops.take(ops.reshape(x, (-1, width)), row_starts + indices, axis=0)
