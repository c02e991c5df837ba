"""Reading and extending the graph of a functional model, which Keras keeps private."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_attn.layers.core.masking import mask_of
from keras_attn.layers.core.sublayers import all_layers
from keras_attn.ops.tensors import Tensor

Node: TypeAlias = Any
"""One call in a graph, with its `operation`, `arguments`, `input_tensors` and `outputs`."""
Entries: TypeAlias = list[tuple[Tensor, Tensor | None]]
"""Each input of an inner graph, with the outer tensor that it is given."""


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


def producer(x: Tensor) -> Node | None:
    """The call that made a symbolic tensor, or None for a model's input."""
    operation, index, _ = getattr(x, "_keras_history", (None, 0, 0))
    node = None if operation is None else operation._inbound_nodes[index]
    return None if node is None or node.is_input else node


def maker(x: Tensor) -> Any:
    return getattr(x, "_keras_history", [None])[0]


def readers(x: Tensor) -> list[Node]:
    nodes = getattr(maker(x), "_outbound_nodes", ())
    return [node for node in nodes if any(x is y for y in node.input_tensors)]


def calls_of(layer: keras.Layer) -> list[Node]:
    """Each time that the layer was wired into a graph."""
    return layer._inbound_nodes


def nodes_of(graph: keras.Model) -> Iterator[Node]:
    """The calls of a graph, in the order in which it runs them."""
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        yield from (node for node in graph._nodes_by_depth[depth] if not node.is_input)


def implicit_mask(x: Tensor) -> Tensor | None:
    """The mask that Keras has put on a tensor, real or symbolic."""
    if keras.backend.backend() == "jax" and ops.is_tensor(x):
        return mask_of(x)  # Slower, but Keras keeps the masks of JAX's tracers out of reach.
    return getattr(x, "_keras_mask", None)


def notes(x: Tensor) -> dict[Any, Any]:
    """What has been worked out about a symbolic tensor. It lives as long as the tensor."""
    return x.__dict__.setdefault("_keras_attn_notes", {})


def graph_of(operation: Any) -> keras.Model | None:
    """The graph that a functional or Sequential model runs, unless it has a `call` of its own."""
    graph = operation._functional if isinstance(operation, keras.Sequential) else operation
    is_graph = isinstance(graph, keras.Model) and isinstance(graph, keras.Function)
    return graph if is_graph and type(operation).call.__module__.startswith("keras.") else None


@cache
def parameters(call: Callable) -> tuple[str, ...]:
    return tuple(inspect.signature(call).parameters)[1:]


def by_name(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call that are not None, in the order of its signature."""
    names = parameters(type(operation).call)
    given = dict(zip(names, args, strict=False)) | kwargs
    given = {name: given[name] for name in names if name in given} | given
    return {name: x for name, x in given.items() if x is not None}


def arguments(node: Node) -> dict[str, Any]:
    return by_name(node.operation, node.arguments.args, node.arguments.kwargs)


def mask_beside(x: Tensor, given: dict[str, Any]) -> Any:
    for index, (name, tensors) in enumerate(given.items()):
        for mask_name in ["mask"] * (index == 0) + [f"{name}_mask"]:
            pairs = zip(*map(keras.tree.flatten, (tensors, given.get(mask_name))), strict=False)
            if masks := [mask for y, mask in pairs if y is x and mask is not None]:
                return masks[0]
    return None


def first_argument(node: Node) -> Any:
    """The tensor, or the tensors, whose mask Keras would pass on."""
    return next(iter(arguments(node).values()))


def entries(graph: keras.Model, node: Node) -> Entries:
    given = first_argument(node)
    if isinstance(given, dict) and not isinstance(graph.input, dict):
        given = [given.get(x.name) for x in graph.inputs]
    return list(zip(graph.inputs, keras.tree.flatten(given), strict=False))


def leading_to(x: Tensor, is_known: Callable[[Tensor], bool]) -> Iterator[Tensor]:
    """`x` and what it is made of, back to the known tensors. Each comes after its own inputs."""
    stack, seen = [(x, False)], set()
    while stack:  # Recursion would overflow on a deep model.
        y, ready = stack.pop()
        if is_known(y):
            continue
        if ready:
            yield y
        elif id(y) not in seen:
            seen.add(id(y))
            node = producer(y)
            stack += [(y, True), *((z, False) for z in (node.input_tensors if node else ()))]


def replay(x: Tensor, known: dict[int, Tensor]) -> Tensor | None:
    """Compute `x` from new values of earlier tensors, keyed by id. None if that takes a layer."""
    known = dict(known)
    for y in leading_to(x, lambda y: id(y) in known):
        node = producer(y)
        if node is None or isinstance(node.operation, keras.Layer):
            return None
        args, kwargs = node.arguments.fill_in(known)
        operation = node.operation
        if any(isinstance(known[id(z)], keras.KerasTensor) for z in node.input_tensors):
            # Keras cannot reload an operation that a model shares with a model inside it.
            operation = type(operation).from_config(operation.get_config())
        results = keras.tree.flatten(operation(*args, **kwargs))
        known.update(zip(map(id, node.outputs), results, strict=True))
    return known[id(x)]


@contextmanager
def scratch_graph(layer: keras.Layer) -> Iterator[None]:
    """What the block wires from the sublayers of `layer` leaves no trace on them."""
    nodes = [(x, len(x._inbound_nodes), len(x._outbound_nodes)) for x in all_layers(layer)[1:]]
    try:
        with keras.StatelessScope():
            yield
    finally:
        for x, inbound, outbound in nodes:
            del x._inbound_nodes[inbound:], x._outbound_nodes[outbound:]
