"""Attention laid over images."""

from typing import Any

import numpy as np
from keras import ops

from keras_attn.explain.explanation import Explanation, Explanations
from keras_attn.explain.naming import as_names
from keras_attn.explain.overlays import mosaic
from keras_attn.explain.views import Card, Overlay, checked_weights
from keras_attn.layers.core import checks


def explain_images(
    images: Any, weights: Any, *, grid: tuple[int, int], tokens: Any = None
) -> Explanations:
    """Lay attention weights over their images, to show, save as a page, or plot.

    Args:
        images: `(batch, height, width)`, with or without a last axis of 1 or 3 channels. Values
            outside both 0 to 1 and the integers 0 to 255 are stretched to fit.
        weights: `(batch, keys)` or `(batch, steps, keys)`, as a layer gives them for a grid of
            values; or `(batch, steps, rows, columns)`.
        grid: The rows and columns of the feature map that the layer attended over.
        tokens: For each image, what the model produced at each step.

    Example:
        >>> images, weights = np.zeros((1, 32, 48, 3)), np.full((1, 2, 4 * 6), 1 / 24)
        >>> keras_attn.explain_images(images, weights, grid=(4, 6), tokens=[["a", "dog"]])[0].tokens
        ['a', 'dog']
    """
    pictures = [mosaic(x) if x.ndim == 4 else x for x in as_pictures(images)]
    maps = _maps(ops.convert_to_numpy(weights), len(pictures), grid)
    named = _tokens(tokens, *maps.shape[:2])
    explained = []
    for number, (picture, steps, names) in enumerate(zip(pictures, maps, named, strict=True), 1):
        captions = names or [f"step {step + 1}" for step in range(len(steps))]
        prediction = " ".join(names)
        card = Card(prediction or f"Image {number}", "", [Overlay(picture, captions, steps)])
        explained.append(Explanation(prediction, captions, steps, card))
    return Explanations(explained)


def is_pictures(row: Any) -> bool:
    """Whether one row of an input is an image with its channels, or a bag of them."""
    return len(row.shape) in (3, 4) and row.shape[-1] in (1, 3)


def as_pictures(images: Any) -> list[np.ndarray]:
    """Each image as `(height, width, 3)` bytes, or each bag of them."""
    images = ops.convert_to_numpy(images)
    shaped = images[..., None] if images.ndim == 3 else images
    if shaped.ndim not in (4, 5) or shaped.shape[-1] not in (1, 3) or 0 in shaped.shape[1:]:
        raise ValueError(
            "`images` must be (batch, height, width) or (batch, height, width, 1 or 3 channels). "
            f"For one image, pass `image[None]`. Received: shape {images.shape}"
        )
    if not np.isfinite(shaped).all():
        raise ValueError("`images` holds NaN or infinity. Replace them, as `np.nan_to_num` does.")
    return [np.broadcast_to(_as_bytes(image), (*image.shape[:-1], 3)) for image in shaped]


def _as_bytes(image: np.ndarray) -> np.ndarray:
    low, high = float(image.min()), float(image.max())
    if low >= 0 and high <= 1:
        low, high = 0, 1
    elif low >= 0 and high <= 255 and np.all(image == np.round(image)):
        low, high = 0, 255
    return np.round((image.astype("float64") - low) / (high - low or 1) * 255).astype("uint8")


def _maps(weights: np.ndarray, count: int, grid: Any) -> np.ndarray:
    """`(batch, steps, rows, columns)`."""
    if np.shape(grid) != (2,):
        raise ValueError(f"`grid` must be the pair (rows, columns). Received: grid={grid!r}")
    rows, columns = (checks.size("grid", size) for size in grid)
    stepped = weights[:, None] if weights.ndim == 2 else weights
    if stepped.shape[2:] not in ((rows * columns,), (rows, columns)) or len(stepped) != count:
        raise ValueError(
            f"For {count} images and a {rows} × {columns} grid, `weights` must be "
            f"({count}, {rows * columns}) or ({count}, steps, {rows * columns}). Average any axis "
            f"of heads first. Received: shape {weights.shape}"
        )
    return checked_weights(stepped).reshape(*stepped.shape[:2], rows, columns)


def _tokens(tokens: Any, count: int, steps: int) -> list[list[str]]:
    if tokens is None:
        return [[]] * count
    named = [as_names(row) for row in tokens]
    if [len(row) for row in named] != [steps] * count:
        raise ValueError(
            f"`tokens` must hold a list of {steps} for each of the {count} images, one for each "
            f"step. Received: lists of {[len(row) for row in named]}"
        )
    return named
