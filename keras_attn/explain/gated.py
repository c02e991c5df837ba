"""A model as a function of one gate for each id or number of its inputs.

A gate of 1 gives the input, and one of 0 its baseline. An id's gate acts on its embeddings, so
the masks stay as they are. Gates and scores are flat: `(rows, all the inputs' numbers)`.
"""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_attn.explain import batches
from keras_attn.explain.batches import is_float
from keras_attn.explain.taps import embeddings, tapped
from keras_attn.explain.weights import is_built, listen
from keras_attn.layers.core.lost_masks.graph import implicit_mask
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.sublayers import all_layers
from keras_attn.ops import backend
from keras_attn.ops.tensors import Tensor

_BATCH_NUMBERS, _MOST_ROWS = 2**20, 2048  # Of the inputs and their embeddings, in one batch.
_LEAST_WIDTH = 32  # A step costs at least this many, since the model will widen it.
_NO_ID = -1  # As a baseline, the zero embedding.
_STRINGS = (
    "Strings must go unchanged into a `TextVectorization` or a `StringLookup` of the model. Move "
    "any cleaning into its `standardize`, or explain the part of the model that follows it."
)


class Input(NamedTuple):
    title: str
    values: np.ndarray  # Ids or numbers. For strings, what their `lookup` layer makes of them.
    free: np.ndarray  # False at what never changes: padding, markers, gaps, and all of a mask.
    baseline: np.ndarray
    strings: np.ndarray | None
    lookup: keras.Layer | None
    mask: np.ndarray | None  # A tensor's implicit one.
    ids: np.ndarray  # True at what an embedding reads. A table may hold both ids and numbers.
    padding: int | None = None  # The id that pads, if the values are a sequence of ids.
    scores: Any = None  # These two are filled in for a page.
    names: Any = None

    @property
    def real(self) -> np.ndarray:
        """`(rows, ids or steps)`, and False at padding."""
        if self.padding is not None:
            return flat([self.values]) != self.padding
        return flat([self.free.max(axis=tuple(range(2, self.free.ndim)), initial=False)])

    def fed(self, values: Any) -> Tensor:
        if self.lookup:
            return ops.convert_to_tensor(self.strings, "string")
        return with_mask(ops.convert_to_tensor(values), self.mask)


@dataclasses.dataclass(frozen=True)
class Gated:
    model: keras.Layer
    structure: Any  # That of the caller's inputs.
    inputs: list[Input]
    batch_size: int
    readers: dict[tuple, np.ndarray]  # For each use of an embedding, each id's gate or -1.

    @classmethod
    def of(cls, model: Any, inputs: Any, baseline: Any = None, batch_size: Any = None) -> Self:
        """Find out which inputs are ids, which embeddings read them, and what is padding."""
        if not batches.check_rows(inputs):
            raise ValueError("`inputs` has no rows.")
        found, structure = as_inputs(model, inputs), keras.tree.map_structure(lambda _: 0, inputs)
        shapes = [x.values.shape[1:] or (1,) for x in found]
        size = sum(max(2 * math.prod(shape), _LEAST_WIDTH * shape[0]) for shape in shapes)
        batch_size = _fixed_rows(model) or batch_size
        gated = cls(model, structure, found, batch_size or _rows_for(4 * size), {})
        readers = _readers(gated)
        embedded = sum(getattr(use[0], "output_dim", 0) * x.size for use, x in readers.items())
        found = [_settled(gated, n, readers, x) for n, x in enumerate(_each(baseline, structure))]
        return cls(model, structure, found, batch_size or _rows_for(max(size, embedded)), readers)

    def __len__(self) -> int:
        return len(self.inputs[0].values)

    @functools.cached_property
    def free(self) -> np.ndarray:
        return flat(x.free for x in self.inputs)

    @property
    def spans(self) -> list[slice]:
        """Where each input's gates lie."""
        ends = itertools.accumulate((x.values[0].size for x in self.inputs), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def split(self, scores: np.ndarray) -> list[np.ndarray]:
        pairs = zip(self.spans, self.inputs, strict=True)
        return [scores[:, span].reshape(x.values.shape) for span, x in pairs]

    def take(self, rows: Any) -> Self:
        """Of these rows, which may repeat."""
        taken = ((x[rows] if isinstance(x, np.ndarray) else x for x in one) for one in self.inputs)
        return dataclasses.replace(self, inputs=list(map(Input._make, taken)))

    def only(self, kept: list[bool]) -> Self:
        """With the other inputs held as they are."""
        inputs = [x._replace(free=x.free & keep) for x, keep in zip(self.inputs, kept, strict=True)]
        return dataclasses.replace(self, inputs=inputs)

    def in_batches(self, count: int, function: Callable[[np.ndarray], Any]) -> Any:
        """The arrays that `function(numbers)` gives, for all the numbers up to `count`."""
        parts = []
        for numbers in np.split(np.arange(count), range(self.batch_size, count, self.batch_size)):
            size = _fixed_rows(self.model) or len(numbers)
            if backend.on("jax"):  # It compiles each op anew for each shape.
                size = min(max(2 ** (size - 1).bit_length(), 32), self.batch_size)
            found = function(np.resize(numbers, size))
            parts.append(keras.tree.map_structure(operator.itemgetter(slice(len(numbers))), found))
        return batches.joined(parts)

    def fed(self, values: list[Any]) -> Any:
        tensors = list(map(Input.fed, self.inputs, values))
        return keras.tree.pack_sequence_as(self.structure, tensors)

    def __call__(self, gates: Tensor | None = None, heard: dict | None = None) -> Any:
        """The model's outputs. The ids of each use of an embedding are put in `heard`."""
        values = [x.values for x in self.inputs]
        if gates is not None:
            values = [_between(x, gates, y) for x, y in zip(self.inputs, self.spans, strict=True)]
        uses: collections.Counter[keras.Layer] = collections.Counter()

        def look_up(layer: keras.Layer, call: Callable, strings: Tensor) -> Tensor:
            for one, value in zip(self.inputs, values, strict=True):
                if one.lookup is layer and _same_text(one.strings, strings):
                    return ops.convert_to_tensor(value)
            raise ValueError(_STRINGS)

        def embed(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tensor:
            ids = next(iter([*args, *kwargs.values()]))
            if heard is not None and args and ops.is_tensor(ids):
                args = ops.zeros_like(ids), *args[1:]  # Made-up ids may lie outside this table.
            vectors, use = call(*args, **kwargs), (layer, uses[layer])
            uses[layer] += 1
            if heard is not None and tuple(vectors.shape[:-1]) == tuple(getattr(ids, "shape", [0])):
                heard[use] = ops.convert_to_numpy(ids)
            if gates is None or (places := self.readers.get(use)) is None:
                return vectors
            shape, is_gated = tuple(ids.shape), places >= 0
            shut = ops.where(is_gated, 1 - ops.take(gates, places * is_gated, axis=1), 0)
            others = np.where(is_gated, flat(x.baseline for x in self.inputs)[:, places], _NO_ID)
            others, base = others.reshape(shape), 0
            if (has_id := others != _NO_ID).any():
                base = ops.where(has_id[..., None], call(ops.cast(others * has_id, ids.dtype)), 0)
            shut = ops.cast(ops.reshape(shut, (*shape, 1)), vectors.dtype)
            return vectors - shut * (vectors - base)

        with (
            backend.functions_run_eagerly(),  # A graph would hide the taps, or keep them for good.
            tapped(embeddings(self.model), embed),
            tapped({x.lookup for x in self.inputs} - {None}, look_up),
            keras.StatelessScope(),
        ):
            return self.model(self.fed(values), training=False)


def flat(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([x.reshape(len(x), -1) for x in arrays], axis=1)


def tokenizer_of(model: keras.Layer) -> Any:
    """That of a text model or a pretrained encoder of this library, at any depth; or None."""
    found = (getattr(layer, "tokenizer", None) for layer in all_layers(model))
    return next((x for x in found if hasattr(x, "spell")), None)


def as_inputs(model: keras.Layer, inputs: Any) -> list[Input]:
    """Each array in NumPy, and strings as the ids that the model makes of them."""
    lookups, heard, rows = batches.string_layers(model), [], slice(_fixed_rows(model) or 2)

    def hear(layer: keras.Layer, call: Callable, strings: Tensor) -> Tensor:
        heard.append((layer, strings))
        return call(strings)

    if not is_built(model) or lookups[1:]:
        with tapped(lookups, hear):
            listen(model, batches.sliced(inputs, rows))

    def converted(path: tuple, x: Any) -> Input:
        lookup, strings, mask = None, None, implicit_mask(x)
        if batches.is_text(x):
            strings = np.asarray(x)
            own = (layer for layer, given in heard if _same_text(strings[rows], given))
            if (lookup := next(itertools.chain(own, lookups), None)) is None:
                raise ValueError(_STRINGS)
            gives_ids = lookup.get_config()["output_mode"] == "int"
            x = ops.cast(lookup(x), "int32" if gives_ids else "float32")
        x, mask = ops.convert_to_numpy(x), None if mask is None else ops.convert_to_numpy(mask)
        title = next((y if isinstance(y, str) else f"input {y}" for y in path[-1:]), "")
        nowhere = np.zeros(x.shape, bool)
        return Input(title, x, nowhere, x, strings, lookup, mask, nowhere)

    return list(itertools.starmap(converted, keras.tree.flatten_with_path(inputs)))


def _fixed_rows(model: keras.Layer) -> int | None:
    """The size of every batch, if the model's `Input` fixes it."""
    stateful = any(getattr(layer, "stateful", False) for layer in all_layers(model))
    is_inferred = isinstance(model, keras.Sequential) and not stateful  # From its first batch.
    declared = None if is_inferred else getattr(model, "inputs", None)
    return declared[0].shape[0] if declared else None


def _rows_for(numbers: int) -> int:
    return int(np.clip(_BATCH_NUMBERS // max(numbers, 1), 1, _MOST_ROWS))


def _same_text(strings: Any, tensor: Tensor) -> bool:
    return np.array_equal(np.ravel(strings), np.ravel(tensor))


def _between(one: Input, gates: Tensor, span: slice) -> Tensor:
    if not (moves := one.free & ~one.ids).any():
        return one.values
    gate = ops.reshape(gates[:, span], moves.shape)
    start = np.where(moves, one.baseline, one.values)
    if not is_float(one.values):
        return ops.where(gate > 0.5, one.values, start)
    return ops.add(start, ops.multiply(gate, np.nan_to_num(one.values) - np.nan_to_num(start)))


def _readers(gated: Gated) -> dict[tuple, np.ndarray]:
    """Which id each embedding reads where.

    The model may slice, reshape, join or renumber its ids first. So it is shown rows of two ids,
    which down each column spell that place's number in binary, and then the complement of that.
    """
    columns = (_whole(x.values)[None] for x in gated.inputs)
    if not (embeddings(gated.model) and (whole := flat(columns)[0]).any()):
        return {}
    powers = 2 ** np.arange(int(whole.sum()).bit_length())[:, None]
    bits = np.cumsum(whole) & powers > 0
    code = np.concatenate([np.zeros_like(bits[:1]), bits, ~bits])
    probe = gated.take(np.zeros(len(code), int))
    for one, shown, own_code in zip(gated.inputs, probe.inputs, probe.split(code), strict=True):
        own = _whole(one.values)
        ids, counts = np.unique(one.values[own & (one.values != 0)], return_counts=True)
        first, second, *_ = [*ids[np.argsort(-counts)], 0, 0]
        shown.values[:] = np.where(own, np.where(own_code, second, first), shown.values)
    heard: dict[tuple, np.ndarray] = {}

    def hear(rows: np.ndarray) -> list[np.ndarray]:
        probe.take(rows)(heard=heard)
        return [np.resize(ids, (len(rows), ids.size // len(rows))) for ids in heard.values()]

    readers, gates = {}, np.array([-1, *np.flatnonzero(whole)])
    for seen, use in zip(probe.in_batches(len(code), hear), heard, strict=True):
        ones, zeros = np.split(seen[1:] != seen[0], 2)
        numbers = (ones * powers).sum(axis=0)
        is_read = (ones != zeros).all(axis=0) & (numbers < len(gates))
        if is_read.any() and not (ones | zeros)[:, ~is_read].any():
            readers[use] = gates[numbers * is_read]
    return readers


def _whole(values: np.ndarray) -> np.ndarray:
    """Where every row has a whole number. The pixels of an image count only together."""
    whole = np.all(values == values.astype("float64").round(), axis=0)
    return whole & (values.dtype != bool) & (values.ndim < 4 or whole.all())


def _each(baseline: Any, structure: Any) -> list[Any]:
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    if baseline is None or (len(paths) == 1 and not isinstance(baseline, dict)):
        return [baseline] * len(paths)
    try:
        return [functools.reduce(operator.getitem, path, baseline) for path in paths]
    except (TypeError, LookupError) as error:
        raise ValueError(
            "For several inputs, `baseline` must be a list or dict like `inputs`, with None where "
            f"the default will do. Received: {baseline!r:.80}"
        ) from error


def _settled(gated: Gated, number: int, readers: dict, baseline: Any) -> Input:
    """The input, with its baseline and with what may change."""
    model, one, span = gated.model, gated.inputs[number], gated.spans[number]
    values = one.values

    def chosen(default: Any, dtype: Any) -> np.ndarray:
        wanted = default if baseline is None else ops.convert_to_numpy(baseline)
        try:
            return np.broadcast_to(wanted, values.shape).astype(dtype)
        except ValueError as error:
            raise ValueError(
                f"`baseline` must broadcast to the input's shape, {values.shape}. "
                f"Received: shape {np.shape(wanted)}"
            ) from error

    declared = (getattr(model, "inputs", None) or [])[number : number + 1]
    takes_floats, gates = any(map(is_float, [values, *declared])), np.arange(span.start, span.stop)
    is_padding = not values.any() and embeddings(model) and not readers
    if layers := [use[0] for use, places in readers.items() if np.isin(places, gates).any()]:
        tokenizer = tokenizer_of(model)
        padding = getattr(tokenizer, "pad_id", 0)
        is_masked = bool(tokenizer) or any(getattr(x, "mask_zero", False) for x in layers)
        free = (values != padding) | (not is_masked)
        if tokenizer:
            free &= ~ops.convert_to_numpy(tokenizer.frame.is_marker(values))
        is_read = np.isin(gates, np.hstack(list(readers.values()))).reshape(values.shape[1:])
        ids, others = one.ids | is_read | (not takes_floats), chosen(_NO_ID, "float32")
        one = one._replace(free=free, baseline=np.where(others % 1, _NO_ID, others), ids=ids)
        one = one._replace(padding=padding if ids.mean() > 0.5 and _whole(values).all() else None)
        if ids.all():
            return one
    elif values.dtype == bool or is_padding or _is_mask(values, gated.inputs):
        return one
    elif values.ndim < 3 and not takes_floats:
        return one._replace(free=~one.free, baseline=chosen(0, values.dtype))

    values = values.astype("float32")
    free = np.isfinite(values)
    if one.mask is not None:
        free &= np.expand_dims(one.mask, tuple(range(one.mask.ndim, values.ndim)))
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Masking) and values.ndim > 2:
            free &= (values != layer.mask_value).any(axis=-1, keepdims=True)
    axes = tuple(range(max(values.ndim - 1, 1)))
    mean = np.sum(values, axes, "float64", where=free) / np.maximum(free.sum(axes), 1)
    start = chosen(0 if one.lookup else mean, "float32")  # A lookup gives counts of words.
    free, start = np.where(one.ids, one.free, free), np.where(one.ids, one.baseline, start)
    return one._replace(values=values, free=free, baseline=start.astype("float32"))


def _is_mask(values: np.ndarray, inputs: list[Input]) -> bool:
    """Zeros and ones along the steps of ids, or of an input that has more axes."""
    shape = values.shape
    others = (x.values for x in inputs if x.values.shape[: len(shape)] == shape)
    has_steps = any(x is not values and (x.ndim > len(shape) or _whole(x).all()) for x in others)
    return shape[1:] > (1,) and has_steps and bool(np.isin(values, (0, 1)).all())
