"""Kinds of attention, their tensors, and the fast paths with their sizes made small."""

import contextlib
import dataclasses
import functools
from typing import Any
from unittest import mock

import keras
import numpy as np
import pytest
from hypothesis import strategies as st
from keras import ops

from keras_attn.ops import alignment, rules
from keras_attn.ops.attention import Operands, Recipe
from keras_attn.ops.fast import bands, blocks, chunks, flash, fused, layout, paths
from keras_attn.ops.masks import mask_or_ones, real_positions
from keras_attn.ops.scores import additive_scores, dot_scores, mlp_scores
from keras_attn.patterns import Window

BLOCK, WINDOW, WIDTH = 4, 2, 3
EDGES = st.sampled_from([0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 2 * BLOCK + 1, 23])
LONG_EDGES = st.sampled_from([0, 1, BLOCK + 1, 39, 40, 41, 64])
on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs graphs")


@dataclasses.dataclass(frozen=True)
class Kind:
    recipe: Recipe
    heads: tuple[int, int] = (1, 1)  # Of queries, and of keys and values.
    causal: bool = False
    masks: tuple[str, ...] = ("query_mask", "key_mask")
    window: str | None = None  # How its centres lie.

    def operands(self, x):
        (_, _, queries, _), keys = ops.shape(x["query"]), ops.shape(x["key"])[2]
        own = [rules.Padding(x.get("query_mask"), x.get("key_mask"))]
        own += [rules.causal(queries, keys, keys - queries)] if self.causal else []
        own += [rules.Allowed(x["attention_mask"])] if "attention_mask" in x else []
        own += [rules.Added(x["attention_bias"])] if "attention_bias" in x else []
        own += [Downhill(x["levels"], x["heights"])] if "levels" in x else []
        if self.window:
            places = ops.cast(
                real_positions(mask_or_ones(x.get("key_mask"), x["key"], 2)), x["centres"].dtype
            )
            own.append(rules.Patterned(Window(WINDOW), (x["centres"],), (places,), self.window))
            own += [rules.Bell(1.0, x["centres"], places)] if self.window == "anywhere" else []
        parameters = tuple(x[name] for name in x if name.startswith("parameter"))
        return Operands(x["query"], x["key"], x["value"], parameters, tuple(own), x.get("seed"))


@dataclasses.dataclass(frozen=True)
class Downhill(rules.Rule):
    """A whole new rule: a query sees the keys that lie lower, and prefers those just below it."""

    levels: Any = rules.tensor("bq")  # noqa: RUF009
    heights: Any = rules.tensor("bk")  # noqa: RUF009
    hides_blocks = True

    def visible(self):
        return self.bias() < 0

    def bias(self):
        return rules.of_keys(self.heights) - rules.of_queries(self.levels)


AXES = {
    **layout.OPERANDS,
    **{"query_mask": "bq", "centres": "bq", "levels": "bq", "key_mask": "bk", "heights": "bk"},
    **{"attention_mask": "bhqk", "attention_bias": "bhqk"},
}
ADDITIVE = Recipe(additive_scores)
KINDS = {
    "bare": Kind(Recipe(), (2, 2), masks=()),
    "causal grouped": Kind(Recipe(), (4, 2), causal=True),
    "causal with a mask of pairs": Kind(Recipe(), (2, 2), True, ("key_mask", "attention_mask")),
    "additive with weights": Kind(dataclasses.replace(ADDITIVE, return_weights=True), causal=True),
    "mlp": Kind(Recipe(mlp_scores)),
    "hard": Kind(Recipe(align=alignment.straight_through), causal=True),
    "a rule of its own": Kind(Recipe(), (2, 1), masks=("key_mask", "levels", "heights")),
    "causal with a bias": Kind(Recipe(), (2, 2), True, ("query_mask", "attention_bias")),
    "window causal": Kind(Recipe(), (4, 2), causal=True, window="rising"),
    "window bare": Kind(Recipe(), masks=(), window="rising"),
    "window additive": Kind(ADDITIVE, window="rising"),
    "window with a mask of pairs": Kind(Recipe(), masks=("attention_mask",), window="rising"),
    "window predictive": Kind(Recipe(), window="anywhere"),
}


@contextlib.contextmanager
def small_sizes(block=48):
    with (
        mock.patch.dict(paths.LIMITS, dict.fromkeys(paths.LIMITS, paths.Limits(48, block, BLOCK))),
        mock.patch.object(bands, "band_size", return_value=BLOCK),
        mock.patch.multiple(chunks, _QUERIES=BLOCK, _KEYS=2, _CALL_SIZE=100),
        mock.patch.object(blocks, "KEY_RUN", 2),
        mock.patch.object(layout, "KEY_RUN", 2),
        mock.patch.object(flash, "_SIDE", BLOCK),
        mock.patch.object(fused, "has_kernel", return_value=False),
    ):
        yield


def make_tensors(kind, batch, queries, keys, seed=0, dtype="float32"):
    rng = np.random.default_rng(seed)
    heads, groups = kind.heads
    shapes = {
        "query": (batch, heads, queries, WIDTH),
        "key": (batch, groups, keys, WIDTH),
        "value": (batch, groups, keys, WIDTH),
    }
    if kind.recipe.score is not dot_scores:
        shapes["parameter_0"] = (WIDTH, 1)
    if kind.recipe.score is mlp_scores:
        shapes["parameter_1"] = (1,)
    tensors = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    real = rng.choice([0.0, 0.5, 0.9, 1.0], (batch, 1), p=[0.1, 0.3, 0.3, 0.3])
    masks = {
        "query_mask": rng.random((batch, queries)) < 0.8,
        "key_mask": rng.random((batch, keys)) < real,
        "attention_mask": rng.random((batch, 1, queries, keys)) < 0.7,
        "attention_bias": rng.normal(size=(batch, heads, queries, keys)).astype(dtype),
        "levels": (np.arange(queries) + rng.normal(size=(batch, queries))).astype(dtype),
        "heights": (np.arange(keys) + rng.normal(size=(batch, keys))).astype(dtype),
    }
    tensors |= {name: masks[name] for name in kind.masks}
    if kind.window:
        lengths = tensors.get("key_mask", np.ones((batch, keys))).sum(axis=1, keepdims=True)
        steps = np.cumsum(masks["query_mask"], axis=1) + rng.integers(-1, 3)
        ordered = np.minimum(steps, lengths - 1).astype("int32")
        anywhere = (lengths * rng.random((batch, queries)).round(1)).astype(dtype)
        tensors["centres"] = ordered if kind.window == "rising" else anywhere
    return {name: ops.convert_to_tensor(x) for name, x in tensors.items()}


def fast(recipe, operands, jit_compile="auto"):
    with small_sizes(600 if bands.band_of(operands) else 48):  # Each band is a row.
        return paths.route_for(operands, jit_compile)(recipe, operands)


def with_gradients(core, kind, tensors):
    """The results, and the gradients of a sum of their sines."""
    floats = {
        n: x for n, x in tensors.items() if "float" in keras.backend.standardize_dtype(x.dtype)
    }

    def run(floats):
        result = core(kind.recipe, kind.operands({**tensors, **floats}))
        results = (
            {"weights": result.weights}
            if kind.recipe.return_weights
            else {"context": result.context}
        )
        loss = sum(ops.sum(ops.sin(x)) for x in results.values())
        # Layers zero their output where this is False. None means that it is True throughout.
        active = ops.ones_like(ops.sum(next(iter(results.values())), -1))
        if result.active is not None:
            active = active * ops.cast(result.active, active.dtype)
        return loss, {**results, "active": active}

    if keras.backend.backend() == "jax":
        import jax

        gradients, results = jax.jit(jax.grad(run, has_aux=True))(floats)
    elif keras.backend.backend() == "torch":
        import torch

        loss, results = run({name: x.requires_grad_() for name, x in floats.items()})
        found = torch.autograd.grad(loss, [*floats.values()], materialize_grads=True)
        gradients = dict(zip(floats, found, strict=True))
    else:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(floats)
            loss, results = run(floats)
        gradients = tape.gradient(loss, floats, unconnected_gradients="zero")
        gradients = tf.nest.map_structure(tf.convert_to_tensor, gradients)
    return results | {f"gradient of {name}": x for name, x in gradients.items()}


def assert_same(found, expected, tolerance=3e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        got, wanted = (
            ops.convert_to_numpy(ops.cast(x[name], "float32")) for x in (found, expected)
        )
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, False, name, strict=True)


def as_graph(kind, tensors, core=fast, *, known="", xla=False):
    """`with_gradients` traced, knowing only the sizes whose letters are in `known`."""
    import tensorflow as tf

    specs = {}
    for name, x in tensors.items():
        letters = AXES.get(name, "." * len(x.shape))
        shape = [n if a in f".hg{known}" else None for a, n in zip(letters, x.shape, strict=True)]
        specs[name] = tf.TensorSpec(shape, x.dtype)
    function = functools.partial(with_gradients, core, kind)
    graph = tf.function(lambda tensors: function(tensors), autograph=False, jit_compile=xla)
    return graph.get_concrete_function(specs)


def operations(graph):
    definition = graph.graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    return {node.op.removeprefix("Stateless") for node in nodes}
