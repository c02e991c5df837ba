"""Helpers of the layers' tests, on any backend. The contract's own are in `keras_attn.testing`."""

import dataclasses

import keras
import numpy as np

from keras_attn.testing import case, check_layer
from keras_attn.testing.backends import arrays as arrays
from keras_attn.testing.case import normal as normal
from keras_attn.testing.case import randomise as randomise
from keras_attn.testing.keras_rules import policy as policy


def floats(values):
    return np.array(values, "float32")


def bits(*rows):
    """A mask from strings such as "0110"."""
    return np.array([[digit == "1" for digit in row] for row in rows])


def assert_close(actual, expected, tolerance=2e-5):
    """Compare values and shapes. NaN equals nothing."""
    actual, expected = (
        np.asarray(keras.ops.convert_to_numpy(x), "float64") for x in (actual, expected)
    )
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)


def assert_all_close(actual, expected, tolerance=2e-5):
    for pair in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        assert_close(*pair, tolerance)


def built(layer, *inputs):
    layer.build(*(x.shape for x in inputs))
    return randomise(layer)


def assign(owner, **values):
    for name, value in values.items():
        variable = getattr(owner, name)
        variable.assign(np.broadcast_to(floats(value), variable.shape))


class MaskProbe(keras.Layer):
    """Returns the mask that reached it, or -1 if none did."""

    def call(self, inputs, mask=None):
        return keras.ops.convert_to_tensor(-1) if mask is None else keras.ops.cast(mask, "int32")

    def compute_mask(self, inputs, previous_mask):
        return None


def operations(graph_def):
    """The nodes of a graph and of every function in it."""
    return [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]


def forces_xla(graph_def):
    holders = [*operations(graph_def), *graph_def.library.function]
    return any("_XlaMustCompile" in x.attr and x.attr["_XlaMustCompile"].b for x in holders)


@dataclasses.dataclass(frozen=True)
class Case(case.Case):
    """A row of the contract's table. `skip` names the rules that the layer breaks by design."""

    skip: tuple[str, ...] = ()

    def check(self, *rules):
        arguments = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return check_layer(**arguments, only=rules)
