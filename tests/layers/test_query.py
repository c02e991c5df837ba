"""The call that all query layers share."""

import keras
import numpy as np
import pytest
import reference as ref
import tensorflow as tf
from harness import (
    MaskProbe,
    arrays,
    assert_all_close,
    assert_close,
    bits,
    built,
    floats,
    normal,
    policy,
)
from layer_cases import QUERY_CASES, each

import keras_attn as ka
from keras_attn import BahdanauAttention, LocalAttention, LuongAttention, MultiHeadCrossAttention
from keras_attn.layers.core.masking import with_mask
from keras_attn.testing.backends import differentiate

SCORES = {"return_attention_scores": True}
IN_ANY_ORDER = ("gate", "own_score", "reinforce", "multi_bilinear", "cross_options")
every_kind = each(QUERY_CASES, *IN_ANY_ORDER, "location", "monotonic", "predictive")


def uniform_weights(queries, keys, batch=1, **options):
    """With equal scores, the weights show which keys are visible."""
    query, value = np.zeros((batch, queries, 2), "float32"), normal(batch, keys, 2)
    return LuongAttention("dot")(query, value, **SCORES, **options)[1]


@every_kind
def test_a_2d_query_is_one_step_of_its_own_row(case):
    layer, ((query, value), masks) = case.layer(), case.batch(np.nan, k=7)  # As many keys as rows.
    query, real = query[:, :1], masks["query_mask"][:, :1]
    output, weights = case.expect(layer, [query, value], {**masks, "query_mask": real})
    results = case.run(layer, [query[:, 0], value], {**masks, "query_mask": real[:, 0]})
    assert_all_close(results, [output[:, 0], weights[..., 0, :]])


@every_kind
def test_prepare_and_attend_step_by_step_equal_the_equations(case):
    layer, ((query, value), masks) = case.layer(), case.batch(np.nan)
    real = masks["query_mask"]
    output, weights = case.expect(layer, [query, value], masks)
    prepared = layer.prepare(value, value_mask=masks["value_mask"])
    for t in range(query.shape[1]):
        position = tf.constant(real[:, :t].sum(axis=1))
        results = layer.attend(query[:, t], prepared, position, query_mask=real[:, t], **SCORES)
        assert_all_close(results, [output[:, t], weights[..., t, :]])


@every_kind
def test_prepare_and_attend_equal_the_call_under_mixed_precision(case):
    with policy("mixed_bfloat16"):
        layer = case.layer()
    (query, value), masks = case.batch(np.nan)
    prepared = layer.prepare(value, value_mask=masks["value_mask"])
    results = layer.attend(query, prepared, query_mask=masks["query_mask"], **SCORES)
    assert_all_close(results, arrays(case.run(layer, [query, value], masks)), 0)


def test_prepare_and_attend_read_implicit_masks_and_pass_the_querys_on():
    case = QUERY_CASES["bahdanau"]
    layer, (tensors, masks) = case.layer(), case.batch(np.nan)
    query, value = map(with_mask, map(tf.constant, tensors), map(tf.constant, masks.values()))
    output = layer.attend(query, layer.prepare(value))
    assert_close(output, case.expect(layer, tensors, masks)[0])
    assert_close(MaskProbe()(output), masks["query_mask"])


def test_prepare_needs_a_built_layer():
    with pytest.raises(ValueError, match=r"`prepare`.*not built"):
        BahdanauAttention(3).prepare(normal(2, 3, 5))


@each(QUERY_CASES, "bahdanau", "general", "predictive", "cross_grouped")
def test_keys_may_differ_from_values_and_their_masks_are_anded(case):
    query, value, key = normal(1, 3, 13), normal(1, 5, 17), normal(1, 5, 7)
    layer = built(case.make(), query, value, key)
    value[0, 1] = key[0, 1] = value[0, 3] = key[0, 3] = np.nan
    output = layer(query, value, key, value_mask=bits("10111"), key_mask=bits("11101"))
    assert_close(
        output[0], case.equations(ref.Weights(layer), query[0], value[0, ::2], key[0, ::2])[0]
    )


def test_a_key_mask_needs_no_key():
    assert_close(uniform_weights(1, 3, key_mask=bits("101")), [[[1 / 2, 0, 1 / 2]]])


def test_keys_and_values_must_pair_up():
    with pytest.raises(ValueError, match="`key` and `value` must agree"):
        LuongAttention()(normal(2, 3, 5), normal(2, 7, 5), normal(2, 1, 5))


@each(QUERY_CASES, *IN_ANY_ORDER)
def test_a_grid_is_read_row_by_row(case):
    layer, ((query, value), masks) = case.layer(), case.batch(np.nan, k=2 * 3)
    grid = {**masks, "value_mask": masks["value_mask"].reshape(-1, 2, 3)}
    results = case.run(layer, [query, value.reshape(len(value), 2, 3, -1)], grid)
    assert_all_close(results, case.expect(layer, [query, value], masks))


def test_a_grid_of_unknown_size_in_a_functional_model():
    inputs = [keras.Input((2,)), keras.Input((None, None, 2))]
    model = keras.Model(inputs, LuongAttention("dot")(*inputs))
    grid = normal(3, 5, 7, 2)
    assert_close(model([np.zeros((3, 2)), grid]), grid.mean(axis=(1, 2)))


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (LocalAttention(2), {}),
        (LuongAttention("location", max_length=9), {}),
        (LuongAttention(), {"use_causal_mask": True}),
    ],
)
def test_what_depends_on_order_refuses_a_grid(layer, options):
    with pytest.raises(ValueError, match="`value` is a grid"):
        layer(normal(2, 3, 5), normal(2, 3, 3, 5), **options)


@pytest.mark.parametrize(
    ("queries", "keys", "visible"),
    [(1, 3, ["111"]), (2, 4, ["1110", "1111"]), (3, 2, ["00", "10", "11"])],
)
def test_a_causal_mask_aligns_at_the_last_key(queries, keys, visible):
    expected = bits(*visible) / np.maximum(bits(*visible).sum(axis=1, keepdims=True), 1)
    assert_close(uniform_weights(queries, keys, use_causal_mask=True)[0], expected)


@pytest.mark.parametrize("shape", [(2, 5, 7), (1, 5, 7), (2, 1, 7), (2, 3, 5, 7), (1, 3, 1, 7)])
def test_attention_masks_broadcast_and_join_the_other_masks(shape):
    allowed, real = normal(*shape) > 0, bits("1111100", "0111111")
    layer = MultiHeadCrossAttention(3, jit_compile=shape == (1, 3, 1, 7))  # Its scores are equal.
    masks = {"attention_mask": allowed, "value_mask": real, "use_causal_mask": True}
    _, weights = layer(np.zeros((2, 5, 3), "float32"), normal(2, 7, 3), **masks, **SCORES)

    visible = allowed if len(shape) == 4 else allowed[:, None]
    visible = visible & real[:, None, None] & np.tri(5, 7, 2, dtype=bool)
    expected = visible / np.maximum(visible.sum(axis=-1, keepdims=True), 1)
    assert_close(weights, np.broadcast_to(expected, (2, 3, 5, 7)))


def test_one_step_takes_a_2d_attention_mask():
    query, value = np.zeros((2, 1), "float32"), floats([[[2], [4]], [[6], [8]]])
    assert_close(LuongAttention("dot")(query, value, attention_mask=bits("11", "01")), [[3], [8]])


def test_nan_that_an_attention_mask_hides_everywhere_stays_out_of_the_output():
    query, value = floats([[[0], [np.nan]]]), floats([[[2], [np.nan], [4]]])
    output = LuongAttention("dot")(query, value, attention_mask=bits("101", "000")[None])
    assert_close(output, [[[3], [0]]])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.ones((3, 3), bool), "shape"),  # Rows by keys, or queries by keys?
        (np.ones((3, 3, 1), bool), "shape"),
        (np.ones((3, 2, 3), bool), "shape"),
        (np.ones((3, 2, 3, 3), bool), "shape"),
        (np.zeros((3, 3, 3), "float32"), "floating-point"),
    ],
)
def test_wrong_attention_masks_are_refused(mask, message):
    with pytest.raises(ValueError, match=f"`attention_mask`.*{message}"):
        uniform_weights(3, 3, batch=3, attention_mask=mask)


def test_mask_is_refused_beside_a_separate_value():
    with pytest.raises(ValueError, match="`mask` is for a lone input"):
        uniform_weights(3, 3, mask=bits("110"))


def test_a_list_of_inputs_is_refused():
    with pytest.raises(ValueError, match="separate arguments"):
        LuongAttention()([normal(2, 3, 5), normal(2, 3, 5)])


def test_dropout_zeroes_weights_scales_the_rest_and_returns_them_whole():
    # One-hot values make the output the dropped weights themselves.
    layer, value = LuongAttention("dot", dropout=0.25, seed=0), np.eye(50, dtype="float32")[None]
    output, weights = layer(np.zeros((1, 200, 50), "float32"), value, training=True, **SCORES)
    kept = np.asarray(output) > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    assert_close(output, kept / 50 / 0.75)
    assert_close(weights, np.full((1, 200, 50), 1 / 50))


@pytest.mark.parametrize("kind", ["dropout", "sampling"])
def test_attend_inherits_training_from_the_layer_around_it(kind):
    class Reader(keras.Layer):
        def __init__(self):
            super().__init__()
            options = {"dropout": 0.5} if kind == "dropout" else {}
            self.inner = (ka.LuongAttention if options else ka.HardAttention)(
                "dot", seed=1, **options
            )

        def build(self, shape):
            self.inner.build(shape)

        def call(self, x):
            return self.inner.attend(x, self.inner.prepare(x))

    reader, x = Reader(), normal(4, 9, 2)
    assert_close(reader(x), reader.inner(x))
    assert not np.allclose(reader(x, training=True), reader(x))


@pytest.mark.parametrize("kind", ["cross", "in halves", "bahdanau", "self", "stack"])
def test_what_an_attention_mask_hides_cannot_reach_the_gradients(kind):
    layer = {
        "bahdanau": ka.BahdanauAttention(3),
        "self": ka.MultiHeadSelfAttention(2),
        "stack": ka.TransformerStack(1, 2, 3, norm_first=True),
    }.get(kind) or ka.MultiHeadCrossAttention(2)
    clean, allowed = normal(2, 4, 6), np.ones((2, 4, 4), bool)
    clean[:, 3], allowed[..., 3] = 0, False
    allowed[:, 3] &= kind in ("self", "stack")
    built(layer, clean)

    def run(x):
        if kind == "in halves":
            return [layer.attend(x[0], layer.prepare(x[0]), attention_mask=allowed)[:, :3]]
        return [layer(x[0], attention_mask=allowed)[:, :3]]

    dirty = np.where(np.arange(4)[:, None] == 3, [np.nan, np.inf, -np.inf] * 2, clean).astype(
        "float32"
    )
    found, expected = (differentiate(run, [x], layer.trainable_weights) for x in (dirty, clean))
    assert_all_close(found, arrays(expected))


def test_a_nan_that_is_seen_stays_nan():
    value = np.array([[[1], [np.nan]]], "float32")
    output = ka.BahdanauAttention(3)(
        normal(1, 1, 2), value, attention_mask=np.ones((1, 1, 2), bool)
    )
    assert np.isnan(output).all()
