"""Layers that leave the padding out. test_combinations.py draws the options of a packed block."""

from unittest import mock

import keras
import numpy as np
import pytest
import reference as ref
from harness import MaskProbe, arrays, assert_all_close, assert_close, bits, built, normal
from keras import ops
from layer_cases import CASES, each

import keras_attn as ka
from keras_attn.ops import backend, sizes, target
from keras_attn.ops.fast import bins, groups, packing, paths
from keras_attn.testing import backends

BACKEND = keras.backend.backend()
pytestmark = pytest.mark.skipif(BACKEND == "jax", reason="JAX needs fixed shapes")
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="needs graphs")
MASK = bits("11111", "11000", "00111", "10101", "00000", "01000", "01101", "11110", "00001")
MEMORY_MASK = bits("110", "000", "111", "001", "101", "111", "010", "100", "011")
X = np.where(MASK[..., None], normal(9, 5, 6), np.nan).astype("float32")
MEMORY = np.where(MEMORY_MASK[..., None], normal(9, 3, 4, seed=1), np.nan).astype("float32")


@pytest.fixture(autouse=True)
def at_any_size():
    with mock.patch.dict(packing.LEAST_WORK, dict.fromkeys(packing.LEAST_WORK, 0)):
        yield


def decoder(**options):
    stack = ka.TransformerStack(2, 3, 7, cross_attention=True, causal=True, **options)
    return built(stack, X, MEMORY)


def decode(stack, x=X, memory=MEMORY, **options):
    return stack(x, memory, mask=MASK, memory_mask=MEMORY_MASK, **options)


def output_and_gradients(case, layer, tensors, masks, weights=False):
    def run(tensors):
        return case.run(layer, tensors, masks)[:1] if weights else [layer(*tensors, **masks)]

    return backends.differentiate(run, tensors, layer.trainable_weights)


@each(CASES, "self", "self_window_grouped_rotary", "cross_options", "block_decoder", "stack")
def test_the_equations_hold_and_the_gradients_are_those_of_the_whole_batch(case, paths_taken):
    layer, batch = case.layer(), case.batch(np.nan)
    whole = output_and_gradients(case, layer, *batch, weights=True)
    assert "groups" not in paths_taken
    found = output_and_gradients(case, layer, *batch)
    assert set(paths_taken) - {"fused"} == {"groups"}
    assert_close(found[0][0], case.expect(layer, *batch)[0], 1e-4)
    assert_all_close(found[1], arrays(whole[1]), 2e-4)


@on_tensorflow
@pytest.mark.slow
@each(CASES, "block_decoder")
def test_one_graph_takes_any_batch(case, paths_taken):
    layer = case.layer()
    graph = backends.trace(lambda *x: output_and_gradients(case, layer, *x), case.symbols())
    assert "groups" in paths_taken
    empty = [{axis: 0} for axis in ("b", *case.padded_axes)]
    for size in [{}, {"b": 1}, {"b": 19}, dict.fromkeys(case.padded_axes, 37), *empty]:
        batch = case.batch(np.nan, **size)
        whole = output_and_gradients(case, layer, *batch, weights=True)
        assert_all_close(graph(*batch), arrays(whole), 5e-4)
    tensors, masks = case.batch(np.nan)
    nothing = graph(tensors, {name: np.zeros_like(mask) for name, mask in masks.items()})
    assert not any(x.any() for x in arrays(nothing))


def test_a_stack_packs_once_and_works_on_few_more_than_the_real_tokens():
    stack = decoder(norm_first=True)
    network = stack.blocks[1].feed_forward
    with (
        mock.patch.object(packing, "_indices", wraps=packing._indices) as packings,
        mock.patch.object(network, "_hidden", wraps=network._hidden) as hidden,
    ):
        output = decode(stack)
    assert packings.call_count == 2  # The inputs and the memory.
    assert (MASK.sum(), tuple(hidden.call_args.args[0].shape)) == (22, (24, 1, 6))
    assert_close(MaskProbe()(output), MASK)
    expected = np.zeros(X.shape)
    for row, (real, seen) in enumerate(zip(MASK, MEMORY_MASK, strict=True)):
        inputs = ref.Weights(stack), X[row, real], MEMORY[row, seen]
        expected[row, real] = ref.stack(*inputs, heads=3, causal=True, norm_first=True)[0]
    assert_close(output, expected, 1e-4)


@pytest.mark.parametrize(("mask", "rows"), [(MASK, [2, 2, 2, 3]), (MASK | True, [9, 0, 0, 0])])
def test_rows_of_like_length_make_one_group(mask, rows):
    layer = built(ka.MultiHeadSelfAttention(2), X)
    x = np.nan_to_num(X)
    with mock.patch.object(groups, "_attend", wraps=groups._attend) as contexts:
        found = layer(x, mask=mask)
    assert [len(call.args[1]["real"]) for call in contexts.call_args_list] == rows
    assert_close(found, arrays(layer(x, mask=mask, return_attention_scores=True))[0])


def test_batches_that_are_known_to_be_by_length_are_not_packed(paths_taken):
    with target.resolved(by_length=True):
        decode(decoder())
    assert "groups" not in paths_taken


def test_a_separate_key_and_a_mask_on_one_side_only(paths_taken):
    query, key = normal(9, 5, 6), normal(9, 3, 2, seed=2)
    layer = built(ka.MultiHeadCrossAttention(2), query, MEMORY, key)
    output = arrays(layer(query, MEMORY, key, value_mask=MEMORY_MASK))[0]
    assert paths_taken.count("groups") == 1
    for row, seen in enumerate(MEMORY_MASK):
        inputs = ref.Weights(layer), query[row], MEMORY[row, seen], key[row, seen]
        assert_close(output[row], ref.cross_attention(*inputs, heads=2)[0])


def test_a_grid_comes_back_as_a_grid(paths_taken):
    block, grid = built(ka.TransformerBlock(2, 7), X), (3, 3, 5)
    output = block(X.reshape(*grid, 6), mask=MASK.reshape(grid))
    assert paths_taken.count("groups") == 1
    whole, _ = block(X.reshape(3, 15, 6), mask=MASK.reshape(3, 15), return_attention_scores=True)
    assert_close(output, ops.reshape(whole, (*grid, 6)))
    assert_close(MaskProbe()(output), MASK.reshape(grid))


def test_a_row_that_really_holds_nan_spoils_no_other():
    stack, x = decoder(), X.copy()
    x[0] = np.nan
    assert_close(decode(stack, x)[1:], decode(stack)[1:])


@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision(dtype, paths_taken):
    half, full = decoder(dtype=dtype), decoder()
    half.set_weights(full.get_weights())
    output = decode(half)
    assert "groups" in paths_taken
    assert keras.backend.standardize_dtype(output.dtype) == dtype.removeprefix("mixed_")
    assert_close(ops.cast(output, "float32"), decode(full), 0.1)


def test_no_two_groups_drop_alike(paths_taken, monkeypatch):
    monkeypatch.setattr(groups, "_FULL", 2)
    layer = built(ka.MultiHeadSelfAttention(2, dropout=0.5, seed=1), X)
    same = np.tile(normal(1, 5, 6), (8, 1, 1))
    output = arrays(layer(same, mask=np.ones((8, 5), bool), training=True))[0]
    assert paths_taken.count("groups") == 1
    assert len(np.unique(output.round(4), axis=0)) == 8


def test_weights_are_still_heard_from_every_block():
    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(2, 6, mask_zero=True)(ids)
    model = keras.Model(ids, ka.TransformerStack(2, 3, 7)(x))
    assert [x.shape for x in ka.attention_weights(model, MASK * 1).values()] == [(9, 3, 5, 5)] * 2


def test_a_part_of_the_users_own_gets_whole_rows():
    class Reversed(keras.Layer):
        def call(self, x):
            return ops.flip(x, 1)

    block = ka.TransformerBlock(2, 7)
    block.feed_forward = Reversed()
    assert_close(block(X, mask=MASK), block(X, mask=MASK, return_attention_scores=True)[0])


@on_tensorflow
@pytest.mark.slow
def test_second_derivatives(paths_taken):
    import tensorflow as tf

    stack = built(ka.TransformerBlock(3, 7, cross_attention=True, causal=True), X, MEMORY)

    def penalty(x, **options):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.sin(tf.nest.flatten(decode(stack, x, training=False, **options))[0])
            size = tf.square(inner.gradient(y, x))
        weights = stack.trainable_weights
        return [*map(tf.convert_to_tensor, outer.gradient(size, weights, None, "zero"))]

    expected = penalty(tf.constant(X), return_attention_scores=True)
    assert "groups" not in paths_taken
    assert_all_close(tf.function(penalty, autograph=False)(X), arrays(expected), 2e-3)
    assert "groups" in paths_taken


@on_tensorflow
@pytest.mark.slow
def test_second_derivatives_through_bins(paths_taken, monkeypatch):
    import tensorflow as tf

    monkeypatch.setattr(bins, "LEAST_WORK", 0)
    layer = built(ka.MultiHeadSelfAttention(2), X)

    def penalty(x, **options):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.sin(tf.nest.flatten(layer(x, mask=MASK, **options))[0])
            size = tf.square(inner.gradient(y, x))
        return outer.gradient(size, layer.trainable_weights)

    expected = penalty(tf.constant(X), return_attention_scores=True)
    found = tf.function(penalty, jit_compile=True, autograph=False)(X)
    assert_all_close(found, arrays(expected), 2e-3)
    assert "late" in paths_taken


@on_tensorflow
@pytest.mark.parametrize("where", ["gpu", "xla", "compiled core", "one row", "flash"])
def test_shapes_stay_fixed_where_they_must(where, paths_taken, monkeypatch):
    layer = built(
        ka.TransformerBlock(2, 7, causal=True, jit_compile=where == "compiled core" or "auto"), X
    )
    monkeypatch.setattr(backend, "gpu_visible", lambda: where == "gpu")
    if where == "flash":
        monkeypatch.setitem(paths.LIMITS, "causal scores", paths.Limits(8, 8, 4))
    rows = 1 if where == "one row" else None
    symbols = [keras.Input((5, 6), rows), keras.Input((5,), rows, dtype="bool")]
    backends.trace(lambda x, mask: layer(x, mask=mask), symbols, jit_compile=where == "xla")
    assert "groups" not in paths_taken
    assert ("flash" in paths_taken) == (where == "flash")


@on_tensorflow
@pytest.mark.slow
def test_an_export_for_a_server_packs_and_one_for_any_runtime_does_not(tmp_path):
    import tensorflow as tf

    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(2, 6, mask_zero=True)(ids)
    model = keras.Model(ids, ka.MultiHeadSelfAttention(2)(x))
    model.export(tmp_path / "any", verbose=False)
    served = ka.export(model, tmp_path / "server")
    for folder, packs in (tmp_path / "any", False), (served, True):
        assert (b"UnsortedSegmentSum" in (folder / "saved_model.pb").read_bytes()) == packs
    answer = tf.saved_model.load(served).signatures["serving_default"](tf.constant(MASK, "int32"))
    assert_close(*answer.values(), model(MASK * 1))


def test_counts_round_to_few_sizes_with_little_waste():
    counts = np.unique(np.geomspace(1, 2**20, 60).astype("int32"))
    rounded = np.array([int(sizes.rounded_count(ops.convert_to_tensor(n), 10**6)) for n in counts])
    assert (np.minimum(counts, 10**6) <= rounded).all()
    assert (rounded <= np.minimum(np.maximum(counts + 7, 1.125 * counts), 10**6)).all()
    near = {
        int(sizes.rounded_count(ops.convert_to_tensor(n), 10**6)) for n in range(1025, 2048, 50)
    }
    assert near == set(range(1152, 2049, 128))
