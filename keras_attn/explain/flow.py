"""How a model's attention layers are joined: which reads which, and what reaches the output.

A subclassed model has no graph to read, so this asks where gradients arrive.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.explain.batches import is_float
from keras_attn.explain.foreign import record_once
from keras_attn.explain.gated import embeddings
from keras_attn.explain.gradients import Pullback, differentiated
from keras_attn.explain.maps import Map
from keras_attn.explain.rollout import rollout
from keras_attn.explain.taps import tapped
from keras_attn.explain.weights import Pass, is_ours, listen
from keras_attn.layers.core.masking import mask_of, with_mask
from keras_attn.layers.core.recording import Use
from keras_attn.ops import backend


class Flow:
    """The gradients between the tensors of one pass, which runs again when first needed.

    A tensor is named by a pair: ("model", n) and ("input", n) for the model's outputs and inputs,
    or a use's key with "output", "argument n" or "weights n".
    """

    def __init__(self, one: Pass) -> None:
        self.one = one

    def gradients(self, name: tuple, factor: np.ndarray | None = None) -> dict[tuple, np.ndarray]:
        """Of that tensor times `factor`. The default is noise, since a plain sum can be fixed."""
        names, values, pullback = self._traced
        number = names.index(name)
        noise = np.random.default_rng(0).normal(size=values[number].shape).astype("float32")
        return dict(zip(names, pullback(number, noise if factor is None else factor), strict=True))

    def keys_of(self, one: Map) -> tuple:
        """The name of the tensor that the layer attended over."""
        given = _arguments(self.one.uses[one.use])
        number = next((n for n, x in enumerate(given) if x is one.values), len(given) - 1)
        return (one.use, f"argument {number}") if given else (one.use, "output")

    @functools.cached_property
    def reached(self) -> dict[tuple, Any]:
        """For each tensor, where any output of the model depends on it."""
        found = [self.gradients(name) for name in self._traced[0] if name[0] == "model"]
        return (
            {name: np.any([x[name] for x in found], axis=0) for name in found[0]} if found else {}
        )

    @functools.cached_property
    def _traced(self) -> tuple[list[tuple], list[np.ndarray], Pullback]:
        model, leaves = self.one.model, keras.tree.flatten(self.one.inputs)
        named: dict[tuple, Any] = {}
        floats = [n for n, x in enumerate(leaves) if is_float(x)]
        foreign = list({use.layer for use in self.one.uses.values() if not is_ours(use.layer)})

        def run(point: list[Any]) -> list[Any]:
            def tracked(_: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Any:
                vectors = call(*args, **kwargs)
                return vectors * ops.cast(point[-1], vectors.dtype)

            fed = list(leaves)
            for n, x in zip(floats, point, strict=False):
                mask = mask_of(leaves[n]) if ops.is_tensor(leaves[n]) else None
                fed[n] = named["input", n] = with_mask(x, mask)
            inputs = keras.tree.pack_sequence_as(self.one.inputs, fed)
            with tapped(embeddings(model), tracked), tapped(foreign, record_once):
                outputs, record = listen(model, inputs)
            named.update({("model", n): x for n, x in enumerate(keras.tree.flatten(outputs))})
            for key, use in zip(self.one.uses, record, strict=True):
                named[key, "output"] = use.output
                for kind, parts in ("argument", _arguments(use)), ("weights", use.weights):
                    parts = keras.tree.flatten(parts)
                    named.update({(key, f"{kind} {n}"): x for n, x in enumerate(parts)})
            for name in [name for name, x in named.items() if not is_float(x)]:
                del named[name]
            return list(map(ops.convert_to_tensor, named.values()))

        point = [ops.convert_to_numpy(leaves[n]).astype("float32") for n in floats]
        with backend.functions_run_eagerly():
            values, pullback = differentiated(run, [*point, np.ones((), "float32")], inner=True)
        return list(named), values, pullback


def _arguments(use: Use) -> list[Any]:
    given = keras.tree.flatten(list(use.arguments.values()))
    return [x for x in given if is_float(x) and len(x.shape) > 2]


def with_rollouts(maps: list[Any], flow: Flow) -> list[Any]:
    """Follow each self-attention and pooling back through the self-attention that it reads.

    Where branches join, their rollouts are averaged.
    """
    above: dict[Map, set[Map]] = {}
    parents: dict[Map, list[Map]] = {}
    rolled: dict[Map, np.ndarray] = {}
    for one in (x for x in maps if isinstance(x, Map) and x.kind in ("self", "pooling")):
        sources = _sources(one, [x for x in above if x.kind == "self"], flow)
        above[one] = set(sources).union(*map(above.__getitem__, sources))
        parents[one] = [x for x in sources if not any(x in above[y] for y in sources)]
        own = rollout([one.weights]) if one.kind == "self" else one.weights.mean(axis=1)
        rolled[one] = own @ np.mean([rolled[x] for x in parents[one]], axis=0) if sources else own

    stacks: dict[Map, str] = {}
    for one, below in parents.items():
        readers = [x for x in parents if x.kind == "self" and parents[x] == below]
        stacks[one] = stacks[below[0]] if len(below) == 1 and readers == [one] else one.name

    def followed(one: Map) -> Map:
        is_last = not any(one in x for x in parents.values())
        through = rolled[one] if parents[one] else None
        return dataclasses.replace(one, rollout=through, stack=stacks[one], is_last=is_last)

    return [followed(x) if isinstance(x, Map) and x in parents else x for x in maps]


def _sources(one: Map, earlier: list[Map], flow: Flow) -> list[Map]:
    """Those of the earlier layers over the same steps that its keys come from."""
    alike = [x for x in earlier if (x.keys.shape, x.on_queries) == (one.keys.shape, one.on_queries)]
    # A layer that gives several self-attentions is a stack of them.
    direct = [x for x in alike if x.use == one.use or flow.one.uses[x.use].output is one.values]
    if direct or not alike:
        return direct
    found = flow.gradients(flow.keys_of(one))
    return [x for x in alike if found[x.use, "output"].any()]


def with_reach(maps: list[Any], flow: Flow) -> list[Any]:
    """Mark the queries whose results reach the model's output, such as a class token alone."""

    def marked(one: Map) -> Map:
        reached, (rows, count) = flow.reached.get((one.use, "output")), one.queries.shape
        if reached is None or not any(
            x.any() for (_, y), x in flow.reached.items() if y == "output"
        ):
            return one  # No gradient gets through this model.
        steps = reached.any(axis=-1)
        if steps.size % (rows * count):
            return one
        return dataclasses.replace(one, reach=steps.reshape(rows, -1, count).max(axis=1))

    return [marked(x) if isinstance(x, Map) and x.kind in ("self", "cross") else x for x in maps]


def with_variables(maps: list[Any], flow: Flow, shape: tuple[int, ...]) -> list[Any]:
    """Mark the layers whose keys are the channels of a `(batch, steps, channels)` input."""
    fitting = [
        x
        for x in maps
        if isinstance(x, Map) and x.keys.shape[1] == shape[2] > 1 and x.channels is None
        if len(getattr(x.values, "shape", ())) == 3 and x.kind != "channels"
    ]
    if not fitting:
        return maps
    name = flow.keys_of(fitting[0])
    factor = np.random.default_rng(0).normal(size=flow.reached[name].shape).astype("float32")
    factor[:, :-1] = 0
    found = flow.gradients(name, factor)
    inputs = [x for (kind, _), x in found.items() if kind == "input" and x.shape == shape]
    if not any(x[..., -1].any() and not x[..., :-1].any() for x in inputs):
        return maps  # The last key does not come from the last channel alone.
    return [dataclasses.replace(x, on_channels=True) if x in fitting else x for x in maps]
