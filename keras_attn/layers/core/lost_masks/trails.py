"""Following masks through a graph, from where they are made to any later tensor."""

import functools
import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, cast

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.lost_masks import graph
from keras_attn.layers.core.lost_masks.graph import Entries, Node
from keras_attn.layers.core.lost_masks.moves import IN_PLACE, Unknown, keras_name, move_of, require
from keras_attn.layers.core.masking import first_given
from keras_attn.layers.core.sublayers import all_layers
from keras_attn.ops.tensors import Tensor

STRIPPERS = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
"""They take the mask off their inputs."""


class Place(NamedTuple):
    """A layer or operation, and its path through nested models."""

    operation: Any
    path: str

    def __str__(self) -> str:
        kind = "layer" if isinstance(self.operation, keras.Layer) else "operation"
        return f"the {kind} '{self.path}' ({type(self.operation).__name__})"

    def under(self, prefix: str) -> "Place":
        return Place(self.operation, prefix + self.path)


@dataclass(frozen=True, eq=False)
class Trail:
    """What is known of the padding in a symbolic tensor."""

    mask: Tensor  # Symbolic, over the tensor's leading axes.
    origins: frozenset[Tensor]  # The masks that it comes from.
    dropped_at: Place | None = None  # Where Keras stopped passing the right mask on.
    unknown_at: Place | None = None  # Where the steps moved in an unknown way. `mask` is made up.


Trails: TypeAlias = dict[Tensor, Trail]
Masked: TypeAlias = frozenset[tuple[Tensor, int]]
"""The inputs of a graph that come with a mask, each with that mask's rank."""


def follow(x: Tensor, masked: Masked) -> Trail | None:
    """The trail of a symbolic tensor, or None if no mask comes before it."""
    # Trails stay on their tensors, so each step is followed once however many layers ask.
    for y in graph.leading_to(x, lambda y: masked in graph.notes(y)):
        if node := graph.producer(y):
            for output, trail in zip(node.outputs, _through(node, masked), strict=True):
                graph.notes(output)[masked] = trail
        else:
            rank = dict(masked).get(y)
            trail = _start(keras.KerasTensor(y.shape[:rank], "bool")) if rank else None
            graph.notes(y)[masked] = trail
    return graph.notes(x)[masked]


def arriving(x: Tensor, masked: Masked = frozenset(), node: Node = None) -> Trail | None:
    """The trail of `x` as its reader gets it. That is `node`, if it is in the graph already."""
    trail, given = follow(x, masked), node and graph.mask_beside(x, graph.arguments(node))
    if _marks_steps(given, x) and given is not graph.implicit_mask(x):
        if not isinstance(given, keras.KerasTensor):
            return replace(_start(_stand_in(x)), unknown_at=_place(node))
        is_found = isinstance(graph.maker(given), graph.FoundMask)
        if not (trail and is_found) or trail.unknown_at:
            return _start(given)
        return replace(trail, dropped_at=None)
    if trail and not trail.dropped_at:
        for other in graph.readers(x):
            if other is not node and isinstance(other.operation, STRIPPERS):
                return replace(trail, dropped_at=_place(other))
    return trail


def trails_into(node: Node, masked: Masked) -> Trails:
    """Those of a call's tensors that have a trail, its masks apart."""
    given = [x for name, x in graph.arguments(node).items() if name.endswith("mask")]
    masks = {id(x) for x in keras.tree.flatten(given)}
    found = ((x, arriving(x, masked, node)) for x in node.input_tensors if id(x) not in masks)
    return {x: trail for x, trail in found if trail}


def mask_makers(layer: Any) -> list[keras.Layer]:
    inner = all_layers(layer) if isinstance(layer, keras.Layer) else []
    embeddings = [x for x in inner if isinstance(x, keras.layers.Embedding) and x.mask_zero]
    others = (x for x in inner if isinstance(x, keras.layers.Masking) or hasattr(x, "makes_mask"))
    return [*embeddings, *others]


def how_to_keep_mask(operation: Any) -> str:
    if isinstance(operation, keras.layers.Lambda):
        return "If the `Lambda` moves no step, give it `mask=lambda inputs, mask: mask`."
    if isinstance(operation, keras.layers.TimeDistributed):
        return "The `TimeDistributed` needs a mask of words too. Or use `HierarchicalAttention`."
    if keras_name(operation) or not isinstance(operation, keras.Layer):
        return ""
    return (
        f"If '{operation.name}' only passes a mask on, set `self.supports_masking = True` in it. "
        "If it makes one or moves steps, give it a `compute_mask`."
    )


def _marks_steps(mask: Any, x: Tensor) -> bool:
    """A user's layer may also take a mask of pairs, or an additive one, under the name `mask`."""
    if not 2 <= getattr(mask, "ndim", 0) <= max(x.ndim - 1, 2) or "float" in str(mask.dtype):
        return False
    return checks.fits(tuple(mask.shape), x.shape[: mask.ndim])


def _start(mask: Tensor) -> Trail:
    return Trail(mask, frozenset([mask]))


def _stand_in(x: Tensor) -> Tensor:
    return keras.KerasTensor(x.shape[: max(x.ndim - 1, 2)], "bool")


def _place(node: Node) -> Place:
    return Place(node.operation, node.operation.name)


def _after(trails: Collection[Trail], mask: Tensor, lost: Any = None, unknown: Any = None) -> Trail:
    """The trail of a mask that is made of theirs. The earliest places are the ones to blame."""
    dropped_at = first_given(*(x.dropped_at for x in trails), lost)
    unknown_at = first_given(*(x.unknown_at for x in trails), unknown)
    return Trail(mask, frozenset().union(*(x.origins for x in trails)), dropped_at, unknown_at)


def _through(node: Node, masked: Masked) -> list[Trail | None]:
    trails = trails_into(node, masked)
    try:
        results = _cross(node, trails)
    except Unknown:
        results = [_lost(node, y, trails) for y in node.outputs]
    for index, (y, trail) in enumerate(zip(node.outputs, results, strict=True)):
        if trail and not checks.fits(trail.mask.shape, y.shape[: trail.mask.ndim]):
            trail = results[index] = _lost(node, y, trails)
        is_summary = trail and trail.unknown_at and trail.dropped_at and set(y.shape[1:-1]) == {1}
        if trail and (is_summary or trail.mask.ndim < 2):
            results[index] = None
    return results


def _lost(node: Node, y: Tensor, trails: Trails) -> Trail | None:
    return _after(trails.values(), _stand_in(y), _place(node), _place(node)) if y.ndim > 1 else None


def _cross(node: Node, trails: Trails) -> list[Trail | None]:
    operation, name = node.operation, keras_name(node.operation)
    if inner := graph.graph_of(operation):
        return _inside(node, trails, graph.entries(inner, node), inner.outputs)
    made = [graph.implicit_mask(y) for y in node.outputs]
    makes = name == "Masking" or (name == "Embedding" and operation.mask_zero)
    if (makes or not trails) and any(isinstance(mask, keras.KerasTensor) for mask in made):
        return [None if mask is None else _made(node, mask, trails) for mask in made]
    if not trails:
        return _look_inside(node, trails) if mask_makers(operation) else [None] * len(made)
    if name in IN_PLACE or name in ("Average", "Concatenate", "Stack"):
        require(name != "Average" or isinstance(operation, keras.Layer))
        return [_joined(node, trails)]
    if move := move_of(name):
        x = keras.tree.flatten(graph.first_argument(node))[0]
        require(isinstance(x, keras.KerasTensor) and x in trails)
        if name == "TimeDistributed" and trails[x].dropped_at and trails[x].mask.ndim > 2:
            require(not getattr(operation.layer, "find_mask", False))  # It bypasses `__call__`.
        mask = move(node, x, trails[x].mask)
        keeps = getattr(operation, "supports_masking", False) and mask is trails[x].mask
        dropped_at = None if keeps else _place(node)
        return [None if mask is None else _after([trails[x]], mask, dropped_at)] * len(made)
    # `Dot` declares that no steps are left, though some may be.
    if getattr(operation, "supports_masking", False) and name != "Dot":
        return _as_declared(node, trails)
    return _look_inside(node, trails)


def _made(node: Node, mask: Tensor, trails: Trails) -> Trail:
    """A new mask. Earlier padding stays hidden, though it may no longer hold the value sought."""
    for trail in trails.values():
        if not trail.unknown_at and trail.mask.ndim == mask.ndim:
            return Trail(ops.logical_and(trail.mask, mask), trail.origins, _place(node))
    return _start(mask)


def _as_declared(node: Node, trails: Trails) -> list[Trail | None]:
    layer, first = node.operation, graph.first_argument(node)
    own = {x: trails[x] for x in trails if any(x is y for y in keras.tree.flatten(first))}
    before, dropped_at = _after(own.values(), None), None
    is_lost = before.dropped_at and before.unknown_at
    if not own or (is_lost and not getattr(layer, "find_mask", True)):
        return [None] * len(node.outputs)
    try:
        masks = keras.tree.map_structure(lambda x: own[x].mask if x in own else None, first)
        masks = keras.tree.flatten(layer.compute_mask(first, masks))
    except Exception as error:  # Keras may only ever have given it None.
        raise Unknown from error
    if getattr(layer, "go_backwards", False) and masks[0] is not None:
        # The outputs come last step first, but Keras leaves the mask as it was.
        masks[0], dropped_at = ops.flip(masks[0], 1), _place(node)
    kept = [None if x is None else _after([before], x, dropped_at) for x in masks]
    others = [_lost(node, y, own) if y.ndim > 2 else None for y in node.outputs[len(kept) :]]
    return [*kept, *others][: len(node.outputs)]


def _joined(node: Node, trails: Trails) -> Trail | None:
    """The trail of tensors that are combined step by step, or laid end to end."""
    operation, (y,) = node.operation, node.outputs
    is_layer = isinstance(operation, keras.Layer)
    tensors = keras.tree.flatten(graph.first_argument(node))
    keeps = is_layer and operation.supports_masking and keras_name(operation) != "Embedding"
    stacks = keras_name(operation) == "Stack"
    if stacks or keras_name(operation) == "Concatenate":
        require(operation.axis is not None)
        axis = operation.axis % y.ndim
        if axis < max(trail.mask.ndim for trail in trails.values()):
            require(not stacks)
            mask = _end_to_end(tensors, trails, axis)
            return _after(trails.values(), mask, None if keeps else _place(node))

    # A summary that is broadcast over the steps says nothing of them.
    spanning = [
        trail
        for x, trail in trails.items()
        if not (x.shape[1:2] == (1,) != y.shape[1:2] or (x.ndim == 2 < y.ndim and trail.unknown_at))
    ]
    if not spanning:
        return None
    require(stacks or all(x.ndim == y.ndim or trails[x] not in spanning for x in trails))
    # Whatever is combined with a sequence has that sequence's steps.
    known = [trail for trail in spanning if not trail.unknown_at] or spanning[:1]
    masks = list(dict.fromkeys(trail.mask for trail in known))
    require(len({mask.ndim for mask in masks}) == 1)
    # Two views of one text are real where both are. Two texts where either is, as in Keras.
    one_text = len(masks) > 1 and len({trail.origins for trail in known}) == 1
    mask = functools.reduce(ops.logical_and if one_text else ops.logical_or, masks)
    keeps = keeps and not one_text and len(spanning) == len({id(x) for x in tensors})
    dropped_at = _after(trails.values(), mask, None if keeps else _place(node)).dropped_at
    return replace(_after(known, mask), dropped_at=dropped_at)


def _end_to_end(tensors: list[Any], trails: Trails, axis: int) -> Tensor:
    ranks = {trail.mask.ndim for trail in trails.values()}
    require(len(ranks) == 1 and all(isinstance(x, keras.KerasTensor) for x in tensors))
    corner = (..., *[0] * (tensors[0].ndim - ranks.pop()))
    masks = [trails[x].mask if x in trails else ops.ones_like(x[corner], "bool") for x in tensors]
    return ops.concatenate([x if x.dtype == "bool" else ops.cast(x, "bool") for x in masks], axis)


def _look_inside(node: Node, trails: Trails) -> list[Trail | None]:
    """Wire a `Lambda` or a user's layer into a graph of its own, to see what its `call` does."""
    layer = node.operation
    require(isinstance(layer, keras.Layer) and keras_name(layer) in ("", "Lambda"))
    fresh = {id(x): keras.KerasTensor(x.shape, x.dtype) for x in node.input_tensors}
    args, kwargs = node.arguments.fill_in(fresh)
    if "training" in graph.parameters(type(layer).call):  # It may move the steps only then.
        kwargs = {**kwargs, "training": True}
    with graph.scratch_graph(layer), warnings.catch_warnings(action="ignore"):
        try:
            outputs = keras.tree.flatten(layer.call(*args, **kwargs))
        except Exception as error:  # It needs real tensors, or sizes that are not yet known.
            raise Unknown from error
        require(len(outputs) == len(node.outputs))
        require(all(isinstance(y, keras.KerasTensor) for y in outputs))
        return _inside(node, trails, [(fresh[id(x)], x) for x in node.input_tensors], outputs)


def _inside(node: Node, trails: Trails, entries: Entries, outputs: list) -> list[Trail | None]:
    """Follow a graph that `node` runs, and give its outputs' trails in terms of the outer one."""
    masked = masked_entries(entries, trails)
    outer = {stand_in(inner, masked): trails[x] for inner, x in entries if x in trails}
    values = {id(inner): x for inner, x in entries if x is not None}
    values |= {id(mask): trail.mask for mask, trail in outer.items()}

    def within(place: Place | None) -> Place | None:
        if place and graph.graph_of(node.operation):
            return place.under(f"{node.operation.name}/")
        return place and _place(node)

    def outside(y: Tensor) -> Trail | None:
        if not (trail := follow(y, masked)):
            return None
        before = [given for mask, given in outer.items() if mask in trail.origins]
        mask = None if trail.unknown_at else graph.replay(trail.mask, values)
        unknown_at = within(trail.unknown_at)
        if mask is None:
            mask, unknown_at = _stand_in(y), unknown_at or _place(node)
        made_inside = [_start(mask)] if trail.origins - outer.keys() else []
        return _after([*before, *made_inside], mask, within(trail.dropped_at), unknown_at)

    return [outside(y) for y in outputs]


def masked_entries(entries: Entries, trails: Trails) -> Masked:
    return frozenset((inner, trails[x].mask.ndim) for inner, x in entries if x in trails)


def stand_in(entry: Tensor, masked: Masked) -> Tensor:
    """The symbol for the mask that one of a graph's inputs comes with."""
    return cast(Trail, follow(entry, masked)).mask
