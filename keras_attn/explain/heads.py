"""The layers and heads of any stack of self-attention, over tokens that the caller names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from keras_attn.explain.explanation import Explanation, Explanations
from keras_attn.explain.rollout import self_attention_view
from keras_attn.explain.views import EMPTY, Card, checked_weights
from keras_attn.explain.words import Word
from keras_attn.text.inputs import as_labels, as_strings


def explain_heads(tokens: Any, weights: Any, *, titles: Any = None) -> Explanations:
    """Lay out self-attention by layer and head, to show, save as a page, or plot.

    Args:
        tokens: For each row of the batch, a list that names every step, or every real step.
        weights: `(batch, heads, steps, steps)` for each layer, from first to last: a list, or the
            dict of `attention_weights`; or one such array. Masked steps are left out.
        titles: A heading for each row, such as its text.

    Returns:
        Explanations whose `weights` are `(layers, heads, tokens, tokens)`.
    """
    batch = _stacked(weights).swapaxes(0, 1)
    named = [] if isinstance(tokens, str) else list(tokens)
    if len(named) != len(batch) or any(isinstance(row, str) for row in named):
        raise ValueError(
            f"`tokens` must hold a list of tokens for each of the {len(batch)} rows of the batch. "
            f"For one text, pass `[tokens]`. Received: {tokens!r:.80}"
        )
    numbered = [f"Text {number + 1}" for number in range(len(batch))]
    titles = numbered if titles is None else as_strings(titles, "titles")
    if len(titles) != len(batch):
        raise ValueError(
            f"`titles` must hold one for each of the {len(batch)} rows. Received: {len(titles)}"
        )
    return Explanations(map(_explanation, titles, map(as_labels, named), batch))


def _explanation(title: str, tokens: list[str], stack: np.ndarray) -> Explanation:
    real = stack.sum(axis=(0, 1, 3)) > 0  # A masked query's weights are all 0.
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
    # A line break is a token to many tokenizers, and would be a blank label.
    words = [Word(token.replace("\n", "↵"), pieces=1, spaced=False) for token in tokens]
    view = self_attention_view("Self-attention", stack, words)._replace(folded=False)
    return Explanation(title, tokens, stack, Card(title, "", [view]))


def _stacked(weights: Any) -> np.ndarray:
    """`(layers, batch, heads, steps, steps)`."""
    if not isinstance(weights, Mapping):
        weights = dict(enumerate(weights if isinstance(weights, list | tuple) else [weights]))
    shapes = {key: tuple(getattr(layer, "shape", ())) for key, layer in weights.items()}
    if len(set(shapes.values())) != 1 or any(len(x) != 4 or x[2] != x[3] for x in shapes.values()):
        raise ValueError(
            "`weights` must be (batch, heads, steps, steps) for each layer, all of one shape. "
            "Leave out pooling layers, and of a block with a memory take the first of the pair. "
            f"Received: shapes {shapes}"
        )
    stack = np.stack([ops.convert_to_numpy(layer) for layer in weights.values()])
    return checked_weights(stack)
