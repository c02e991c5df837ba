import collections
import functools
import operator
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_attn.explain.batches import batches, joined
from keras_attn.explain.taps import KERAS_ATTENTION, can_be_asked, record_call, tapped
from keras_attn.layers.core.base import MaskedLayer
from keras_attn.layers.core.recording import Record, Use, gives_weights, recording
from keras_attn.layers.core.sublayers import numbered, sublayers
from keras_attn.ops import backend

_NAMED_FOR_ATTENTION = re.compile("attention(?!.*(mask|bias))", re.IGNORECASE)

_Lineages: TypeAlias = dict[keras.Layer, tuple[keras.Layer, ...]]
"""For each layer, those that lead to it: the model first, and itself last."""


class Pass(NamedTuple):
    """One batch through a model. `uses` has the keys of `attention_weights`, and NumPy weights."""

    model: keras.Layer
    inputs: Any
    outputs: Any
    uses: dict[str, Use]

    @property
    def weights(self) -> dict[str, Any]:
        return {key: use.weights for key, use in self.uses.items()}

    @property
    def rows(self) -> int:
        return next((len(x) for x in keras.tree.flatten(self.inputs) if getattr(x, "shape", ())), 1)


def attention_weights(
    model: keras.Layer, inputs: Any, batch_size: int | None = None
) -> dict[str, Any]:
    """Run the model in inference, and return the weights of its outermost attention layers.

    A `TransformerBlock` has an entry, and the attention inside it has none. Models, stacks and your
    own layers that hold ours are looked into. A warning names the layers that could not be read.

    Threads may call this at once. A layer from another library runs twice. If one lies inside a
    `tf.function`, the batch runs again with `run_functions_eagerly` on, which slows other threads.

    Args:
        model: Any Keras model or layer. It is left as it was, but is built if it never was.
        inputs: Arrays, as the model's call takes them, or a dataset, as `predict` takes it.
        batch_size: Run this many rows of the arrays at a time. None runs them all at once.

    Returns:
        What `return_attention_scores` gives, in NumPy, for each use of a layer in the order of the
        calls. A key is the names that lead from `model` to the layer, joined by "/"; later uses add
        ":1", ":2". Batches of different lengths are padded with zeros at the end.

    Example:
        >>> embedding = keras.layers.Embedding(100, 8, mask_zero=True)
        >>> model = keras.Sequential([embedding, keras_attn.AttentionPooling(name="pool")])
        >>> keras_attn.attention_weights(model, np.array([[7, 9, 0]]))["pool"].shape
        (1, 3)
    """
    parts = list(map(operator.attrgetter("weights", "rows"), passes(model, inputs, batch_size)))
    examples = {key: x for weights, _ in parts for key, x in weights.items()}

    def zeros(like: Any, rows: int) -> Any:  # For a use that a batch lacks.
        return keras.tree.map_structure(lambda x: np.zeros((rows, *x.shape[1:]), x.dtype), like)

    return {
        key: joined([weights.get(key, zeros(like, rows)) for weights, rows in parts])
        for key, like in examples.items()
    }


def passes(model: Any, inputs: Any, size: int | None, required: bool = True) -> Iterator[Pass]:
    """A pass for each batch, and after the last a warning of the layers that none could read."""
    heard: set[keras.Layer] = set()
    for batch in batches(model, inputs, size):
        one = read(model, batch, required)
        heard |= {use.layer for use in one.uses.values()}
        yield one
    if unread := _described(_lineages(model), heard):
        warnings.warn(f"These attention layers could not be read: {unread}", stacklevel=3)


def is_built(model: keras.Layer) -> bool:
    """Whether a call makes no new variable. A `TextVectorization` never marks its lookup built."""
    return all(x.built or isinstance(x, keras.layers.StringLookup) for x in _lineages(model))


def traced_weights(model: keras.Layer, *inputs: Any) -> tuple[Any, dict[str, Any]]:
    """The outputs of a built model inside a graph, and the weights of our layers as tensors."""
    record: Record = []
    with recording(record):
        outputs = model(*inputs, training=False)
    return outputs, {key: use.weights for key, use in _by_key(record, _lineages(model)).items()}


def read(model: keras.Layer, inputs: Any, required: bool = True) -> Pass:
    """Run one batch. If attention is `required`, a model without any is an error."""
    if not is_built(model):
        listen(model, inputs)  # New variables get their values only after such a pass.
    lineages = _lineages(model)
    foreign = _foreign(lineages)
    with tapped(foreign, functools.partial(record_call, False)):
        outputs, record = listen(model, inputs)
        if any(is_ours(x) or x in foreign for x in _unheard(lineages, {x.layer for x in record})):
            with backend.functions_run_eagerly():  # A `tf.function` may have hidden them.
                outputs, record = listen(model, inputs)
    if required and not record:
        raise ValueError(
            f"No attention layer in '{model.name}' could be read: "
            + (_described(lineages, set()) or "none has a call with `return_attention_scores`.")
        )
    in_numpy = functools.partial(keras.tree.map_structure, ops.convert_to_numpy)
    record = [use._replace(weights=in_numpy(use.weights)) for use in record]
    return Pass(model, inputs, outputs, _by_key(record, lineages))


def listen(model: keras.Layer, inputs: Any) -> tuple[Any, Record]:
    """The outputs in inference, and the uses of our layers and of those that are tapped."""
    record: Record = []
    # The scope discards what a call would change, such as a stateful RNN's state.
    with keras.StatelessScope(), recording(record):
        return model(inputs, training=False), record


def _by_key(record: Record, lineages: _Lineages) -> dict[str, Use]:
    return dict(zip(numbered(_path(use.layer, lineages) for use in record), record, strict=True))


def _path(layer: keras.Layer, lineages: _Lineages) -> str:
    return "/".join(step.name for step in lineages.get(layer, ())[1:]) or layer.name


def _lineages(model: keras.Layer) -> _Lineages:
    """The shortest way to each layer that is not inside one of our attention layers."""
    lineages: _Lineages = {model: (model,)}
    queue = [model]
    for parent in queue:
        children = [] if is_ours(parent) else [x for x in sublayers(parent) if x not in lineages]
        lineages |= {child: (*lineages[parent], child) for child in children}
        queue += children
    return lineages


def is_ours(layer: keras.Layer) -> bool:
    """Whether the layer records its own weights."""
    ours = isinstance(layer, MaskedLayer) and not layer.lists_sublayers
    return ours and gives_weights(layer.call)


def _foreign(lineages: _Lineages) -> list[keras.Layer]:
    """The other layers to ask. We look through one that holds ours, and through a whole model."""
    ours = {step for x in lineages if isinstance(x, MaskedLayer) for step in lineages[x]}
    asked = [layer for layer in lineages if layer not in ours and can_be_asked(layer)]
    holders = {step for layer in asked for step in lineages[layer][:-1]}
    return [x for x in asked if not (isinstance(x, keras.Model) and x in holders)]


def _unheard(lineages: _Lineages, heard: set[keras.Layer]) -> list[keras.Layer]:
    """The innermost attention layers that were not heard, by themselves or as part of another."""
    known = [layer for layer in lineages if layer in heard or _seems_to_attend(layer)]
    holders = {step for layer in known for step in lineages[layer][:-1]}
    return [x for x in known if x not in holders and heard.isdisjoint(lineages[x])]


def _seems_to_attend(layer: keras.Layer) -> bool:
    named = _NAMED_FOR_ATTENTION.search(type(layer).__name__)
    return bool(named) or isinstance(layer, KERAS_ATTENTION) or gives_weights(layer.call)


def _described(lineages: _Lineages, heard: set[keras.Layer]) -> str:
    causes = collections.defaultdict(list)
    for layer in _unheard(lineages, heard):
        cause = "not called, or gave no weights when asked"
        if not can_be_asked(layer):
            cause = "the call must take `return_attention_scores`, and return (output, weights)"
        causes[cause].append(f"'{_path(layer, lineages)}' ({type(layer).__name__})")
    return " ".join(f"{', '.join(names)}: {cause}." for cause, names in causes.items())
