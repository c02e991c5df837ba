"""A model's attention as scores in the shape of its inputs."""

from typing import Any

import keras
import numpy as np

from keras_attn.explain.flow import Flow, with_reach, with_rollouts, with_variables
from keras_attn.explain.gated import Gated, Input
from keras_attn.explain.maps import DocumentMap
from keras_attn.explain.overlays import grid_of
from keras_attn.explain.rollout import rollout
from keras_attn.explain.structure import arranged
from keras_attn.explain.targets import Target
from keras_attn.explain.weights import read


class NoAttention(ValueError):
    """No layer attends over the inputs."""


def by_attention(method: str, gated: Gated, target: Target) -> list[np.ndarray]:
    """The weight that the last layers give each step: alone, or followed back to the input.

    "gradient_attention" first multiplies each weight by its gradient, and keeps what is positive.
    """
    one = read(gated.model, gated.as_given(), required=False)
    flow, uses = Flow(one), dict(one.uses)
    if uses and method == "gradient_attention":
        shape = tuple(keras.tree.flatten(one.outputs)[target.number].shape)
        slopes = flow.gradients(("model", target.number), target.factor(shape))
        for key, use in uses.items():
            parts = enumerate(keras.tree.flatten(use.weights))
            weights = [np.maximum(x * slopes[key, f"weights {n}"], 0) for n, x in parts]
            uses[key] = use._replace(weights=weights)
    series = next((x.values.shape for x in gated.inputs if x.values.ndim == 3), None)
    maps = arranged(uses, len(gated), series[2] if series else 0)[0]
    maps = with_reach(with_rollouts(maps, flow), flow)
    maps = with_variables(maps, flow, series) if series else maps
    last = [x for x in maps if getattr(x, "is_last", True)]
    spread = ([_spread(x, method != "attention", y) for x in last] for y in gated.inputs)
    found = [[x for x in own if x is not None] for own in spread]
    if not any(found):
        raise NoAttention(
            f'`method="{method}"` needs a layer that attends over the steps, patches or channels '
            f"of the inputs, and '{gated.model.name}' has none. The default method needs none."
        )
    pairs = zip(found, gated.inputs, strict=True)
    return [np.mean(own, axis=0) if own else np.zeros(x.values.shape) for own, x in pairs]


def _spread(one: Any, followed: bool, over: Input) -> np.ndarray | None:
    """None if the keys are not those of this input."""
    shape = over.values.shape
    if isinstance(one, DocumentMap):
        weights = one.words * one.sentences[..., None]
    elif one.kind == "channels" or not over.free.any() or len(shape) < 2:
        return None
    else:
        weights = one.weights.mean(axis=1)
        if followed:
            own = rollout([one.weights]) if one.kind == "self" else weights
            weights = own if one.rollout is None else one.rollout
        asking = (one.queries if one.reach is None else one.queries & one.reach)[..., None]
        weights = (weights * asking).sum(axis=1) / np.maximum(asking.sum(axis=1), 1)
        grid = grid_of(one, shape[1:3] if len(shape) == 4 else None, None)
        if one.on_channels:
            weights = weights[:, None]
        elif one.channels is not None and not followed:
            weights = one.channels.swapaxes(1, 2)
        elif grid:
            weights = weights[:, -grid[0] * grid[1] :].reshape(-1, *grid)
    sizes = np.array([*weights.shape, *[1] * len(shape)][: len(shape)])
    is_exact = over.embedded or len(shape) == 2
    if weights.ndim > len(shape) or (sizes != shape if is_exact else sizes > shape).any():
        return None
    places = np.ix_(*(np.arange(x) * n // x for x, n in zip(shape, sizes, strict=True)))
    return weights.reshape(sizes)[places] * sizes.prod() / np.prod(shape)
