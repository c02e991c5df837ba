"""Looking for the masks that Keras did not deliver to a layer."""

import itertools
from typing import Any

import keras

from keras_attn.layers.core.lost_masks import callers, graph, trails
from keras_attn.layers.core.lost_masks.trails import Place
from keras_attn.ops import backend
from keras_attn.ops.tensors import Tensor

_numbers = itertools.count()


def forget_found_masks(layer: keras.Layer) -> bool:
    """Give the layer only what Keras delivers. Returns whether it had found more."""
    makers = (graph.maker(x) for call in graph.calls_of(layer) for x in call.input_tensors)
    masks = [x for x in makers if isinstance(x, graph.FoundMask) and x.active]
    for mask in masks:
        mask.active = False
    return bool(masks)


@backend.without_autograph
def with_found_masks(layer: keras.Layer, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a call, with the masks that it lacks."""
    given = graph.by_name(layer, args, kwargs)
    lacking = _lacking(graph.parameters(type(layer).call), given) if layer.find_mask else {}
    if any(isinstance(given[name], keras.KerasTensor) for name in lacking):
        found = {name: _find_in_wiring(layer, given[name]) for name in lacking}
    elif lacking and (around := callers.callers_of(layer)):
        found = _find_in_call(layer, {name: given[name] for name in lacking}, around)
    else:
        return kwargs
    lost = {name: x for name, x in found.items() if isinstance(x, str)}
    masks = {lacking[name]: x for name, x in found.items() if not isinstance(x, str | None)}
    for name, cause in lost.items():
        if not (_is_harmless(name, given | masks, lost) or callers.is_loading()):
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
        mask = callers.mask_in_graph(symbol, around) if in_graph else None
        if mask is not None and mask is not delivered:
            found[name] = _lost_at(mask) if isinstance(mask, Place) else mask
        elif delivered is None and not layer._trusts_its_caller:
            # It may be that mask's sequence, or the same reversed, or another: never guess.
            for caller, shape in callers.padded_shapes(x, around):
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
