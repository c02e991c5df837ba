"""Looking for the masks that Keras did not deliver to a layer.

A nested model is wired before it is known whether a mask will reach it, and a user's `call` has no
graph at all. Keras tells a layer nothing of its callers, so they are read from the Python stack.
"""

import inspect
import itertools
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import keras
from keras.layers import Masking

from keras_attn.layers.core.lost_masks import graph, trails
from keras_attn.layers.core.lost_masks.trails import Place
from keras_attn.ops import backend
from keras_attn.ops.tensors import Tensor

_numbers = itertools.count()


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


def _callers_of(layer: keras.Layer) -> list[Caller]:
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


def _mask_in_graph(x: Tensor, callers: list[Caller]) -> Tensor | Place | None:
    """The real mask of a symbolic input of the node being run, or else where it was lost."""
    here, *outer = callers
    nested = outer and outer[0].node and graph.graph_of(outer[0].node.operation) is here.layer
    sources = dict(graph.entries(here.layer, outer[0].node)) if nested else {}
    given = {}
    for entry in here.layer.inputs:
        if sources.get(entry) is not None:
            mask = _mask_in_graph(sources[entry], outer)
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


def _padded_shapes(x: Tensor, callers: list[Caller]) -> Iterator[tuple[keras.Layer, tuple]]:
    """The shapes of the masks that `x` may have lost in a user's `call`, each with its layer."""
    first = next((at for at, caller in enumerate(callers) if not caller.node), len(callers))
    for at, caller in enumerate(callers[first:], first):
        if caller.node:
            real = {y: caller.values[id(y)] for y in caller.node.input_tensors}
            for y in [y for y in real if real[y] is x] or real:
                if _mask_in_graph(y, callers[at:]) is not None:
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


def forget_found_masks(layer: keras.Layer) -> bool:
    """Give the layer only what Keras delivers. Returns whether it had found more."""
    makers = (graph.maker(x) for call in graph.calls_of(layer) for x in call.input_tensors)
    masks = [x for x in makers if isinstance(x, graph.FoundMask) and x.active]
    for mask in masks:
        mask.active = False
    return bool(masks)


@backend.without_autograph
def with_found_masks(layer: keras.Layer, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    given = graph.by_name(layer, args, kwargs)
    lacking = _lacking(graph.parameters(type(layer).call), given) if layer.find_mask else {}
    if any(isinstance(given[name], keras.KerasTensor) for name in lacking):
        found = {name: _find_in_wiring(layer, given[name]) for name in lacking}
    elif lacking and (around := _callers_of(layer)):
        found = _find_in_call(layer, {name: given[name] for name in lacking}, around)
    else:
        return kwargs
    lost = {name: x for name, x in found.items() if isinstance(x, str)}
    masks = {lacking[name]: x for name, x in found.items() if not isinstance(x, str | None)}
    for name, cause in lost.items():
        if not (_is_harmless(name, given | masks, lost) or is_loading()):
            raise ValueError(
                f"Layer '{layer.name}' cannot tell which steps of `{name}` are padding: {cause} "
                f"Pass the mask to '{layer.name}' as `{lacking[name]}=`, or, if there is no "
                "padding, create it with `find_mask=False`."
            )
    return kwargs | masks


def _find_in_wiring(layer: keras.Layer, x: Tensor) -> Tensor | str | None:
    """The mask to give `layer` beside `x`, or why that is not known, or None if it needs none."""
    trail = trails.arriving(x) if isinstance(x, keras.KerasTensor) else None
    if not trail or not trail.dropped_at:
        return None
    if trail.unknown_at or trail.mask.ndim != x.ndim - 1:
        return _lost_at(trail.unknown_at or trail.dropped_at)
    mask, calls = graph.FoundMask()(trail.mask, graph.implicit_mask(x)), graph.calls_of(layer)
    # Keras's automatic names could clash with those in a loaded model, and users cannot set these.
    for operation in map(graph.maker, graph.leading_to(mask, lambda y: bool(graph.notes(y)))):
        if not isinstance(operation, keras.Layer | None):
            operation.name = f"{layer.name}_mask_{len(calls)}_{next(_numbers)}"
    return mask


def _find_in_call(layer: keras.Layer, tensors: dict[str, Tensor], around: list) -> dict[str, Any]:
    """The same for real tensors, by their names."""
    node, found, saw_masks = around[0].node, {}, False
    symbols = graph.arguments(node) if node and node.operation is layer else {}
    for name, x in tensors.items():
        symbol, delivered = symbols.get(name), graph.implicit_mask(x)
        in_graph = isinstance(symbol, keras.KerasTensor)
        mask = _mask_in_graph(symbol, around) if in_graph else None
        if mask is not None and mask is not delivered:
            found[name] = _lost_at(mask) if isinstance(mask, Place) else mask
        elif delivered is None and not layer._trusts_its_caller:
            # It may be that mask's sequence, or the same reversed, or another: never guess.
            for caller, shape in _padded_shapes(x, around):
                saw_masks = True
                if shape == tuple(x.shape)[:-1] and name not in found:
                    found[name] = (
                        f"it got no mask in the `call` of '{caller.name}', which has a padded "
                        "input of that size. `+`, `*` and functions of `keras.ops` drop masks. A "
                        "layer of your own gets the mask with `call(self, x, mask=None)`, and "
                        "passes it on if it sets `self.supports_masking = True`."
                    )
    if saw_masks and not found:  # These are other sequences, even if a later batch is as long.
        layer._trusts_its_caller = True
    return found


def _lost_at(place: Place) -> str:
    advice = trails.how_to_keep_mask(place.operation)
    return f"the mask is lost at {place}, and cannot be worked out. {advice}".strip()


def _is_harmless(name: str, given: dict[str, Any], lost: dict[str, str]) -> bool:
    """Padded queries change no real step, and keys and values have the same steps."""
    if name == "query":
        return not given.keys().isdisjoint({"value", "value_mask"})
    other = {"key": "value", "value": "key"}.get(name)
    if other not in given or other in lost:
        return False
    return f"{other}_mask" in given or graph.implicit_mask(given[other]) is not None


def _lacking(names: tuple[str, ...], given: dict[str, Any]) -> dict[str, str]:
    """Each sequence or grid that was given no mask, with the argument that would take one."""
    lacking = {}
    for name, x in given.items():
        takers = ["mask"] * ((name,) == names[:1] and "value" not in given) + [f"{name}_mask"]
        takers = [taker for taker in takers if taker in names]
        if takers and (getattr(x, "ndim", 0) or 0) > 2 and given.keys().isdisjoint(takers):
            lacking[name] = takers[0]
    return lacking
