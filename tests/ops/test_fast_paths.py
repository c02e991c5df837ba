"""Blocks, bands and chunks against the whole score matrix, with their sizes made small."""

import contextlib
import dataclasses
import functools
from typing import Any
from unittest import mock

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

from keras_attn.ops import alignment, graphs, rules
from keras_attn.ops.attention import Operands, Recipe, attend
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
def small_sizes():
    with (
        mock.patch.dict(paths.LIMITS, dict.fromkeys(paths.LIMITS, paths.Limits(48, 48, BLOCK))),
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
    with small_sizes():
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


@pytest.mark.parametrize("name", KINDS)
def test_at_known_lengths(name, paths_taken):
    kind = KINDS[name]
    tensors = make_tensors(kind, 3, *((41, 64) if kind.window else (9, 13)), seed=1)
    assert_same(*(with_gradients(core, kind, tensors) for core in (fast, attend)))
    in_bands = kind.window and "attention_mask" not in kind.masks
    assert paths_taken[0] == ("bands" if in_bands else "blocks")


@pytest.mark.skipif(keras.backend.backend() == "jax", reason="counts as it runs")
def test_blocks_score_only_the_keys_that_a_new_rule_shows():
    kind, pairs = KINDS["a rule of its own"], []
    tensors = make_tensors(kind, 1, 32, 32)
    # Each query is just above the first four keys.
    tensors |= {"levels": ops.full((1, 32), 3.5), "heights": ops.arange(32.0)[None]}

    def counting(scores, seed):
        pairs.append(scores.shape[3])
        return alignment.soft(scores, seed)

    context = fast(Recipe(align=counting), kind.operands(tensors)).context
    assert set(pairs) == {4}
    assert_same({"": context}, {"": attend(Recipe(), kind.operands(tensors)).context})


@on_tensorflow
@pytest.mark.parametrize(
    "name",
    [
        "causal with a mask of pairs",
        "additive with weights",
        pytest.param("window predictive", marks=pytest.mark.slow),
    ],
)
def test_at_lengths_unknown_when_tracing(name):
    kind = KINDS[name]
    graphs = [as_graph(kind, make_tensors(kind, 1, 2, 2), core) for core in (fast, attend)]
    assert "While" in operations(graphs[0]) - operations(graphs[1])
    lengths = LONG_EDGES if kind.window else EDGES

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, 5), lengths, lengths, st.integers(0, 99))
    def check(batch, queries, keys, seed):
        tensors = make_tensors(kind, batch, queries, keys, seed)
        assert_same(*(graph(tensors) for graph in graphs))

    check()


@on_tensorflow
@pytest.mark.parametrize(
    ("name", "options", "sizes"),
    [
        ("causal grouped", {"xla": True}, (3, 9, 13)),
        pytest.param("window predictive", {"xla": True}, (2, 41, 64), marks=pytest.mark.slow),
        ("causal grouped", {"core": functools.partial(fast, jit_compile=True)}, (2, 9, 13)),
    ],
)
def test_under_xla(name, options, sizes, paths_taken):
    kind = KINDS[name]
    tensors = make_tensors(kind, *sizes, seed=1)
    graph = as_graph(kind, tensors, **options)
    assert ("compiled" if "core" in options else "blocks") in paths_taken
    assert_same(graph(tensors), with_gradients(attend, kind, tensors))


@on_tensorflow
@pytest.mark.parametrize(("name", "queries"), [("mlp", 2 * BLOCK), ("additive with weights", 9)])
def test_additive_scores_in_compiled_chunks(name, queries, paths_taken):
    kind = KINDS[name]
    tensors = make_tensors(kind, 3, queries, 5, seed=1)
    with small_sizes():
        graph = as_graph(kind, tensors, known="qk")
    assert paths_taken[0] == "chunks"
    assert_same(graph(tensors), with_gradients(attend, kind, tensors))


@on_tensorflow
def test_chunks_have_one_shape_at_any_lengths_and_skip_what_no_query_sees(monkeypatch):
    import tensorflow as tf

    calls, shapes, run_shared = tf.Variable(0), set(), graphs.shared

    def counted(function, settings, tensors, xla=False):
        if function is chunks._scores:
            shapes.add(tuple(tuple(x.shape) for x in tensors.values()))
            calls.assign_add(1)
        return run_shared(function, settings, tensors, xla=xla)

    monkeypatch.setattr(graphs, "shared", counted)
    kind = KINDS["additive with weights"]
    graph = as_graph(Kind(kind.recipe), make_tensors(Kind(kind.recipe), 1, 2, 2))
    assert shapes == {((4, BLOCK, WIDTH), (4, 2, WIDTH), (WIDTH,))}

    def calls_for(real):
        tensors = make_tensors(Kind(kind.recipe), 2, 16, 16)
        tensors["query_mask"] = tensors["key_mask"] = tf.constant([np.arange(16) < real] * 2)
        calls.assign(0)
        graph(tensors)
        return int(calls)

    # A row is 4 by 8 chunks, of which 2 by 4 are real, and a call takes 4. One more gives shapes.
    assert calls_for(16) - calls_for(8) == 2 * (32 - 8) // 4


@on_tensorflow
@pytest.mark.parametrize(
    ("masks", "queries", "keys"), [((), 2 * BLOCK, 2 * BLOCK), (Kind.masks, 15, BLOCK + 1)]
)
def test_causal_attention_by_flash_attention(masks, queries, keys, paths_taken):
    kind = Kind(Recipe(), (4, 2), causal=True, masks=masks)
    graph = as_graph(kind, make_tensors(kind, 1, queries, keys), known="qk")
    assert paths_taken == ["flash"]
    for seed in range(4):
        tensors = make_tensors(kind, 5, queries, keys, seed)
        assert_same(graph(tensors), with_gradients(attend, kind, tensors))


@on_tensorflow
@pytest.mark.parametrize(
    ("name", "known"), [("causal grouped", 9), pytest.param("mlp", None, marks=pytest.mark.slow)]
)
def test_a_persistent_tape_around_a_graph(name, known):
    import tensorflow as tf

    kind = KINDS[name]
    tensors = make_tensors(kind, 2, 9, 9, seed=1)

    def context(core, key):
        return core(kind.recipe, kind.operands({**tensors, "key": key})).context

    spec = tf.TensorSpec((2, kind.heads[1], known, WIDTH))
    graph = tf.function(functools.partial(context, fast), [spec], autograph=False)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(tensors["key"])
        outputs = tf.sin(graph(tensors["key"])), tf.sin(context(attend, tensors["key"]))
    assert_same(*({"gradient": tape.gradient(y, tensors["key"])} for y in outputs))


@pytest.mark.parametrize("name", ["causal grouped", "mlp", "window bare"])
def test_the_gradient_drops_the_weights_that_the_output_dropped(name):
    recipe = dataclasses.replace(KINDS[name].recipe, dropout=0.4)
    kind = dataclasses.replace(KINDS[name], recipe=recipe)
    tensors = make_tensors(kind, 2, *((41, 40) if kind.window else (9, 13)), seed=1)
    without = with_gradients(fast, kind, tensors)
    tensors["seed"] = keras.random.SeedGenerator(5).next()
    found = with_gradients(fast, kind, tensors)
    assert not np.allclose(
        *(ops.convert_to_numpy(x["context"]) for x in (found, without)), atol=0.1
    )

    def loss(moved):
        context = fast(recipe, kind.operands({**tensors, **moved})).context
        return np.sin(ops.convert_to_numpy(context).astype("float64")).sum()

    for moving in ("query", "key", "value"):
        x, slope = tensors[moving], ops.convert_to_numpy(found[f"gradient of {moving}"])
        step = ops.convert_to_tensor(0.01 * slope / np.linalg.norm(slope))
        change = loss({moving: x + step}) - loss({moving: x - step})
        assert change / 0.02 == pytest.approx(np.linalg.norm(slope), rel=5e-3)


def test_no_two_blocks_drop_alike():
    ones = ops.ones((2, 1, 3 * BLOCK, 32))
    tensors = {
        "query": ones,
        "key": ops.ones((2, 1, 32, 32)),
        "value": ops.eye(32) + 0 * ones[:, :, :1],
    }
    tensors["seed"] = keras.random.SeedGenerator(5).next()
    kept = ops.convert_to_numpy(fast(Recipe(dropout=0.5), KINDS["bare"].operands(tensors)).context)
    assert len(np.unique(kept.reshape(-1, 32), axis=0)) == 2 * 3 * BLOCK
    assert np.mean(kept > 0) == pytest.approx(0.5, abs=0.06)


@on_tensorflow
@pytest.mark.parametrize("name", ["causal grouped", "mlp", "window bare", "window predictive"])
def test_the_most_pairs_scored_at_once_grow_no_faster_than_the_length(name):
    def most_pairs(length):
        tensors, counts = make_tensors(KINDS[name], 1, length, length), []

        def counting(scores, seed):
            counts.append(np.prod(scores.shape))
            return alignment.soft(scores, seed)

        fast(dataclasses.replace(KINDS[name].recipe, align=counting), KINDS[name].operands(tensors))
        return max(counts)

    assert most_pairs(160) <= 2 * most_pairs(80)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_blocks_in_half_precision(dtype):
    kind = KINDS["causal grouped"]
    tensors = make_tensors(kind, 2, 9, 13, seed=1)
    tensors |= {name: ops.cast(tensors[name], dtype) for name in ("query", "key", "value")}
    found = with_gradients(fast, kind, tensors)
    assert {keras.backend.standardize_dtype(x.dtype) for x in found.values()} == {dtype}
    assert_same(found, with_gradients(attend, kind, tensors), 0.06)


@on_tensorflow
@pytest.mark.parametrize(
    ("name", "path", "jit_compile"),
    [
        ("causal grouped", "blocks", False),
        ("causal grouped", "flash", "auto"),
        ("mlp", "chunks", "auto"),
        ("window causal", "bands", False),
        ("bare", "compiled", True),
    ],
)
def test_the_gradient_can_be_differentiated_again(name, path, jit_compile, paths_taken):
    import tensorflow as tf

    kind = KINDS[name]
    tensors = make_tensors(kind, 2, *((41, 64) if kind.window else (9, 9)), seed=1)

    def second(core):
        with tf.GradientTape() as tape:
            tape.watch(tensors["key"])
            penalty = tf.square(with_gradients(core, kind, tensors)["gradient of query"])
        return {"second": tf.convert_to_tensor(tape.gradient(penalty, tensors["key"]))}

    core = functools.partial(fast, jit_compile=jit_compile)
    with small_sizes():
        assert_same(tf.function(lambda: second(core), autograph=False)(), second(attend))
    assert path in paths_taken


@on_tensorflow
def test_the_gradient_can_be_differentiated_again_inside_a_branch():
    """As it is when lengths are unknown, and the path is chosen as the graph runs."""
    import tensorflow as tf

    query, key = np.random.default_rng(0).normal(size=(2, 2, 1, 9, WIDTH)).astype("float32")
    query, key, vector = tf.constant(query), tf.constant(key), tf.ones((WIDTH, 1))

    def second(scores):
        with tf.GradientTape() as outer:
            outer.watch(key)
            with tf.GradientTape() as inner:
                inner.watch(query)
                loss = tf.sin(scores())
            penalty = tf.square(inner.gradient(loss, query))
        return {"second": outer.gradient(penalty, key)}

    def in_a_branch(condition):
        def in_chunks():
            return chunks.additive_in_chunks(query * 1.0, key * 1.0, vector, wanted=None)

        return second(lambda: tf.cond(condition, in_chunks, lambda: tf.zeros((2, 1, 9, 9))))

    with small_sizes():
        found = tf.function(in_a_branch, autograph=False)(tf.constant(True))
    assert_same(found, second(lambda: additive_scores(query, key, vector)))
