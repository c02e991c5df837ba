"""Masks that are lost out of sight of the graph that a layer was wired into.

A nested model is wired before it is known whether a mask will reach it, and a user's `call` has no
graph at all. Keras tells a layer nothing of its callers, so they are read from the Python stack.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import keras
from keras.layers import Masking

from keras_attn.layers.core.lost_masks import graph, trails
from keras_attn.layers.core.lost_masks.trails import Place
from keras_attn.ops.tensors import Tensor


class Caller(NamedTuple):
    """A layer that is being called with `arguments`, or a graph that has got as far as `node`."""

    layer: keras.Layer
    arguments: dict[str, Any]
    node: graph.Node = None
    values: Any = None  # A graph's real tensors, by the ids of the symbolic ones.


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def callers_of(layer: keras.Layer) -> list[Caller]:
    """Innermost first. Empty if it is called by another of our layers, which pass masks on."""
    found: list[Caller] = []
    for frame in _frames():
        name = frame.f_code.co_name
        if name == "compute_output_spec":  # From here on tensors are stand-ins, with no masks.
            break
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        local = frame.f_locals
        owner = local.get("self")
        if owner is layer or not isinstance(owner, keras.Layer):
            continue
        if not found and frame.f_globals.get("__name__", "").startswith("keras_attn."):
            break
        if name == "_run_through_graph":
            found.append(Caller(owner, {}, local["node"], local["tensor_dict"]))
        elif name in ("__call__", "stateless_call"):
            is_new = not found or found[-1].layer is not owner  # A call passes several of these.
            if is_new and not graph.graph_of(owner):
                given = graph.by_name(owner, local.get("args", ()), local.get("kwargs", {}))
                found.append(Caller(owner, given))
    return found


def is_loading() -> bool:
    """Whether Keras is building a model from its saved config."""
    return any(frame.f_code.co_name == "deserialize_keras_object" for frame in _frames())


def mask_in_graph(x: Tensor, callers: list[Caller]) -> Tensor | Place | None:
    """The real mask of a symbolic input of the node being run, or else where it was lost."""
    here, *outer = callers
    nested = outer and outer[0].node and graph.graph_of(outer[0].node.operation) is here.layer
    sources = dict(graph.entries(here.layer, outer[0].node)) if nested else {}
    given = {}
    for entry in here.layer.inputs:
        if sources.get(entry) is not None:
            mask = mask_in_graph(sources[entry], outer)
        else:
            mask = graph.implicit_mask(here.values[id(entry)])
        if mask is not None:
            given[entry] = mask
    ranks = {e: max(e.ndim - 1, 2) if isinstance(m, Place) else m.ndim for e, m in given.items()}
    masked = frozenset(ranks.items())

    trail = trails.arriving(x, masked, here.node)
    delivered = graph.implicit_mask(here.values[id(x)])
    if not trail or (not trail.dropped_at and not given and delivered is not None):
        return delivered
    masks = {trails.stand_in(entry, masked): mask for entry, mask in given.items()}
    for symbol, mask in masks.items():
        if isinstance(mask, Place) and symbol in trail.origins:
            return mask
    if trail.unknown_at:
        return trail.unknown_at if trail.dropped_at else delivered
    mask = graph.replay(trail.mask, here.values | {id(x): mask for x, mask in masks.items()})
    return delivered if mask is None else mask


def padded_shapes(x: Tensor, callers: list[Caller]) -> Iterator[tuple[keras.Layer, tuple]]:
    """The shapes of the masks that `x` may have lost in a user's `call`, each with its layer."""
    first = next((at for at, caller in enumerate(callers) if not caller.node), len(callers))
    for at, caller in enumerate(callers[first:], first):
        if caller.node:
            real = {y: caller.values[id(y)] for y in caller.node.input_tensors}
            for y in [y for y in real if real[y] is x] or real:
                if mask_in_graph(y, callers[at:]) is not None:
                    yield caller.node.operation, tuple(real[y].shape)[:-1]
            continue
        tensors = [y for y in keras.tree.flatten(caller.arguments) if getattr(y, "ndim", None)]
        itself = [y for y in tensors if y is x]  # Then only its own mask counts.
        makers = [] if itself else trails.mask_makers(caller.layer)
        for y in itself or tensors:
            masks = (graph.implicit_mask(y), graph.mask_beside(y, caller.arguments))
            shapes = [mask.shape for mask in masks if mask is not None and hasattr(mask, "shape")]
            shapes += [y.shape[:-1] if isinstance(m, Masking) else y.shape for m in makers]
            yield from ((caller.layer, tuple(shape)) for shape in shapes)
