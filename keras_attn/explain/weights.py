"""The attention weights of any Keras model."""

import collections
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import keras
from keras import ops

from keras_attn.explain.batches import batches, joined, row_count, with_strings
from keras_attn.explain.foreign import KERAS_ATTENTION, can_be_asked, record_call
from keras_attn.explain.taps import tapped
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


def attention_weights(
    model: keras.Layer, inputs: Any, batch_size: int | None = None
) -> dict[str, Any]:
    """Run the model in inference, and return the weights of its attention layers.

    It reads this library's layers, Keras's, keras-hub's, and any other whose call takes
    `return_attention_scores`. A warning names the attention layers that it could not read.

    Only the outermost layers have entries: a `TransformerBlock` has one, and the attention inside
    it has none. Models, stacks and your own layers that hold ours are looked into.

    A layer from another library runs twice, because asking Keras's multi-head layers for weights
    changes their output at padded steps. Threads may call this at once. If a layer lies inside a
    `tf.function`, the batch runs again with `tf.config.run_functions_eagerly` on, which slows other
    threads meanwhile.

    Args:
        model: Any Keras model or layer. It is left as it was, but is built if it never was.
        inputs: Arrays, as the model's call takes them, or a dataset, as `predict` takes it.
        batch_size: Run this many rows of the arrays at a time. None runs them all at once.

    Returns:
        An entry for each use of an outermost attention layer, in the order of the calls. A key is
        the names that lead from `model` to the layer, joined by "/"; later uses add ":1", ":2".
        A value is what `return_attention_scores` gives, in NumPy arrays. Batches of different
        lengths are padded with zeros at the end.

    Example:
        >>> embedding = keras.layers.Embedding(100, 8, mask_zero=True)
        >>> model = keras.Sequential([embedding, keras_attn.AttentionPooling(name="pool")])
        >>> keras_attn.attention_weights(model, np.array([[7, 9, 0]]))["pool"].shape
        (1, 3)
    """
    parts, counts = [], []
    for one in passes(model, with_strings(model, inputs), batch_size):
        parts.append(one.weights)
        counts.append(row_count(one.inputs))
    return joined(parts, counts)


def passes(
    model: keras.Layer, inputs: Any, batch_size: int | None, required: bool = True
) -> Iterator[Pass]:
    """A pass for each batch, and after the last a warning of the layers that none could read."""
    check_model(model)
    heard: set[keras.Layer] = set()
    for batch in batches(inputs, batch_size):
        one = read(model, batch, required)
        heard |= {use.layer for use in one.uses.values()}
        yield one
    if unread := _described(_lineages(model), heard):
        warnings.warn(f"These attention layers could not be read: {unread}", stacklevel=3)


def check_model(model: Any) -> None:
    """Refuse what is no Keras layer."""
    if not isinstance(model, keras.Layer):
        raise ValueError(
            "`model` must be a Keras model or layer. For a file, call `keras.saving.load_model` "
            f"first. Received: a {type(model).__name__}"
        )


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
    with tapped(foreign, record_call):
        outputs, record = listen(model, inputs)
        silent = _unheard(lineages, {use.layer for use in record})
        if any(is_ours(layer) or layer in foreign for layer in silent):
            with backend.functions_run_eagerly():  # A `tf.function` may have hidden them.
                outputs, record = listen(model, inputs)
    if required and not record:
        unread = _described(lineages, set())
        raise ValueError(
            f"No attention layer in '{model.name}' could be read: {unread}"
            if unread
            else f"No attention layer ran in '{model.name}'. A layer is read if its call takes "
            "`return_attention_scores`, as this library's and Keras's do."
        )
    record = [
        use._replace(weights=keras.tree.map_structure(ops.convert_to_numpy, use.weights))
        for use in record
    ]
    return Pass(model, inputs, outputs, _by_key(record, lineages))


def listen(model: keras.Layer, inputs: Any) -> tuple[Any, Record]:
    """The outputs in inference, and the uses of our layers and of those that are tapped."""
    record: Record = []
    # The scope discards what a call would change, such as a stateful RNN's state.
    with keras.StatelessScope(), recording(record):
        return model(inputs, training=False), record


def _by_key(record: Record, lineages: _Lineages) -> dict[str, Use]:
    keys = numbered(_path(use.layer, lineages) for use in record)
    return dict(zip(keys, record, strict=True))


def _path(layer: keras.Layer, lineages: _Lineages) -> str:
    return "/".join(step.name for step in lineages.get(layer, ())[1:]) or layer.name


def _lineages(model: keras.Layer) -> _Lineages:
    """The shortest way to each layer that is not inside one of our attention layers."""
    lineages: _Lineages = {model: (model,)}
    waiting = collections.deque([model])
    while waiting:
        parent = waiting.popleft()
        for child in [] if is_ours(parent) else sublayers(parent):
            if child not in lineages:
                lineages[child] = (*lineages[parent], child)
                waiting.append(child)
    return lineages


def is_ours(layer: keras.Layer) -> bool:
    """Whether the layer records its own weights."""
    ours = isinstance(layer, MaskedLayer) and not layer.lists_sublayers
    return ours and gives_weights(layer.call)


def _foreign(lineages: _Lineages) -> list[keras.Layer]:
    """The other layers to ask. We look through one that holds ours, and through a whole model."""
    ours = {
        step for layer in lineages if isinstance(layer, MaskedLayer) for step in lineages[layer]
    }
    asked = [layer for layer in lineages if layer not in ours and can_be_asked(layer)]
    holders = _holders(asked, lineages)
    return [x for x in asked if not (isinstance(x, keras.Model) and x in holders)]


def _holders(layers: list[keras.Layer], lineages: _Lineages) -> set[keras.Layer]:
    return {step for layer in layers for step in lineages[layer][:-1]}


def _unheard(lineages: _Lineages, heard: set[keras.Layer]) -> list[keras.Layer]:
    """The innermost attention layers that were not heard, by themselves or as part of another."""
    known = [layer for layer in lineages if layer in heard or _seems_to_attend(layer)]
    holders = _holders(known, lineages)
    return [x for x in known if x not in holders and heard.isdisjoint(lineages[x])]


def _seems_to_attend(layer: keras.Layer) -> bool:
    named = _NAMED_FOR_ATTENTION.search(type(layer).__name__)
    return bool(named) or isinstance(layer, KERAS_ATTENTION) or gives_weights(layer.call)


def _described(lineages: _Lineages, heard: set[keras.Layer]) -> str:
    """The unheard layers by name, with the cause; or nothing."""
    causes = collections.defaultdict(list)
    for layer in _unheard(lineages, heard):
        cause = (
            "not called, or gave no weights when asked"
            if can_be_asked(layer)
            else "the call must take `return_attention_scores`, and then return (output, weights)"
        )
        causes[cause].append(f"'{_path(layer, lineages)}' ({type(layer).__name__})")
    return " ".join(f"{', '.join(names)}: {cause}." for cause, names in causes.items())
