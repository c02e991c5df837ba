"""A model's weights over the image that it read, or over a blank grid."""

import math
from typing import Any

import numpy as np

from keras_attn.explain.maps import Map
from keras_attn.explain.naming import Cut
from keras_attn.explain.views import Overlay

_LEADING_TOKENS = (0, 1, 2, 5)  # A class token; with DeiT's second; with DINOv2's registers.
_MOST_QUERIES = 64


def grid_of(
    one: Map, image: np.ndarray | None, given: tuple[int, int] | None
) -> tuple[int, ...] | None:
    """The rows and columns of the last keys, if they are a grid or square patches of `image`."""
    keys = one.keys.shape[1]
    if one.grid or image is None or one.on_queries:
        return one.grid
    if given:
        return given if keys - math.prod(given) in _LEADING_TOKENS else None
    ratio = image.shape[0] / image.shape[1]
    for patches in (keys - leading for leading in _LEADING_TOKENS if keys - leading > 1):
        rows, columns = (round(math.sqrt(patches * x)) for x in (ratio, 1 / ratio))
        if rows * columns == patches:
            return rows, columns
    return None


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
    asking, remark = _asking(stack[0], grid)
    layers: list[Any] = [*(cut.weights.mean(axis=0) for cut in stack), stack[-1].rollout]
    rows = [x[asking].mean(axis=0) for x in layers]
    captions = [*(cut.source.name for cut in stack), "rollout"]
    return _overlay(f"Self-attention{remark}", captions, rows, stack[0], grid, image)


def _asking(cut: Cut, grid: tuple[int, ...]) -> tuple[slice, str]:
    """The queries to average, and a remark that says so."""
    if cut.source.kind == "self" and cut.source.keys.shape[1] > math.prod(grid):
        return slice(1), " · from the class token"
    return slice(None), " · mean over queries" * (cut.source.kind != "pooling")


def _overlay(
    title: str,
    captions: list[str],
    rows: Any,
    cut: Cut,
    grid: tuple[int, ...],
    image: np.ndarray | None,
) -> Overlay:
    weights = cut.in_place(np.asarray(rows))[:, -math.prod(grid) :]
    picture = np.full((*grid, 3), 255, "uint8") if image is None else image
    return Overlay(picture, captions, weights.reshape(-1, *grid), title)
