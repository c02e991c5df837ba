"""What a decoder needs to know about any Keras RNN cell. States are flat lists of tensors."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_attn.ops.tensors import Tensor


def leaves(cell: keras.Layer) -> list[keras.Layer]:
    """The cells of a stack, bottom first, or the cell itself."""
    if isinstance(cell, keras.layers.StackedRNNCells):
        return [leaf for inner in cell.cells for leaf in leaves(inner)]
    return [cell]


def state_widths(cell: keras.Layer) -> list[int]:
    return list(keras.tree.flatten(cell.state_size))


def hidden_index(cell: keras.Layer) -> int:
    """Where the state keeps the top cell's hidden vector."""
    return len(state_widths(cell)) - len(state_widths(leaves(cell)[-1]))


def output_width(cell: keras.Layer) -> int:
    return getattr(cell, "output_size", None) or state_widths(cell)[hidden_index(cell)]


def run(cell: keras.Layer, inputs: Tensor, state: list[Tensor], training: Any) -> list[Tensor]:
    """One step: the output, and then the state."""
    nested = keras.tree.pack_sequence_as(cell.state_size, state)
    takes_training = "training" in inspect.signature(cell.call).parameters
    options = {"training": bool(training)} if takes_training else {}
    output, state = cell(inputs, nested if keras.tree.is_nested(nested) else [nested], **options)
    return [output, *keras.tree.flatten(state)]


@contextlib.contextmanager
def fixed_dropout(cell: keras.Layer, batch: Any, input_width: int, training: Any) -> Iterator[None]:
    """Draw the cells' dropout masks once, outside the loop, and forget them afterwards.

    Keras's cells keep their masks until told otherwise, which `keras.layers.RNN` does for them.
    """
    dropping = []
    for leaf in leaves(cell):
        if training and hasattr(leaf, "get_dropout_mask"):
            dropping.append(leaf)
            dtype = leaf.compute_dtype
            leaf.get_dropout_mask(ops.ones((batch, input_width), dtype))
            leaf.get_recurrent_dropout_mask(ops.ones((batch, state_widths(leaf)[0]), dtype))
        input_width = output_width(leaf)
    try:
        yield
    finally:
        for leaf in dropping:
            leaf.reset_dropout_mask()
            leaf.reset_recurrent_dropout_mask()
