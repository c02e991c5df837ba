"""The part of every layer that looks for a mask which Keras did not deliver."""

import warnings
from typing import Any, NamedTuple, Self

import keras

from keras_attn.layers.core import checks
from keras_attn.layers.core.lost_masks import callers, graph, trails
from keras_attn.layers.core.lost_masks.callers import Caller
from keras_attn.layers.core.lost_masks.found import found_masks, wire
from keras_attn.layers.core.lost_masks.trails import Place
from keras_attn.layers.core.owner import SublayerOwner
from keras_attn.ops import backend
from keras_attn.ops.tensors import Tensor

_MARK = "find_mask"  # Saved beside the variables of a graph's layer that looks for its masks.


class _Loss(NamedTuple):
    cause: str
    advice: str


class MaskFinder(SublayerOwner):
    """A layer that finds the padding mask of its inputs.

    Args:
        find_mask: Look for a mask that an earlier step dropped, and raise an error if it cannot
            be worked out. Pass False if the inputs have no padding.
    """

    def __init__(self, *, find_mask: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.find_mask = checks.flag("find_mask", find_mask)
        self._trusts_its_caller = False
        # When a user's constructor makes the layer, only the saved weights can tell an old file.
        self._awaits_its_file = callers.is_loading()

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "find_mask": self.find_mask}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = super().from_config({key: x for key, x in config.items() if key != "find_mask"})
        # A file without the key holds weights that were trained on the masks that Keras delivered.
        layer.find_mask, layer._awaits_its_file = config.get("find_mask", False), False
        return layer

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.find_mask and graph.calls_of(self):
            store[_MARK] = keras.ops.ones((), "int8")

    def load_own_variables(self, store: Any) -> None:
        names = list(store.keys())
        super().load_own_variables({x: store[x] for x in names if x != _MARK})
        self._trusts_its_caller = True  # The weights may have been trained without the mask.
        if _MARK not in names and graph.calls_of(self):
            masks = [mask for mask in found_masks(self) if mask.active]
            self.find_mask = False
            for mask in masks:
                mask.active = False
            if masks and not self._awaits_its_file:
                warnings.warn(
                    f"These weights were saved while layer '{self.name}' did not find the mask "
                    "that an earlier step drops. So that they compute what they did, it no longer "
                    "looks; compile again if the model has run. To use them with the mask, copy "
                    "them into a new model with `set_weights`.",
                    stacklevel=2,
                )
        self._awaits_its_file = False

    @backend.without_autograph
    def _with_found_masks(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments of a call, with the masks that it lacks."""
        given = graph.by_name(self, args, kwargs)
        lacking = _lacking(graph.parameters(self), given) if self.find_mask else {}
        if any(isinstance(given[name], keras.KerasTensor) for name in lacking):
            found = {name: self._find_in_wiring(given[name]) for name in lacking}
        elif lacking and (around := callers.callers_of(self)):
            found = self._find_in_call({name: given[name] for name in lacking}, around)
        else:
            return kwargs
        lost = {name: x for name, x in found.items() if isinstance(x, _Loss)}
        masks = {lacking[name]: x for name, x in found.items() if not isinstance(x, _Loss | None)}
        for name, loss in lost.items():
            if not (_is_harmless(name, given | masks, lost) or callers.is_loading()):
                raise ValueError(
                    f"Layer '{self.name}' cannot tell which steps of `{name}` are padding: "
                    f"{loss.cause}. Pass the mask to '{self.name}' as `{lacking[name]}=`, or, if "
                    f"there is no padding, create it with `find_mask=False`. {loss.advice}".strip()
                )
        return kwargs | masks

    def _find_in_wiring(self, x: Tensor) -> Tensor | _Loss | None:
        trail = trails.arriving(x) if isinstance(x, keras.KerasTensor) else None
        if not trail or not trail.dropped_at:
            return None
        if trail.unknown_at or trail.mask.ndim != x.ndim - 1:
            return _loss_at(trail.unknown_at or trail.dropped_at)
        return wire(trail.mask, x, self)

    def _find_in_call(self, tensors: dict[str, Tensor], around: list[Caller]) -> dict[str, Any]:
        node, found, saw_masks = around[0].node, {}, False
        symbols = graph.arguments(node) if node and node.operation is self else {}
        for name, x in tensors.items():
            symbol, delivered = symbols.get(name), graph.implicit_mask(x)
            in_graph = isinstance(symbol, keras.KerasTensor)
            mask = callers.mask_in_graph(symbol, around) if in_graph else None
            if mask is not None and mask is not delivered:
                found[name] = _loss_at(mask) if isinstance(mask, Place) else mask
            elif delivered is None and not self._trusts_its_caller:
                # It may be that mask's sequence, or the same reversed, or another: never guess.
                for layer, shape in callers.padded_shapes(x, around):
                    saw_masks = True
                    if shape == tuple(x.shape)[:-1]:
                        found.setdefault(name, _loss_in(layer))
        if saw_masks and not found:  # These are other sequences, even if a later batch is as long.
            self._trusts_its_caller = True
        return found


def _loss_at(place: Place) -> _Loss:
    cause = f"the mask is lost at {place}, and cannot be worked out"
    return _Loss(cause, trails.how_to_keep_mask(place.operation))


def _loss_in(layer: keras.Layer) -> _Loss:
    return _Loss(
        f"it got no mask in the `call` of '{layer.name}', which has a padded input of that size",
        "`+`, `*` and functions of `keras.ops` drop masks. A layer of your own gets the mask with "
        "`call(self, x, mask=None)`, and passes it on if it sets `self.supports_masking = True`.",
    )


def _is_harmless(name: str, given: dict[str, Any], lost: dict[str, _Loss]) -> bool:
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
