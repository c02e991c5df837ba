"""How a mask that was found is wired into a graph."""

import itertools
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core.lost_masks import graph
from keras_attn.ops.tensors import Tensor

_numbers = itertools.count()


@keras.saving.register_keras_serializable(package="keras_attn")
class FoundMask(keras.Operation):
    """Gives the mask that was found or, once it is not `active`, the one that Keras delivered."""

    def __init__(self, active: bool = True, name: str | None = None) -> None:
        super().__init__(name=name)
        self.active = active

    def call(self, found: Tensor, delivered: Tensor | None = None) -> Tensor:
        if self.active:
            return ops.cast(found, "bool")
        return ops.ones_like(found, "bool") if delivered is None else delivered

    def compute_output_spec(self, found: Tensor, delivered: Tensor | None = None) -> Tensor:
        return keras.KerasTensor(found.shape, "bool")

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "active": self.active}


def wire(mask: Tensor, x: Tensor, layer: keras.Layer) -> Tensor:
    """The symbolic mask to give `layer` beside `x`."""
    mask = FoundMask()(mask, graph.implicit_mask(x))
    # Keras's automatic names could clash with those in a loaded model, and users cannot set these.
    for y in graph.leading_to(mask, lambda y: bool(graph.notes(y))):
        node = graph.producer(y)
        if node and not isinstance(node.operation, keras.Layer):
            node.operation.name = f"{layer.name}_mask_{len(graph.calls_of(layer))}_{next(_numbers)}"
    return mask


def is_found(mask: Tensor) -> bool:
    """Whether a layer found this symbolic mask for itself."""
    node = graph.producer(mask)
    return node is not None and isinstance(node.operation, FoundMask)


def found_masks(layer: keras.Layer) -> list[FoundMask]:
    """Those that are wired to `layer`."""
    nodes = (graph.producer(x) for call in graph.calls_of(layer) for x in call.input_tensors)
    return [node.operation for node in nodes if node and isinstance(node.operation, FoundMask)]
