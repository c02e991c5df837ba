"""Following and drawing weights that the caller already has."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.explain.explanation import Explanation, Explanations
from keras_attn.explain.layout import Given
from keras_attn.explain.maps import rollout
from keras_attn.explain.model import checked_pair
from keras_attn.explain.pictures import as_pictures
from keras_attn.explain.views import EMPTY, Card, Matrices, Overlay
from keras_attn.explain.words import Word, as_names, placed, token_rows


def attention_rollout(weights: Any) -> np.ndarray:
    """How much of each input step reaches each output of the last layer (Abnar and Zuidema 2020).

        rollout = A_L ... A_1,  A_l = (mean of layer l's heads + I) / 2

    Args:
        weights: The self-attention of each layer, from first to last, as `(batch, heads, steps,
            steps)` or `(batch, steps, steps)`: a list, or the dict of `attention_weights`. Weights
            that are not square, such as a pooling's, are skipped.

    Returns:
        `(batch, steps, steps)`, outputs by inputs. A row sums to 1, or to 0 if it was masked.

    Example:
        >>> keras_attn.attention_rollout([np.full((1, 2, 2), 0.5)]).tolist()
        [[[0.75, 0.25], [0.25, 0.75]]]
    """
    layers = _square_layers(weights, ranks=(3, 4))
    if len({(len(x), x.shape[-1]) for x in layers.values()}) > 1:
        raise ValueError(
            "A rollout follows one stack, but these layers differ in their rows or steps. Pass a "
            f"list of one stack's weights. Received: shapes {_shapes(layers)}"
        )
    stack = [_checked(x if x.ndim == 4 else x[:, None]) for x in layers.values()]
    return rollout(stack) * np.expand_dims(stack[-1].any(axis=(1, 3)), -1)


def explain_heads(tokens: Any, weights: Any, *, titles: Any = None) -> Explanations:
    """Lay out self-attention by layer and head, to show, save as a page, or plot.

    Args:
        tokens: For each row of the batch, a list that names every step, or every real step.
        weights: `(batch, heads, steps, steps)` for each layer, from first to last: a list, or the
            dict of `attention_weights`; or one such array. Masked steps are left out, and so are
            weights of other kinds, such as a pooling's. Of several shapes, the commonest is drawn.
        titles: A heading for each row, such as its text.

    Returns:
        Explanations whose `weights` are `(layers, heads, tokens, tokens)`.

    Example:
        >>> weights = [np.full((1, 4, 2, 2), 0.5)] * 3
        >>> keras_attn.explain_heads([["the", "cat"]], weights)[0].weights.shape
        (3, 4, 2, 2)
    """
    rows, layers = token_rows("tokens", tokens) or [], _square_layers(weights, ranks=(4,))
    shapes = [x.shape for x in layers.values()]

    def merit(layer: np.ndarray) -> tuple[bool, int]:
        fits = len(layer) == len(rows) and placed(rows, layer.max(axis=(1, 3)) > 0)
        return bool(fits), shapes.count(layer.shape)

    shape = max(layers.values(), key=merit).shape
    if others := {key: x for key, x in layers.items() if x.shape != shape}:
        message = f"The grid has the layers of shape {shape}, and leaves out {_shapes(others)}."
        warnings.warn(f"{message} `explain_model` draws them all.", stacklevel=2)
    batch = _checked(np.stack([x for x in layers.values() if x.shape == shape], axis=1))
    titles = [f"Text {n + 1}" for n in range(len(batch))] if titles is None else as_names(titles)
    Given(tokens=rows, titles=titles).check_rows(len(batch))
    return Explanations(map(_grid_of_heads, titles, rows, batch))


def _grid_of_heads(title: str, words: list[Word], stack: np.ndarray) -> Explanation:
    # A masked query's weights are all 0, except in a layer that has lost the mask.
    asking = np.asarray(stack.any(axis=(1, 3)))
    real = asking.min(axis=0) if asking.min(axis=0).sum() == len(words) else asking.max(axis=0)
    if len(words) not in (len(real), real.sum()):
        raise ValueError(
            f"`tokens` must name all {len(real)} steps of {title!r}, or its {real.sum()} real "
            f"ones. Received: {len(words)} tokens"
        )
    words = list(itertools.compress(words, real)) if len(words) == len(real) else words
    stack, labels = stack[:, :, real][..., real], [word.label for word in words]
    rolled = rollout(stack) if stack[1:].size else None
    view = Matrices("Self-attention", labels, labels, stack, rolled)
    card = Card(title, "", [view]) if words else Card(title, EMPTY)
    return Explanation(title, [word.text for word in words], stack, card)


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
    pictures, weights = as_pictures(images), ops.convert_to_numpy(weights)
    count, (rows, columns) = len(pictures), checked_pair("grid", () if grid is None else grid)
    stepped = weights[:, None] if weights.ndim == 2 else weights
    if stepped.shape[2:] not in ((rows * columns,), (rows, columns)) or len(stepped) != count:
        raise ValueError(
            f"For {count} images and a {rows} × {columns} grid, `weights` must be "
            f"({count}, {rows * columns}) or ({count}, steps, {rows * columns}). Average any axis "
            f"of heads first. Received: shape {weights.shape}"
        )
    steps, named = stepped.shape[1], [[]] * count if tokens is None else list(map(as_names, tokens))
    if tokens is not None and [len(row) for row in named] != [steps] * count:
        raise ValueError(
            f"`tokens` must hold a list of {steps} for each of the {count} images, one for each "
            f"step. Received: lists of {[len(row) for row in named]}"
        )
    maps, explained = _checked(stepped).reshape(count, steps, rows, columns), []
    for row, (image, names) in enumerate(zip(pictures, named, strict=True)):
        captions = names or [f"step {step + 1}" for step in range(steps)]
        view = Overlay.of("", image, captions, maps[row])
        card = Card(" ".join(names) or f"Image {row + 1}", "", [view])
        explained.append(Explanation(" ".join(names), captions, maps[row], card))
    return Explanations(explained)


def _square_layers(weights: Any, ranks: tuple[int, ...]) -> dict[Any, np.ndarray]:
    """The entries that can be self-attention. That of a block with a memory is its first."""
    if not isinstance(weights, Mapping):
        weights = dict(enumerate(weights if isinstance(weights, list | tuple) else [weights]))
    found = {}
    for key, entry in weights.items():
        is_pair = isinstance(entry, tuple) and len(entry) == 2
        parts = keras.tree.flatten(entry[0] if is_pair else entry)
        for number, layer in enumerate(parts):
            shape: Any = getattr(layer, "shape", ())
            if len(shape) in ((4,) if is_pair else ranks) and shape[-1] == shape[-2]:
                found[(key, number) if parts[1:] else key] = ops.convert_to_numpy(layer)
    if not found:
        raise ValueError(
            "`weights` must hold self-attention, (batch, heads, steps, steps) for each layer. "
            f"`explain_model` draws any other. Received: shapes {_shapes(weights)}"
        )
    return found


def _shapes(layers: Mapping) -> dict[Any, tuple]:
    return {key: tuple(getattr(x, "shape", ())) for key, x in layers.items()}


def _checked(weights: np.ndarray) -> np.ndarray:
    weights = weights.astype("float32")
    if not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError("`weights` must be finite and at least 0. Pass weights, not raw scores.")
    return weights
