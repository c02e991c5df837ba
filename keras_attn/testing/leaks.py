"""Running a model step by step, and following a wrong output back to where padding got in."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core.lost_masks import graph, trails
from keras_attn.layers.core.lost_masks.moves import keras_name
from keras_attn.layers.core.lost_masks.trails import Masked, Place
from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.sublayers import run_graph
from keras_attn.ops.tensors import Tensor, dtype_of

_NOWHERE = Place(None, "")
_BY_HAND = "Give the Keras layers after it the mask by hand, as `mask=`."
_POOL = "Pool with `keras_attn.AttentionPooling` or `GlobalAveragePooling1D`, which take the mask."
_POSITIONS = (
    "To add positions, use `keras_attn.PositionalEncoding()`, or `PositionalEncoding(learned=True, "
    "max_length=...)` for a table."
)
_TAKE_THE_MASK = (
    "It must take `mask` in its `call`, hand it to each sublayer that reads several steps, "
    "count positions in real steps, and set `self.supports_masking = True` to pass the mask on."
)
# By the name of the class, for those that read every step whatever mask they are given.
_BLIND = {
    r"\w*Conv\w*|(Max|Average)Pooling\dD": (
        "Its window reads the padded steps. Pad on the right, and use `padding='valid'` or "
        "'causal', or set the padded steps to zero before a convolution with a stride of 1."
    ),
    r"Flatten|Reshape": f"It turns padded steps into features. {_POOL}",
    r"GlobalMaxPooling\dD|Mean|Sum|Max|Min|Amax|Amin|Var|Std": f"It counts padding too. {_POOL}",
    r"GetItem": "It can land on padding. For an RNN's last state use `return_sequences=False`.",
}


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

    Stepping through a graph also lifts the fixed length of its `keras.Input`. `change` gives the
    tensor that takes the place of each result, and `variables` pairs some with other values.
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
            given = trails.trails_into(node, masked)
            lost = (x.dropped_at.under(prefix) for x in given.values() if x.dropped_at)
            dropped_at = (outside or next(lost, None)) if given else None
            if not (inner := graph.graph_of(operation)):
                step = Value(place=place, padded=bool(given), dropped_at=dropped_at)
                return self._run(step, *args, **kwargs)
            tensors = args[0] if args else kwargs["inputs"]
            masks = keras.tree.flatten(kwargs.get("mask"))
            for x, mask in zip(keras.tree.flatten(tensors), masks, strict=False):
                if mask is not None:
                    self._value(x).mask = mask
                    self._values[id(with_mask(x, mask))] = self._value(x)
            entering = trails.masked_entries(graph.entries(inner, node), given)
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


def find_leak(output: Value, is_wrong: Callable[[Value], bool]) -> str:
    path = [output]
    while wrong := [x for x in path[0].inputs if x.place.operation and is_wrong(x)]:
        path.insert(0, wrong[0])
    first, leak = path[0], path[0].place
    name, enters = keras_name(leak.operation), f"The padding first changes a result at {leak}."
    blind = next((cure for names, cure in _BLIND.items() if re.fullmatch(names, name)), "")

    # Left padding shifts positions where they are made, but the cure is where they are added.
    join = next((x for x in path[1:] if _is_joined(x) and x.padded), None)
    if join and not getattr(leak.operation, "weights", None) and not blind:
        return f"Padding shifts what is joined at {join.place}. {_POSITIONS}"
    if (lost := first.dropped_at) and not blind:
        cure = trails.how_to_keep_mask(lost.operation) or _BY_HAND
        if isinstance(lost.operation, trails.STRIPPERS):
            cure = f"It takes the mask off its inputs, so their other readers find none. {cure}"
        return f"The mask is lost at {lost}. {cure}\n{enters}"
    if first.padded:
        cure = blind or ("Use a layer that takes the mask." if name else _TAKE_THE_MASK)
        return f"The mask is lost at {leak}, or ignored there. {cure}"
    while first.inputs and first.inputs[0].inputs:  # Back to the step that read the model's input.
        first = first.inputs[0]
    if isinstance(first.place.operation, keras.layers.Embedding):
        return f"The mask is lost at {first.place}. Pad with 0 and set `mask_zero=True`.\n{enters}"
    return (
        f"{enters} No mask reaches it. Start with `Embedding(mask_zero=True)` or `Masking`, or "
        f"give it your mask input, as `mask=`. {blind}"
    ).strip()


def _is_joined(x: Value) -> bool:
    """Whether it comes from `+`, `Add`, `Concatenate` or their like."""
    is_merge = ".merging." in type(x.place.operation).__module__
    return is_merge or (len(x.inputs) > 1 and not isinstance(x.place.operation, keras.Layer))
