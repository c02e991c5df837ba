"""A model's weights over the image that it read, or over a blank grid."""

import math
from typing import Any

import numpy as np

from keras_attn.explain.maps import Map
from keras_attn.explain.naming import Cut
from keras_attn.explain.views import Overlay

_LIKELY_LEADING = (0, 1, 2, 5, *range(3, 17))  # A class token; DeiT's second; DINOv2's registers.
_MOST_QUERIES = 64


def grid_of(one: Map, image: Any, given: tuple[int, int] | None) -> tuple[int, ...] | None:
    """The rows and columns of the last keys, if they lie on an image of that shape, or a bag."""
    keys = one.keys.shape[1]
    if one.grid or image is None or one.on_queries or one.kind == "channels":
        return one.grid
    if len(image) == 4:
        return mosaic(np.zeros((keys, 1, 1))).shape if keys == image[0] else None
    if given:
        return given if keys >= math.prod(given) else coarser(given, keys)
    ratio = image[0] / image[1]
    for patches in (keys - leading for leading in _LIKELY_LEADING if keys > 2 * leading + 1):
        rows, columns = (round(math.sqrt(patches * x)) for x in (ratio, 1 / ratio))
        if rows * columns == patches:
            return rows, columns
    return None


def coarser(grid: tuple[int, int], cells: int) -> tuple[int, int] | None:
    """The grid after its patches were merged, as between Swin's stages, down to so many cells."""
    factor = math.isqrt(math.prod(grid) // cells) or 1
    rows, columns = (size // factor for size in grid)
    return (
        (rows, columns)
        if (rows * factor, columns * factor, rows * columns) == (*grid, cells)
        else None
    )


def mosaic(tiles: np.ndarray) -> np.ndarray:
    """`(count, height, width, ...)` side by side, in rows. The rest of the last is blank."""
    count, height, width, *rest = tiles.shape
    across = math.ceil(count / math.ceil(count / max(8, math.isqrt(2 * count))))
    blank = np.full((-count % across, *tiles.shape[1:]), 255 * bool(rest), tiles.dtype)
    rows = np.concatenate([tiles, blank]).reshape(-1, across, height, width, *rest)
    return rows.swapaxes(1, 2).reshape(-1, across * width, *rest)


def overlay_view(cut: Cut, grid: tuple[int, ...], image: np.ndarray | None) -> Overlay:
    """A picture for each query of a cross-attention, and otherwise for each head."""
    if cut.source.kind == "cross" and len(cut.queries.labels) <= _MOST_QUERIES:
        captions = cut.queries.captions("query")
        return _overlay(cut.source.name, captions, cut.weights.mean(axis=0), cut, grid, image)
    asking, remark = _asking(cut, grid)
    captions, rows = list(cut.rows()), list(cut.weights[:, asking].mean(axis=1))
    if cut.rollout is not None and cut.source.kind == "pooling":
        captions, rows = [*captions, "rollout"], [*rows, cut.rollout[0]]
    return _overlay(cut.source.name + remark, captions, rows, cut, grid, image)


def stack_overlay(stack: list[Cut], grid: tuple[int, ...], image: np.ndarray | None) -> Overlay:
    """A picture for each layer of self-attention, and one for their rollout."""
    asking, remark = _asking(stack[-1], grid)
    layers: list[Any] = [*(cut.weights.mean(axis=0) for cut in stack), stack[-1].rollout]
    rows = [x[asking].mean(axis=0) for x in layers]
    captions = [*(cut.source.name for cut in stack), "rollout"]
    return _overlay(f"Self-attention{remark}", captions, rows, stack[0], grid, image)


def _asking(cut: Cut, grid: tuple[int, ...]) -> tuple[Any, str]:
    """The queries to average, and a remark that says so."""
    if cut.source.kind == "self" and cut.source.keys.shape[1] > math.prod(grid) and cut.reach[0]:
        return slice(1), " · from the class token"
    return cut.reach, " · mean over queries" * (cut.source.kind != "pooling")


def _overlay(
    title: str, captions: list[str], rows: Any, cut: Cut, grid: tuple[int, ...], image: Any
) -> Overlay:
    weights = cut.in_place(np.asarray(rows))[:, -math.prod(grid) :]
    weights = np.pad(weights, [(0, 0), (0, math.prod(grid) - weights.shape[1])])
    is_bag = image is not None and image.ndim == 4
    picture = np.full((*grid, 3), 255, "uint8") if image is None else image
    picture = mosaic(picture) if is_bag else picture
    return Overlay(picture, captions, weights.reshape(-1, *grid), title, wide=is_bag)
