"""How a model's attention layers are joined. A subclassed model has no graph, so gradients tell."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.explain.answers import Target
from keras_attn.explain.batches import is_float
from keras_attn.explain.gradients import Pullback, differentiated
from keras_attn.explain.maps import Map, rollout
from keras_attn.explain.taps import embeddings, record_call, tapped
from keras_attn.explain.weights import Pass, is_ours, listen
from keras_attn.layers.core.lost_masks.graph import implicit_mask
from keras_attn.layers.core.masking import with_mask
from keras_attn.layers.core.recording import Use
from keras_attn.ops import backend


class Flow:
    """The gradients between the tensors of one pass, which runs again when first needed.

    A tensor is named ("model", n) or ("input", n), or by a use's key, a part of that use, and n.
    """

    def __init__(self, one: Pass) -> None:
        self.one = one

    def follow(self, maps: list[Map], series: tuple[int, ...] = (), reach: bool = True) -> None:
        """Fill in what the maps' `rollout`, `reach` and `on_channels` of a `series` are."""
        self._add_rollouts([x for x in maps if x.kind in ("self", "pooling")])
        if reach:
            self._add_reach([x for x in maps if x.kind in ("self", "cross")])
        if series and series[2] > 1:
            self._find_variables([x for x in maps if x.kind != "channels"], series)

    def times_gradients(self, target: Target) -> dict[str, Use]:
        """The uses, with the positive part of each weight times the target's gradient to it."""
        factor = np.zeros_like(self._traced[0]["model", target.number])
        factor.reshape(len(factor), -1)[range(len(factor)), target.cells] = target.signs
        slopes, uses = self._gradients(("model", target.number), factor), {}
        for key, use in self.one.uses.items():
            parts = enumerate(keras.tree.flatten(use.weights))
            weights = [np.maximum(x * slopes[key, "weights", n], 0) for n, x in parts]
            uses[key] = use._replace(weights=weights)
        return uses

    def _add_rollouts(self, maps: list[Map]) -> None:
        """Follow each back through the self-attention that it reads. Branches are averaged."""
        above: dict[Map, set[Map]] = {}
        parents: dict[Map, list[Map]] = {}
        rolled: dict[Map, np.ndarray] = {}
        for one in maps:
            sources = self._sources(one, [x for x in above if x.kind == "self"])
            above[one] = set(sources).union(*map(above.__getitem__, sources))
            parents[one] = [x for x in sources if not any(x in above[y] for y in sources)]
            rolled[one] = rollout([one.weights]) if one.kind == "self" else one.weights.mean(axis=1)
            if sources:
                merged = np.mean([rolled[x] for x in parents[one]], axis=0)
                one.rollout = rolled[one] = rolled[one] @ merged
        for one, below in parents.items():
            readers = [x for x in maps if x.kind == "self" and parents[x] == below]
            one.stack = below[0].stack if len(below) == 1 and readers == [one] else one.name
            one.is_last = not any(one in x for x in parents.values())

    def _sources(self, one: Map, earlier: list[Map]) -> list[Map]:
        """Those of the earlier layers over the same steps that its keys come from."""
        alike = [x for x in earlier if x.keys.shape == one.keys.shape]
        alike = [x for x in alike if x.on_queries == one.on_queries]
        # A layer that gives several self-attentions is a stack of them.
        direct = [x for x in alike if x.use == one.use or self.one.uses[x.use].output is one.values]
        if direct or not alike:
            return direct
        found = self._gradients(self._keys_of(one))
        return [x for x in alike if found[x.use, "output", 0].any()]

    def _add_reach(self, maps: list[Map]) -> None:
        found = [self._gradients(x) for x in self._traced[0] if x[0] == "model"] if maps else []
        if not any(x[key, "output", 0].any() for x in found for key in self.one.uses):
            return  # No gradient gets through this model.
        for one in maps:
            steps = np.any([x[one.use, "output", 0].any(axis=-1) for x in found], axis=0)
            if steps.size % one.queries.size == 0:
                one.reach = steps.reshape(len(one.queries), -1, one.queries.shape[1]).any(axis=1)

    def _find_variables(self, maps: list[Map], shape: tuple[int, ...]) -> None:
        """Keys are the channels of a series if the last comes from the last channel alone."""
        maps = [x for x in maps if x.keys.shape[1] == shape[2] and x.channels is None]
        if maps := [x for x in maps if len(getattr(x.values, "shape", ())) == 3]:
            name = self._keys_of(maps[0])
            factor = _noise(self._traced[0][name])
            factor[:, :-1] = 0
            found = self._gradients(name, factor)
            inputs = [x for key, x in found.items() if key[0] == "input" and x.shape == shape]
            for one in maps:
                one.on_channels = any(x[..., -1].any() and not x[..., :-1].any() for x in inputs)

    def _keys_of(self, one: Map) -> tuple:
        given = _sequences(self.one.uses[one.use])
        number = next((n for n, x in enumerate(given) if x is one.values), len(given) - 1)
        return (one.use, "argument", number) if given else (one.use, "output", 0)

    def _gradients(self, name: tuple, factor: np.ndarray | None = None) -> dict[tuple, np.ndarray]:
        """Of that tensor times `factor`. The default is noise, since a plain sum can be fixed."""
        values, pullback = self._traced
        factor = _noise(values[name]) if factor is None else factor
        return dict(zip(values, pullback(list(values).index(name), factor), strict=True))

    @functools.cached_property
    def _traced(self) -> tuple[dict[tuple, np.ndarray], Pullback]:
        model, leaves = self.one.model, keras.tree.flatten(self.one.inputs)
        floats = [n for n, x in enumerate(leaves) if is_float(x)]
        foreign = {use.layer for use in self.one.uses.values() if not is_ours(use.layer)}
        named: dict[tuple, Any] = {}

        def run(point: list[Any]) -> list[Any]:
            def tracked(_: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Any:
                vectors = call(*args, **kwargs)
                return vectors * ops.cast(point[-1], vectors.dtype)

            fed, joined = list(leaves), functools.partial(record_call, True)
            for n, x in zip(floats, point, strict=False):
                fed[n] = with_mask(x, implicit_mask(leaves[n]))
            with tapped(embeddings(model), tracked), tapped(foreign, joined):
                outputs, record = listen(model, keras.tree.pack_sequence_as(self.one.inputs, fed))
            groups: dict[tuple, Any] = {("input",): point[:-1], ("model",): outputs}
            for key, use in zip(self.one.uses, record, strict=True):
                groups[key, "argument"], groups[key, "weights"] = _sequences(use), use.weights
                groups[key, "output"] = use.output
            for name, group in groups.items():
                parts = enumerate(keras.tree.flatten(group))
                named.update({(*name, n): x for n, x in parts if is_float(x)})
            return list(map(ops.convert_to_tensor, named.values()))

        point = [ops.convert_to_numpy(leaves[n]).astype("float32") for n in floats]
        with backend.functions_run_eagerly():
            values, pullback = differentiated(run, [*point, np.ones((), "float32")], inner=True)
        return dict(zip(named, values, strict=True)), pullback


def _sequences(use: Use) -> list[Any]:
    given = keras.tree.flatten(list(use.arguments.values()))
    return [x for x in given if is_float(x) and len(x.shape) > 2]


def _noise(like: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).normal(size=like.shape).astype("float32")
