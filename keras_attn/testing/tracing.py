"""Running a model one layer or operation at a time, to see each tensor and its mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core.lost_masks import graph
from keras_attn.layers.core.lost_masks.trails import Masked, Place, masked_entries, trails_into
from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.sublayers import run_graph
from keras_attn.ops.tensors import Tensor, dtype_of

_NOWHERE = Place(None, "")


@dataclass(eq=False)
class Value:
    """One of the model's inputs, or a result of the step at `place`."""

    tensor: Tensor = None
    mask: Tensor | None = None
    place: Place = _NOWHERE
    inputs: Sequence["Value"] = ()  # What the step was given, its masks apart.
    padded: bool = False  # A mask was made somewhere before one of those.
    dropped_at: Place | None = None  # Where that mask was then lost.


class Trace:
    """A pass of `model` in inference. Nested graphs are entered; any other layer is one step.

    Stepping through a graph also lifts the fixed length of its `keras.Input`.

    Args:
        change: Gives the tensor that takes the place of each result.
        variables: Pairs of a variable and the value that it has in this pass.
    """

    def __init__(
        self, model: keras.Layer, inputs: Any, change: Callable | None = None, variables: Any = None
    ) -> None:
        self.results: list[Value] = []
        self.change = change
        self._values: dict[int, Value] = {}
        # The scope discards what a call would change, such as a stateful RNN's state.
        with keras.StatelessScope(variables):
            tensors = keras.tree.map_structure(ops.convert_to_tensor, inputs)
            self.inputs = [self._value(x) for x in keras.tree.flatten(tensors)]
            if inner := graph.graph_of(model):
                outputs = self._enter(inner, "", tensors, frozenset(), None)
            else:
                outputs = self._run(Value(place=Place(model, model.name)), tensors, training=False)
        named = keras.tree.flatten_with_path(outputs)
        self.outputs = {path: self._value(x) for path, x in named if _is_array(x)}

    def _value(self, tensor: Tensor) -> Value:
        return self._values.setdefault(id(tensor), Value(tensor))

    def _enter(
        self, model: keras.Model, prefix: str, inputs: Any, masked: Masked, outside: Place | None
    ) -> Any:
        nodes = graph.nodes_of(model)

        def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
            node, place = next(nodes), Place(operation, prefix + operation.name)
            trails = trails_into(node, masked)
            lost = (x.dropped_at.under(prefix) for x in trails.values() if x.dropped_at)
            dropped_at = (outside or next(lost, None)) if trails else None
            if not (inner := graph.graph_of(operation)):
                step = Value(place=place, padded=bool(trails), dropped_at=dropped_at)
                return self._run(step, *args, **kwargs)
            tensors = args[0] if args else kwargs["inputs"]
            masks = keras.tree.flatten(kwargs.get("mask"))
            for x, mask in zip(keras.tree.flatten(tensors), masks, strict=False):
                if mask is not None:
                    self._value(x).mask = mask
                    self._values[id(with_mask(x, mask))] = self._value(x)
            entering = masked_entries(graph.entries(inner, node), trails)
            return self._enter(inner, f"{place.path}/", tensors, entering, dropped_at)

        return run_graph(model, inputs, call)

    def _run(self, step: Value, /, *args: Any, **kwargs: Any) -> Any:
        given = [args, [x for name, x in kwargs.items() if not name.endswith("mask")]]
        step.inputs = [self._value(x) for x in keras.tree.flatten(given) if _is_array(x)]
        if "training" in kwargs:
            kwargs["training"] = False

        def keep(x: Any) -> Any:
            if not _is_array(x):
                return x
            mask = mask_of(x)
            value = replace(step, tensor=x, mask=mask)
            if self.change:
                value.tensor = with_mask(self.change(value), mask)
            self.results.append(value)
            self._values[id(value.tensor)] = value
            return value.tensor

        return keras.tree.map_structure(keep, step.place.operation(*args, **kwargs))


def _is_array(x: Any) -> bool:
    return ops.is_tensor(x) and dtype_of(x) != "string"
