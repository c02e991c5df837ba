"""Running a model one layer or operation at a time, to see each tensor and its mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.lost_masks import graph
from keras_attn.layers.core.lost_masks.trails import Masked, Place, masked_entries, trails_into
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
    padded: bool  # A mask was made somewhere before one of the inputs.
    dropped_at: Place | None  # Where that mask was then lost.


Change = Callable[[Value], Tensor]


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
            if inner := graph.graph_of(model):
                outputs = self._enter(inner, "", tensors, frozenset(), None)
            else:
                outputs = self._step(model, model.name, [tensors], {"training": False})
        self.outputs = {
            path: self._value(x)
            for path, x in keras.tree.flatten_with_path(outputs)
            if _is_array(x)
        }

    def _value(self, tensor: Tensor) -> Value:
        return self._values.setdefault(id(tensor), Value(tensor))

    def _enter(
        self, model: keras.Model, prefix: str, inputs: Any, masked: Masked, outside: Place | None
    ) -> Any:
        nodes = graph.nodes_of(model)

        def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
            node, path = next(nodes), prefix + operation.name
            trails = trails_into(node, masked)
            lost = [x.dropped_at for x in trails.values() if x.dropped_at]
            dropped_at = Place(lost[0].operation, prefix + lost[0].path) if lost else None
            dropped_at = (outside or dropped_at) if trails else None
            if not (inner := graph.graph_of(operation)):
                return self._step(operation, path, args, kwargs, bool(trails), dropped_at)
            tensors = args[0] if args else kwargs["inputs"]
            masks = keras.tree.flatten(kwargs.get("mask"))
            for x, mask in zip(keras.tree.flatten(tensors), masks, strict=False):
                if mask is not None:
                    known = self._value(x)
                    known.mask = ops.convert_to_numpy(mask)
                    self._values[id(with_mask(x, mask))] = known
            entering = masked_entries(graph.entries(inner, node), trails)
            return self._enter(inner, f"{path}/", tensors, entering, dropped_at)

        return run_graph(model, inputs, call)

    def _step(
        self,
        operation: Any,
        path: str,
        args: Any,
        kwargs: dict[str, Any],
        padded: bool = False,
        dropped_at: Place | None = None,
    ) -> Any:
        masks = [x for name, x in kwargs.items() if name.endswith("mask")]
        others = [x for name, x in kwargs.items() if not name.endswith("mask")]
        inputs, masks = (
            [self._value(x) for x in keras.tree.flatten(nest) if _is_array(x)]
            for nest in ([args, others], masks)
        )
        step = Step(operation, path, inputs, masks, padded, dropped_at)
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
