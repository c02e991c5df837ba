"""A caller's inputs a batch at a time, and the batches' results put together again."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.lost_masks.graph import implicit_mask
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.sublayers import all_layers

_ENDLESS = -1  # `tf.data.INFINITE_CARDINALITY`


def batches(model: Any, inputs: Any, batch_size: int | None = None) -> Iterator[Any]:
    """The model's inputs for each batch. A dataset's targets are dropped, as `predict` does."""
    if not isinstance(model, keras.Layer):
        raise ValueError(
            "`model` must be a Keras model or layer. For a file, call `keras.saving.load_model` "
            f"first. Received: a {type(model).__name__}"
        )
    size = checks.optional_size("batch_size", batch_size)
    if not is_dataset(inputs):
        inputs = _as_arrays(model, inputs)
        starts = range(0, check_rows(inputs) or 1, size) if size else ()
        yield from (sliced(inputs, slice(x, x + size)) for x in starts) if size else [inputs]
        return
    if size:
        raise ValueError("A dataset makes its own batches, so leave out `batch_size`.")
    count = inputs.cardinality() if hasattr(inputs, "cardinality") else 0
    if count == _ENDLESS or getattr(inputs, "num_batches", 0) is None:
        raise ValueError("The dataset never ends. Pass a part of it, such as `dataset.take(10)`.")
    batch = None
    for batch in inputs:
        yield _as_arrays(model, keras.utils.unpack_x_y_sample_weight(batch)[0])
    if batch is None:
        raise ValueError("The dataset is empty. A generator gives its batches only once.")


def is_dataset(inputs: Any) -> bool:
    """`tf.data`'s, Keras's, PyTorch's `DataLoader`, or a generator."""
    known = isinstance(inputs, keras.utils.PyDataset | Iterator)
    return known or hasattr(inputs, "element_spec") or hasattr(inputs, "batch_sampler")


def _as_arrays(model: keras.Layer, batch: Any) -> Any:
    batch = _with_string_tensors(batch) if string_layers(model) else batch
    leaves = keras.tree.flatten(batch)
    if any(isinstance(x, str) for x in leaves) or all(isinstance(x, int | float) for x in leaves):
        raise ValueError(
            "`inputs` must be arrays or tensors, as the model's call takes them. Put a list of "
            "rows in `np.array`; strings need a `TextVectorization` in the model, or for one of "
            f"this library's text models `model.explain(texts)`. Received: {batch!r:.80}"
        )
    return batch


def _with_string_tensors(x: Any) -> Any:
    if isinstance(x, dict):
        return {name: _with_string_tensors(part) for name, part in x.items()}
    if isinstance(x, list | tuple) and not all(isinstance(y, str) for y in keras.tree.flatten(x)):
        return list(map(_with_string_tensors, x))
    if x is None or ops.is_tensor(x) or not is_text(array := np.atleast_1d(x)):
        return x
    return ops.convert_to_tensor(array.astype(object), "string")


def string_layers(model: keras.Layer) -> list[keras.Layer]:
    kinds = (keras.layers.TextVectorization, keras.layers.StringLookup)
    found = [x for x in all_layers(model) if isinstance(x, kinds)]
    return [x for x in found if not any(x in all_layers(other)[1:] for other in found)]


def is_text(x: Any) -> bool:
    dtype: Any = getattr(x, "dtype", None)
    return getattr(dtype, "name", "") == "string" or getattr(dtype, "kind", None) in ("O", "S", "U")


def is_float(x: Any) -> bool:
    return "float" in str(getattr(x, "dtype", ""))


def check_rows(inputs: Any) -> int:
    shapes = [tuple(getattr(x, "shape", ())) for x in keras.tree.flatten(inputs) if x is not None]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(
            "`inputs` must be arrays that have the same number of rows. "
            f"Received: shapes {shapes!r:.200}"
        )
    return shapes[0][0]


def sliced(inputs: Any, rows: slice) -> Any:
    def part(x: Any) -> Any:
        mask = implicit_mask(x)
        return None if x is None else with_mask(x[rows], None if mask is None else mask[rows])

    return keras.tree.map_structure(part, inputs)


def joined(parts: list[Any]) -> Any:
    """Concatenate like structures of arrays. Other axes than the first are padded with zeros."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        shape = np.max([x.shape for x in arrays], axis=0)
        ends = ([(0, 0), *((0, n) for n in (shape - x.shape)[1:])] for x in arrays)
        return np.concatenate(list(map(np.pad, arrays, ends)))

    return keras.tree.map_structure(join, *parts) if parts[1:] else parts[0]
