"""Blocks, bands and chunks against the whole score matrix, with their sizes made small."""

import dataclasses
import functools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from small_attention import (
    BLOCK,
    EDGES,
    KINDS,
    LONG_EDGES,
    WIDTH,
    Kind,
    as_graph,
    assert_same,
    fast,
    make_tensors,
    on_tensorflow,
    operations,
    small_sizes,
    with_gradients,
)

from keras_attn.ops import alignment, graphs
from keras_attn.ops.attention import Recipe, attend
from keras_attn.ops.fast import chunks, layout
from keras_attn.ops.scores import additive_scores

# JAX compiles each anew, and has code of its own only in the loop.
ON_JAX = ("causal grouped", "additive with weights", "a rule of its own", "window predictive")


@pytest.mark.parametrize("name", ON_JAX if keras.backend.backend() == "jax" else KINDS)
def test_at_known_lengths(name, paths_taken):
    kind = KINDS[name]
    tensors = make_tensors(kind, 3, *((41, 64) if kind.window else (7, 13)), seed=1)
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
        "window predictive",
    ],
)
@pytest.mark.slow
def test_at_lengths_unknown_when_tracing(name):
    kind = KINDS[name]
    graphs = [as_graph(kind, make_tensors(kind, 1, 2, 2), core) for core in (fast, attend)]
    assert "While" in operations(graphs[0]) - operations(graphs[1])
    lengths = LONG_EDGES if kind.window else EDGES

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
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
        ("window predictive", {"xla": True}, (2, 41, 64)),
        ("causal grouped", {"core": functools.partial(fast, jit_compile=True)}, (2, 9, 13)),
    ],
)
@pytest.mark.slow
def test_under_xla(name, options, sizes, paths_taken):
    kind = KINDS[name]
    tensors = make_tensors(kind, *sizes, seed=1)
    graph = as_graph(kind, tensors, **options)
    assert ("compiled" if "core" in options else "blocks") in paths_taken
    assert_same(graph(tensors), with_gradients(attend, kind, tensors))


@on_tensorflow
@pytest.mark.parametrize(("name", "queries"), [("mlp", 2 * BLOCK), ("additive with weights", 9)])
@pytest.mark.slow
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
    ("masks", "queries", "keys"),
    [((), 2 * BLOCK, 2 * BLOCK), (Kind.masks, 15, BLOCK + 1)],
)
@pytest.mark.slow
def test_causal_attention_by_flash_attention(masks, queries, keys, paths_taken):
    kind = Kind(Recipe(), (4, 2), causal=True, masks=masks)
    graph = as_graph(kind, make_tensors(kind, 1, queries, keys), known="qk")
    assert paths_taken == ["flash"]
    for seed in range(4):
        tensors = make_tensors(kind, 5, queries, keys, seed)
        assert_same(graph(tensors), with_gradients(attend, kind, tensors))


@on_tensorflow
@pytest.mark.parametrize(("name", "known"), [("causal grouped", 9), ("mlp", None)])
@pytest.mark.slow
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


@pytest.mark.parametrize(
    "name",
    ["causal grouped", *(pytest.param(x, marks=on_tensorflow) for x in ("mlp", "window bare"))],
)
def test_the_gradient_drops_the_weights_that_the_output_dropped(name):
    recipe = dataclasses.replace(KINDS[name].recipe, dropout=0.4)
    kind = dataclasses.replace(KINDS[name], recipe=recipe)
    tensors = make_tensors(kind, 2, *((41, 40) if kind.window else (9, 13)), seed=1)
    without = {"context": attend(recipe, kind.operands(tensors)).context}
    tensors["seed"] = keras.random.SeedGenerator(5).next()
    found = with_gradients(fast, kind, tensors)
    assert not np.allclose(
        *(ops.convert_to_numpy(x["context"]) for x in (found, without)), atol=0.1
    )

    def loss(moved):
        context = fast(recipe, kind.operands({**tensors, **moved})).context
        return np.sin(ops.convert_to_numpy(context).astype("float64")).sum()

    slopes = {n: ops.convert_to_numpy(found[f"gradient of {n}"]) for n in layout.OPERANDS}
    steps = {n: ops.convert_to_tensor(0.01 * x / np.linalg.norm(x)) for n, x in slopes.items()}
    up, down = (loss({n: tensors[n] + sign * x for n, x in steps.items()}) for sign in (1, -1))
    assert (up - down) / 0.02 == pytest.approx(sum(map(np.linalg.norm, slopes.values())), rel=5e-3)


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
@pytest.mark.parametrize("name", ["causal grouped", "mlp", "window predictive"])
def test_the_most_pairs_scored_at_once_grow_no_faster_than_the_length(name):
    def most_pairs(length):
        tensors, counts = make_tensors(KINDS[name], 1, length, length), []

        def counting(scores, seed):
            counts.append(np.prod(scores.shape))
            return alignment.soft(scores, seed)

        fast(dataclasses.replace(KINDS[name].recipe, align=counting), KINDS[name].operands(tensors))
        return max(counts)

    short = 80 if KINDS[name].window else 24
    assert most_pairs(2 * short) <= 2 * most_pairs(short)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_blocks_in_half_precision(dtype):
    kind = KINDS["causal grouped"]
    tensors = make_tensors(kind, 1, 7, 13, seed=1)
    tensors |= {name: ops.cast(tensors[name], dtype) for name in ("query", "key", "value")}
    found = with_gradients(fast, kind, tensors)
    assert {keras.backend.standardize_dtype(x.dtype) for x in found.values()} == {dtype}
    assert_same(found, with_gradients(attend, kind, tensors), 0.06)


@on_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path", "jit_compile"),
    [
        ("causal grouped", "blocks", False),
        ("causal grouped", "flash", "auto"),
        ("bare", "compiled", True),
    ],
)
def test_the_gradient_can_be_differentiated_again(name, path, jit_compile, paths_taken):
    import tensorflow as tf

    kind = KINDS[name]
    tensors = make_tensors(kind, 2, 9, 9, seed=1)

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
@pytest.mark.slow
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
