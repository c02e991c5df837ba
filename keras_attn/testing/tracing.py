"""Running a model one layer or operation at a time, to see each tensor and its mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.sublayers import run_graph
from keras_attn.ops.tensors import Tensor


@dataclass(eq=False)
class Value:
    """One of the model's inputs, or a result of `step`."""

    tensor: Tensor
    mask: np.ndarray | None = None
    step: "Step | None" = None

    @property
    def array(self) -> np.ndarray:
        return np.asarray(ops.convert_to_numpy(self.tensor), "float64")


@dataclass(eq=False)
class Step:
    """One call of a layer or operation."""

    operation: Any
    path: str
    inputs: list[Value]
    masks: list[Value]  # The arguments whose names end in "mask".
    stripped: bool  # An earlier reader of one of the inputs took its mask off.


Change = Callable[[Value], Tensor]


def is_graph(operation: Any) -> bool:
    """Whether it is a functional or Sequential model with Keras's own `call`."""
    is_model = isinstance(operation, keras.Model) and hasattr(operation, "inputs")
    return is_model and type(operation).call.__module__.startswith("keras.")


class Trace:
    """A pass of `model` in inference. Nested graphs are entered; any other layer is one step.

    Stepping through a graph also lifts the fixed length of its `keras.Input`.

    Args:
        change: Gives the tensor that takes the place of each result.
        variables: Pairs of a variable and the value that it has in this pass.
    """

    def __init__(
        self, model: keras.Layer, inputs: Any, change: Change | None = None, variables: Any = None
    ) -> None:
        self.results: list[Value] = []
        self._change = change
        self._values: dict[int, Value] = {}
        # The scope discards what a call would change, such as a stateful RNN's state.
        with keras.StatelessScope(variables):
            tensors = keras.tree.map_structure(ops.convert_to_tensor, inputs)
            self.inputs = [self._value(x) for x in keras.tree.flatten(tensors)]
            if is_graph(model):
                outputs = self._enter(model, "", tensors)
            else:
                outputs = self._step(model, model.name, [tensors], {"training": False})
        self.outputs = {
            path: self._value(x)
            for path, x in keras.tree.flatten_with_path(outputs)
            if _is_array(x)
        }

    def _value(self, tensor: Tensor) -> Value:
        return self._values.setdefault(id(tensor), Value(tensor))

    def _enter(self, model: keras.Model, prefix: str, inputs: Any) -> Any:
        def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
            path = prefix + operation.name
            if not is_graph(operation):
                return self._step(operation, path, args, kwargs)
            inner = args[0] if args else kwargs["inputs"]
            masks = keras.tree.flatten(kwargs.get("mask"))
            for x, mask in zip(keras.tree.flatten(inner), masks, strict=False):
                if mask is not None:
                    known = self._value(x)
                    known.mask = ops.convert_to_numpy(mask)
                    self._values[id(with_mask(x, mask))] = known
            return self._enter(operation, f"{path}/", inner)

        return run_graph(model, inputs, call)

    def _step(self, operation: Any, path: str, args: Any, kwargs: dict[str, Any]) -> Any:
        masks = [x for name, x in kwargs.items() if name.endswith("mask")]
        others = [x for name, x in kwargs.items() if not name.endswith("mask")]
        inputs, masks = (
            [self._value(x) for x in keras.tree.flatten(nest) if _is_array(x)]
            for nest in ([args, others], masks)
        )
        stripped = any(x.mask is not None and mask_of(x.tensor) is None for x in inputs)
        step = Step(operation, path, inputs, masks, stripped)
        if "training" in kwargs:
            kwargs["training"] = False

        def keep(tensor: Any) -> Any:
            if not _is_array(tensor):
                return tensor
            mask = mask_of(tensor)
            value = Value(tensor, None if mask is None else ops.convert_to_numpy(mask), step)
            if self._change:
                value.tensor = with_mask(self._change(value), mask)
            self.results.append(value)
            self._values[id(value.tensor)] = value
            return value.tensor

        return keras.tree.map_structure(keep, operation(*args, **kwargs))


def _is_array(x: Any) -> bool:
    return ops.is_tensor(x) and keras.backend.standardize_dtype(x.dtype) != "string"
