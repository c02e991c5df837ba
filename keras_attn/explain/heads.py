"""The layers and heads of any stack of self-attention, over tokens that the caller names."""

import warnings
from typing import Any

import numpy as np

from keras_attn.explain.explanation import Explanation, Explanations
from keras_attn.explain.naming import as_names
from keras_attn.explain.rollout import rollout, square_layers
from keras_attn.explain.views import EMPTY, Card, Matrices, checked_weights
from keras_attn.explain.words import as_words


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
    named = [] if isinstance(tokens, str) else list(tokens)
    batch = _stacked(weights, named).swapaxes(0, 1)
    if len(named) != len(batch) or any(isinstance(row, str) for row in named):
        raise ValueError(
            f"`tokens` must hold a list of tokens for each of the {len(batch)} rows of the batch. "
            f"For one text, pass `[tokens]`. Received: {tokens!r:.80}"
        )
    numbered = [f"Text {number + 1}" for number in range(len(batch))]
    titles = numbered if titles is None else as_names(titles)
    if len(titles) != len(batch):
        raise ValueError(
            f"`titles` must hold one for each of the {len(batch)} rows. Received: {len(titles)}"
        )
    return Explanations(map(_explanation, titles, map(as_names, named), batch))


def _explanation(title: str, tokens: list[str], stack: np.ndarray) -> Explanation:
    real = _real(stack, len(tokens))
    if len(tokens) == len(real):
        tokens = [token for token, kept in zip(tokens, real, strict=True) if kept]
    if len(tokens) != real.sum():
        raise ValueError(
            f"`tokens` must name all {len(real)} steps of {title!r}, or its {real.sum()} real "
            f"ones. Received: {len(tokens)} tokens"
        )
    stack = stack[:, :, real][..., real]
    if not tokens:
        return Explanation(title, tokens, stack, Card(title, EMPTY, []))
    labels = [word.label for word in as_words(tokens)]
    rolled = rollout(stack) if len(stack) > 1 else None
    view = Matrices("Self-attention", labels, labels, stack, rolled)
    return Explanation(title, tokens, stack, Card(title, "", [view]))


def _real(stack: np.ndarray, tokens: int) -> np.ndarray:
    """A masked query's weights are all 0, except in a layer that has lost the mask."""
    asking = np.asarray(stack.any(axis=(1, 3)))
    in_every_layer = asking.min(axis=0)
    return in_every_layer if in_every_layer.sum() == tokens else asking.max(axis=0)


def _stacked(weights: Any, tokens: list[Any]) -> np.ndarray:
    """`(layers, batch, heads, steps, steps)`, in the commonest shape that the tokens can name."""
    layers = square_layers(weights, ranks=(4,))

    def alike(shape: tuple[int, ...]) -> list[np.ndarray]:
        return [layer for layer in layers.values() if layer.shape == shape]

    def merit(shape: tuple[int, ...]) -> tuple[bool, int]:
        counts = [len(row) for row in tokens if hasattr(row, "__len__")]
        real = alike(shape)[0].any(axis=(1, 3)).sum(axis=1)
        fits = (count in (shape[-1], n) for count, n in zip(counts, real, strict=False))
        return len(counts) == shape[0] and all(fits), len(alike(shape))

    shape = max((layer.shape for layer in layers.values()), key=merit)
    if others := {key: layer.shape for key, layer in layers.items() if layer.shape != shape}:
        warnings.warn(
            f"The grid has the layers of shape {shape}, and leaves out {others}. "
            "`explain_model` draws them all.",
            stacklevel=3,
        )
    return checked_weights(np.stack(alike(shape)))
