"""A model as a function of one gate for each id or number of its inputs.

A gate of 1 gives the input, and one of 0 its baseline. An id's gate acts on its embeddings, so
the masks stay as they are. Every way of attributing is then a question about this one function.
"""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_attn.explain.batches import check_rows, is_float, is_text, string_layers
from keras_attn.explain.taps import tapped
from keras_attn.explain.weights import check_model, is_built
from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.sublayers import all_layers
from keras_attn.ops import backend
from keras_attn.ops.tensors import Tensor

_BATCH_NUMBERS, _MOST_ROWS = 2**20, 2048  # Of the inputs and their embeddings, in one batch.
_LEAST_WIDTH = 32  # A step costs at least this many, since the model will widen it.
_STRINGS = (
    "Strings must go unchanged into a `TextVectorization` or a `StringLookup` of the model. Move "
    "any cleaning into its `standardize`, or explain the part of the model that follows it."
)


class Input(NamedTuple):
    """One array of the inputs.

    Attributes:
        values: Ids or numbers. For strings, what their `lookup` layer makes of them.
        free: False at what never changes: padding, markers, missing readings, and all of a mask.
        baseline: Shaped like the values. None for ids means the zero embedding.
        given: What the model is called with, if that is not the values: strings.
        mask: A tensor's implicit mask.
        padding: The id that pads.
    """

    values: np.ndarray
    free: np.ndarray
    baseline: np.ndarray | None = None
    embedded: bool = False
    lookup: keras.Layer | None = None
    given: np.ndarray | None = None
    mask: np.ndarray | None = None
    padding: int = 0


class _Reader(NamedTuple):
    """One use of an embedding: the input and, for one row, the place of each id; or -1."""

    number: int
    places: np.ndarray


@dataclasses.dataclass(frozen=True)
class Gated:
    """A model, and the inputs that it is to be explained on.

    Attributes:
        structure: That of the caller's inputs, with 0 for each array.
        readers: By an embedding and the number of its use.
        batch_size: How many rows run at a time.
        fixed: Whether the model takes no other number of rows.
    """

    model: keras.Layer
    structure: Any
    inputs: list[Input]
    batch_size: int
    fixed: bool = False
    readers: dict[tuple, _Reader] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, inputs: Any, baseline: Any = None, batch_size: Any = None) -> Self:
        """Find out which inputs are ids, which embeddings read them, and what is padding."""
        check_model(model)
        found, batch_size = as_inputs(model, inputs), checks.optional_size("batch_size", batch_size)
        fixed = next((x.shape[0] for x in _declared(model)), None)
        size = sum(map(_cost, found))
        structure = keras.tree.map_structure(lambda _: 0, inputs)
        gated = cls(model, structure, found, fixed or _rows_for(4 * size), bool(fixed))
        readers, embedded_size = _readers(gated) if len(gated) else ({}, 0)
        baselines = _baselines(baseline, structure)
        found = [_settled(model, n, found, readers, x) for n, x in enumerate(baselines)]
        batch_size = fixed or batch_size or _rows_for(max(size, embedded_size))
        return cls(model, structure, found, batch_size, bool(fixed), readers)

    def __len__(self) -> int:
        return len(self.inputs[0].values)

    def take(self, rows: Any) -> Self:
        """Of these rows, which may repeat."""
        taken = ((x[rows] if isinstance(x, np.ndarray) else x for x in one) for one in self.inputs)
        return dataclasses.replace(self, inputs=[Input(*one) for one in taken])  # type: ignore[arg-type]

    def batches(self, count: int) -> Iterator[tuple[np.ndarray, int]]:
        """The numbers up to `count`, a batch at a time, and how many of each are not filling."""
        for start in range(0, count, self.batch_size):
            numbers = np.arange(start, min(start + self.batch_size, count))
            size = self.batch_size if self.fixed else len(numbers)
            if backend.on("jax"):  # It compiles each op anew for each shape.
                size = min(max(2 ** (size - 1).bit_length(), 32), self.batch_size)
            yield np.resize(numbers, size), len(numbers)

    def as_given(self) -> Any:
        """The inputs, as the model takes them."""
        given = [_as_tensor(x, x.values if x.given is None else x.given) for x in self.inputs]
        return keras.tree.pack_sequence_as(self.structure, given)

    def __call__(self, gates: list[Tensor] | None = None, hear: Callable | None = None) -> Any:
        """The model's outputs. `hear` gets each use of an embedding, its ids and its vectors."""
        values = [x.values for x in self.inputs]
        if gates is not None:
            values = list(map(_between, self.inputs, gates))
        pairs = list(zip(self.inputs, values, strict=True))
        fed = [_as_tensor(x, value if x.given is None else x.given) for x, value in pairs]
        uses: collections.Counter[keras.Layer] = collections.Counter()

        def look_up(layer: keras.Layer, call: Callable, strings: Tensor) -> Tensor:
            for one, value in pairs:
                if one.lookup is layer and _same_text(one.given, strings):
                    return ops.convert_to_tensor(value)
            raise ValueError(_STRINGS)

        def embed(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tensor:
            vectors, ids = call(*args, **kwargs), next(iter([*args, *kwargs.values()]))
            use, uses[layer] = (layer, uses[layer]), uses[layer] + 1
            if hear and tuple(vectors.shape[:-1]) == tuple(getattr(ids, "shape", [None])):
                hear(use, ids, vectors)
            if gates is None or use not in self.readers:
                return vectors
            number, places = self.readers[use]
            one = self.inputs[number]

            def at_ids(x: Tensor) -> Tensor:
                flat = ops.reshape(x, (len(self), -1))
                return ops.reshape(ops.take(flat, np.maximum(places, 0), axis=1), ids.shape)

            shut = ops.where(np.resize(places >= 0, tuple(ids.shape)), 1 - at_ids(gates[number]), 0)
            base = 0 if one.baseline is None else call(ops.cast(at_ids(one.baseline), ids.dtype))
            return vectors - ops.cast(shut, vectors.dtype)[..., None] * (vectors - base)

        lookups = list({x.lookup for x in self.inputs} - {None})
        with (
            backend.functions_run_eagerly(),  # A graph would hide the taps, or keep them for good.
            tapped(embeddings(self.model), embed),
            tapped(lookups, look_up),
            keras.StatelessScope(),
        ):
            return self.model(keras.tree.pack_sequence_as(self.structure, fed), training=False)


def embeddings(model: keras.Layer) -> list[keras.Layer]:
    """Keras's, and the innermost others whose class is named as one."""

    def is_one(layer: keras.Layer) -> bool:
        is_named = type(layer).__name__.endswith("Embedding")
        return is_named or isinstance(layer, keras.layers.Embedding)

    return [x for x in all_layers(model) if is_one(x) and not any(map(is_one, all_layers(x)[1:]))]


def tokenizer_of(model: keras.Layer) -> Any:
    """That of a text model or a pretrained encoder of this library, at any depth; or None."""
    found = (getattr(layer, "tokenizer", None) for layer in all_layers(model))
    return next((x for x in found if hasattr(x, "spell")), None)


def as_inputs(model: keras.Layer, inputs: Any) -> list[Input]:
    """Each array in NumPy, and strings as the ids that the model makes of them."""
    leaves, heard = keras.tree.flatten(inputs), []
    check_rows(inputs)

    def hear(layer: keras.Layer, call: Callable, strings: Tensor) -> Tensor:
        heard.append((layer, strings))
        return call(strings)

    rows = slice(next((x.shape[0] for x in _declared(model)), None) or 2)
    lookups = string_layers(model)
    if not is_built(model) or lookups[1:]:
        with tapped(lookups, hear), keras.StatelessScope():
            model(keras.tree.map_structure(lambda x: x[rows], inputs), training=False)

    def converted(x: Any) -> Input:
        mask = mask_of(x) if ops.is_tensor(x) and not is_text(x) else None
        values, lookup, strings = x, None, None
        if is_text(x):
            strings = np.asarray(x)
            own = (layer for layer, given in heard if _same_text(strings[rows], given))
            if (lookup := next(own, next(iter(lookups), None))) is None:
                raise ValueError(_STRINGS)
            gives_ids = lookup.get_config()["output_mode"] == "int"
            values = ops.cast(lookup(x), "int32" if gives_ids else "float32")
        values = ops.convert_to_numpy(values)
        mask = None if mask is None else ops.convert_to_numpy(mask)
        return Input(values, np.ones(values.shape, bool), None, False, lookup, strings, mask)

    return list(map(converted, leaves))


def _declared(model: keras.Layer) -> list[Any]:
    """The symbolic inputs of a model that was given an `Input` which fixes the batch's size."""
    stateful = any(getattr(layer, "stateful", False) for layer in all_layers(model))
    is_inferred = isinstance(model, keras.Sequential) and not stateful  # From its first batch.
    return [] if is_inferred else getattr(model, "inputs", None) or []


def _cost(one: Input) -> int:
    shape = one.values.shape[1:]
    steps = math.prod(shape if len(shape) < 2 else shape[:1])
    return max(2 * math.prod(shape), _LEAST_WIDTH * steps)


def _rows_for(numbers: Any) -> int:
    return int(np.clip(_BATCH_NUMBERS // max(numbers, 1), 1, _MOST_ROWS))


def _same_text(strings: Any, tensor: Tensor) -> bool:
    return np.array_equal(np.ravel(strings), np.ravel(tensor))


def _as_tensor(one: Input, x: Any) -> Tensor:
    if one.given is not None:
        return ops.convert_to_tensor(x, "string")
    return with_mask(ops.convert_to_tensor(x), one.mask)


def _between(one: Input, gate: Tensor) -> Tensor:
    if one.embedded or one.baseline is None:
        return one.values
    if not is_float(one.values):
        return ops.where(gate > 0.5, one.values, one.baseline)
    return ops.add(
        one.baseline, ops.multiply(gate, np.where(one.free, one.values - one.baseline, 0))
    )


def _readers(gated: Gated) -> tuple[dict[tuple, _Reader], int]:
    """Which id each embedding reads where, and how many numbers they make of a row.

    The model may slice, reshape or renumber its ids first. So it is shown rows of two ids, which
    down each column spell that place's number in binary, and then the complement of that.
    """
    numbers = [n for n, x in enumerate(gated.inputs) if _is_whole(x.values)]
    if not (numbers and embeddings(gated.model)):
        return {}, 0
    starts = np.cumsum([0, *(gated.inputs[n].values[0].size for n in numbers)])
    powers = 2 ** np.arange(int(starts[-1]).bit_length())[:, None]
    bits = np.arange(1, starts[-1] + 1) & powers > 0
    code = np.concatenate([np.zeros_like(bits[:1]), bits, ~bits])
    probe = gated.take(np.zeros(len(code), int))
    for n, columns in zip(numbers, np.split(code, starts[1:-1], axis=1), strict=True):
        values, one = gated.inputs[n].values, probe.inputs[n]
        ids, counts = np.unique(values[values != 0], return_counts=True)
        first, second, *_ = [*ids[np.argsort(-counts)], 0, 0]
        spelt = np.where(columns, second, first).astype(values.dtype)
        probe.inputs[n] = one._replace(values=spelt.reshape(one.values.shape))

    heard, sizes = collections.defaultdict(list), {}
    rows = gated.batch_size if gated.fixed else min(gated.batch_size, len(code))

    def hear(use: tuple, ids: Tensor, vectors: Tensor) -> None:
        if (ids := ops.convert_to_numpy(ids)).size % rows == 0:
            heard[use].append(ids.reshape(rows, -1))
            sizes[use] = ids.size // rows * vectors.shape[-1]

    for start in range(0, len(code), rows):
        probe.take(np.arange(start, start + rows) % len(code))(hear=hear)
    readers = {}
    for use, parts in heard.items():
        seen = np.concatenate(parts)[: len(code)]
        ones, zeros = np.split(seen[1:] != seen[0], 2)
        places = (ones * powers).sum(axis=0) - 1
        is_read = (ones != zeros).all(axis=0) & (places < starts[-1])
        owners = np.unique(np.searchsorted(starts, places[is_read], side="right") - 1)
        if len(owners) == 1 and not (ones | zeros)[:, ~is_read].any():
            places = np.where(is_read, places - starts[owners[0]], -1)
            readers[use] = _Reader(numbers[owners[0]], places)
    return readers, sum(sizes[use] for use in readers)


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "iu" or (is_float(values) and bool((values % 1 == 0).all()))


def _baselines(baseline: Any, structure: Any) -> list[Any]:
    if len(keras.tree.flatten(structure)) == 1 and not isinstance(baseline, dict):
        return [baseline]
    if baseline is None:
        return [None] * len(keras.tree.flatten(structure))
    try:
        paths = (path for path, _ in keras.tree.flatten_with_path(structure))
        return [functools.reduce(operator.getitem, path, baseline) for path in paths]
    except (TypeError, LookupError) as error:
        raise ValueError(
            "For several inputs, `baseline` must be a list or dict like `inputs`, with None where "
            f"the default will do. Received: {baseline!r:.80}"
        ) from error


def _settled(
    model: keras.Layer, number: int, inputs: list[Input], readers: dict, baseline: Any
) -> Input:
    """The input, with its baseline and with what may change."""
    one = inputs[number]
    values, layers = one.values, [use[0] for use, x in readers.items() if x.number == number]
    if baseline is not None:
        baseline = ops.convert_to_numpy(baseline)
        if not checks.fits(values.shape[values.ndim - baseline.ndim :], _open(baseline.shape)):
            raise ValueError(
                f"`baseline` must broadcast to the input's shape, {values.shape}. "
                f"Received: shape {baseline.shape}"
            )
        baseline = np.broadcast_to(baseline, values.shape)
    if layers:
        free = (values != 0) | (not any(getattr(x, "mask_zero", False) for x in layers))
        if tokenizer := tokenizer_of(model):
            one = one._replace(padding=getattr(tokenizer, "pad_id", 0))
            free = (values != one.padding) & ~ops.convert_to_numpy(
                tokenizer.frame.is_marker(values)
            )
        return one._replace(free=free, baseline=baseline, embedded=True)
    is_padding = not values.any() and _is_whole(values) and embeddings(model) and not readers
    if values.dtype == bool or is_padding or _is_mask(one, inputs):
        return one._replace(free=~one.free)
    if values.dtype.kind in "iu" and values.ndim < 3 and not _takes_floats(model, number):
        return one._replace(
            baseline=0 * values if baseline is None else baseline.astype(values.dtype)
        )

    values = values.astype("float32")
    free = np.isfinite(values)
    if one.mask is not None:
        free &= np.expand_dims(one.mask, tuple(range(one.mask.ndim, values.ndim)))
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Masking) and values.ndim > 2:
            free &= (values != layer.mask_value).any(axis=-1, keepdims=True)
    if baseline is None and one.lookup is not None:
        baseline = 0  # Counts of words.
    elif baseline is None:
        axes = tuple(range(max(values.ndim - 1, 1)))
        baseline = np.sum(values, axes, "float64", where=free) / np.maximum(free.sum(axes), 1)
    baseline = np.where(free, baseline, values).astype("float32")
    return one._replace(values=values, free=free, baseline=baseline)


def _open(shape: tuple[int, ...]) -> tuple:
    return tuple(None if size == 1 else size for size in shape)


def _takes_floats(model: keras.Layer, number: int) -> bool:
    declared = getattr(model, "inputs", None) or []
    return number < len(declared) and is_float(declared[number])


def _is_mask(one: Input, inputs: list[Input]) -> bool:
    """Zeros and ones along the steps of ids, or of an input that has more axes."""
    shape = one.values.shape
    others = (x.values for x in inputs if x is not one and x.values.shape[: len(shape)] == shape)
    has_steps = any(x.ndim > len(shape) or _is_whole(x) for x in others)
    return shape[1:] > (1,) and has_steps and bool(np.isin(one.values, (0, 1)).all())
