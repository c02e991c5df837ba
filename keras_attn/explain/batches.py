"""Inputs a batch at a time, and the batches' weights put together again."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import mask_of, with_mask

_ENDLESS = -1  # `tf.data.INFINITE_CARDINALITY`


def batches(inputs: Any, batch_size: int | None) -> Iterator[Any]:
    """The model's inputs for each batch. A dataset's targets are dropped, as `predict` does."""
    batch_size = checks.optional_size("batch_size", batch_size)
    if not _is_dataset(inputs):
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
        return keras.tree.map_structure(_concatenated, *found)

    return {key: join(key) for key in examples}


def _no_weights(like: Any, count: int) -> Any:
    return keras.tree.map_structure(lambda x: np.zeros((count, *x.shape[1:]), x.dtype), like)


def _concatenated(*arrays: np.ndarray) -> np.ndarray:
    shape = np.max([x.shape[1:] for x in arrays], axis=0)
    ends = ([0, *(shape - x.shape[1:])] for x in arrays)
    return np.concatenate(
        [np.pad(x, [(0, n) for n in end]) for x, end in zip(arrays, ends, strict=True)]
    )


def _is_dataset(inputs: Any) -> bool:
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
            "rows in `np.array`; to give one of this library's text models strings, call "
            f"`model.explain(texts)`. Received: {batch!r:.80}"
        )


def _slices(inputs: Any, size: int) -> Iterator[Any]:
    shapes = [tuple(getattr(x, "shape", ())) for x in keras.tree.flatten(inputs) if x is not None]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(
            "With `batch_size`, `inputs` must be arrays that have the same number of rows. "
            f"Received: shapes {shapes!r:.200}"
        )
    for start in range(0, shapes[0][0] or 1, size):
        rows = slice(start, start + size)
        yield keras.tree.map_structure(lambda x, rows=rows: _sliced(x, rows), inputs)


def _sliced(x: Any, rows: slice) -> Any:
    if x is None:
        return None
    mask = mask_of(x) if ops.is_tensor(x) else None
    return with_mask(x[rows], None if mask is None else mask[rows])
