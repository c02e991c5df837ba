"""Images as they are drawn."""

import math
from typing import Any

import numpy as np
from keras import ops


def is_pictures(shape: Any) -> bool:
    """Whether a batch of that shape holds images with their channels, or bags of them."""
    return len(shape) in (4, 5) and shape[-1] in (1, 3)


def as_pictures(images: Any) -> list[np.ndarray]:
    """Each image as `(height, width, 3)` bytes, or each bag of them."""
    images = ops.convert_to_numpy(images)
    shaped = images[..., None] if images.ndim == 3 else images
    if not is_pictures(shaped.shape) or 0 in shaped.shape[1:]:
        raise ValueError(
            "`images` must be (batch, height, width) or (batch, height, width, 1 or 3 channels). "
            f"For one image, pass `image[None]`. Received: shape {images.shape}"
        )
    if not np.isfinite(shaped).all():
        raise ValueError("`images` holds NaN or infinity. Replace them, as `np.nan_to_num` does.")
    return [np.broadcast_to(_as_bytes(image), (*image.shape[:-1], 3)) for image in shaped]


def _as_bytes(image: np.ndarray) -> np.ndarray:
    low, high = float(image.min()), float(image.max())
    if low >= 0 and (high <= 1 or (high <= 255 and np.all(image == np.round(image)))):
        low, high = 0, 1 if high <= 1 else 255
    return np.round((image.astype("float64") - low) / (high - low or 1) * 255).astype("uint8")


def mosaic(tiles: np.ndarray) -> np.ndarray:
    """`(count, height, width, ...)` side by side, in rows. The rest of the last is blank."""
    count, height, width, *rest = tiles.shape
    across = math.ceil(count / math.ceil(count / max(8, math.isqrt(2 * count))))
    blank = np.full((-count % across, *tiles.shape[1:]), 255 * bool(rest), tiles.dtype)
    rows = np.concatenate([tiles, blank]).reshape(-1, across, height, width, *rest)
    return rows.swapaxes(1, 2).reshape(-1, across * width, *rest)
