"""Inputs a batch at a time, and the batches' weights put together again."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.sublayers import all_layers

_ENDLESS = -1  # `tf.data.INFINITE_CARDINALITY`


def batches(inputs: Any, batch_size: int | None) -> Iterator[Any]:
    """The model's inputs for each batch. A dataset's targets are dropped, as `predict` does."""
    batch_size = checks.optional_size("batch_size", batch_size)
    if not is_dataset(inputs):
        _check_arrays(inputs)
        yield from [inputs] if batch_size is None else _slices(inputs, batch_size)
        return
    if batch_size is not None:
        raise ValueError("A dataset makes its own batches, so leave out `batch_size`.")
    if _is_endless(inputs):
        raise ValueError("The dataset never ends. Pass a part of it, such as `dataset.take(10)`.")
    batch = None
    for batch in inputs:
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        _check_arrays(x)
        yield x
    if batch is None:
        raise ValueError("The dataset is empty. A generator gives its batches only once.")


def with_strings(model: Any, inputs: Any) -> Any:
    """Lists and arrays of strings as tensors, if the model has a layer that reads them."""
    if not isinstance(model, keras.Layer) or is_dataset(inputs) or not string_layers(model):
        return inputs
    if isinstance(inputs, dict):
        return {name: with_strings(model, x) for name, x in inputs.items()}
    if not hasattr(inputs, "shape") and not all(
        isinstance(x, str) for x in keras.tree.flatten(inputs)
    ):
        return (
            [with_strings(model, x) for x in inputs] if isinstance(inputs, list | tuple) else inputs
        )
    if ops.is_tensor(inputs) or (array := np.atleast_1d(inputs)).dtype.kind not in "OSU":
        return inputs
    return ops.convert_to_tensor(array.astype(object), "string")


def string_layers(model: keras.Layer) -> list[keras.Layer]:
    """Those that turn strings into ids or counts."""
    kinds = (keras.layers.TextVectorization, keras.layers.StringLookup)
    found = [x for x in all_layers(model) if isinstance(x, kinds)]
    return [x for x in found if not any(x in all_layers(other)[1:] for other in found)]


def is_text(x: Any) -> bool:
    """Whether `x` is an array or a tensor of strings."""
    dtype: Any = getattr(x, "dtype", None)
    return getattr(dtype, "name", "") == "string" or getattr(dtype, "kind", None) in ("O", "S", "U")


def is_float(x: Any) -> bool:
    """Whether `x` is an array or a tensor of floats."""
    return "float" in str(getattr(x, "dtype", ""))


def check_rows(inputs: Any) -> int:
    """The number of rows, which all the arrays must have."""
    shapes = [tuple(getattr(x, "shape", ())) for x in keras.tree.flatten(inputs) if x is not None]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(
            "`inputs` must be arrays that have the same number of rows. "
            f"Received: shapes {shapes!r:.200}"
        )
    return shapes[0][0]


def row_count(batch: Any) -> int:
    """The length of the first axis of the first array."""
    return next((len(x) for x in keras.tree.flatten(batch) if getattr(x, "shape", ())), 1)


def joined(parts: list[dict[str, Any]], counts: list[int]) -> dict[str, Any]:
    """Concatenate the weights of batches with `counts` rows. What a batch lacks is zeros."""
    if len(parts) == 1:
        return parts[0]
    examples = {key: weights for part in parts for key, weights in part.items()}

    def join(key: str) -> Any:
        found = [
            part[key] if key in part else _no_weights(examples[key], count)
            for part, count in zip(parts, counts, strict=True)
        ]
        return keras.tree.map_structure(concatenated, *found)

    return {key: join(key) for key in examples}


def _no_weights(like: Any, count: int) -> Any:
    return keras.tree.map_structure(lambda x: np.zeros((count, *x.shape[1:]), x.dtype), like)


def concatenated(*arrays: np.ndarray) -> np.ndarray:
    """Along the first axis. The others are padded with zeros at the end."""
    shape = np.max([x.shape[1:] for x in arrays], axis=0).astype(int)
    ends = ([0, *(shape - x.shape[1:])] for x in arrays)
    return np.concatenate(
        [np.pad(x, [(0, n) for n in end]) for x, end in zip(arrays, ends, strict=True)]
    )


def is_dataset(inputs: Any) -> bool:
    """`tf.data`'s, Keras's, PyTorch's `DataLoader`, or a generator."""
    known = isinstance(inputs, keras.utils.PyDataset | Iterator)
    return known or hasattr(inputs, "element_spec") or hasattr(inputs, "batch_sampler")


def _is_endless(dataset: Any) -> bool:
    if isinstance(dataset, keras.utils.PyDataset):
        return dataset.num_batches is None
    return hasattr(dataset, "cardinality") and dataset.cardinality() == _ENDLESS


def _check_arrays(batch: Any) -> None:
    leaves = keras.tree.flatten(batch)
    if any(isinstance(x, str) for x in leaves) or all(isinstance(x, int | float) for x in leaves):
        raise ValueError(
            "`inputs` must be arrays or tensors, as the model's call takes them. Put a list of "
            "rows in `np.array`; strings need a `TextVectorization` in the model, or for one of "
            "this library's text models "
            f"`model.explain(texts)`. Received: {batch!r:.80}"
        )


def _slices(inputs: Any, size: int) -> Iterator[Any]:
    for start in range(0, check_rows(inputs) or 1, size):
        rows = slice(start, start + size)
        yield keras.tree.map_structure(lambda x, rows=rows: _sliced(x, rows), inputs)


def _sliced(x: Any, rows: slice) -> Any:
    if x is None:
        return None
    mask = mask_of(x) if ops.is_tensor(x) and not is_text(x) else None
    return with_mask(x[rows], None if mask is None else mask[rows])
