"""The pure functions, on values that can be worked out on paper."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from keras_attn.ops import masks, positions, tensors
from keras_attn.ops.attention import Operands, Recipe, attend
from keras_attn.ops.fast import xla
from keras_attn.ops.noise import vary_seed
from keras_attn.ops.rules import Padding

MASK = tf.constant([[False, True, False, True, True], [False] * 5])


def test_positions_and_lengths_count_real_steps():
    assert_array_equal(masks.real_positions(MASK), [[0, 0, 1, 1, 2], [0] * 5])
    assert_array_equal(masks.real_lengths(MASK), [3, 0])


def test_a_row_is_empty_if_all_masked_or_of_length_zero():
    assert_array_equal(masks.non_empty(MASK, tf.ones((2, 5, 3))), [True, False])
    assert_array_equal(masks.non_empty(None, tf.ones((2, 0, 3))), [False, False])
    assert masks.non_empty(None, tf.ones((2, 5, 3))) is None


@pytest.mark.parametrize(("steps", "expected"), [(0, [[0]]), (1, [[1]]), (2, [[1, 1]])])
def test_at_least_one_fills_only_an_empty_axis(steps, expected):
    traced = tf.function(tensors.at_least_one, input_signature=[tf.TensorSpec((None, None))])
    for function in (tensors.at_least_one, traced):
        assert function(tf.ones((1, steps))).numpy().tolist() == expected


def test_neighbouring_heads_share_a_group():
    left, right = tf.reshape([1.0, 2, 3, 4], (1, 4, 1, 1)), tf.reshape([10.0, 100], (1, 2, 1, 1))
    assert_array_equal(tf.squeeze(tensors.grouped_matmul(left, right)), [10, 20, 300, 400])


def test_rotation_pairs_the_two_halves_of_a_head():
    turned = positions.rotate(tf.constant([[[[1.0, 2, 0, 0]]]]), [tf.constant([[100]])], 4)
    expected = [np.cos(100), 2 * np.cos(1), np.sin(100), 2 * np.sin(1)]
    assert_allclose(tf.squeeze(turned), expected, atol=1e-6)


def test_streams_and_steps_give_distinct_seeds():
    seeds = [
        tuple(vary_seed(tf.constant([7, call]), stream=stream, step=step).numpy())
        for call, stream, step in np.ndindex(3, 2, 3)
    ]
    assert len(set(seeds)) == len(seeds)


def test_a_hidden_key_gets_nothing_however_well_it_scores():
    key = tf.reshape([1e15, -1e15, -1e15], (1, 1, 3, 1))
    value = tf.reshape([99.0, 2, 4], (1, 1, 3, 1))
    operands = Operands(
        tf.ones((1, 1, 1, 1)), key, value, rules=(Padding(keys=tf.constant([[False, True, True]])),)
    )
    attended = attend(Recipe(return_weights=True), operands)
    assert_array_equal(tf.squeeze(attended.weights), [0, 0.5, 0.5])
    assert tf.squeeze(attend(Recipe(), operands).context) == 3


def test_batches_of_sentences_take_few_compilations_and_waste_little():
    # As in Multi30k: 1,800 tokens to a batch, and lengths around 17.
    lengths = np.sort(np.random.default_rng(0).lognormal(2.85, 0.3, 300).astype(int)).tolist()
    shapes = np.array([(1800 // n, n, n) for n in lengths])
    columns = zip("bqk", shapes.T.tolist(), strict=True)
    rounded = np.array([[xla.round_up(a, n, xla.CORE_SIZES) for n in x] for a, x in columns]).T
    assert (rounded >= shapes).all()
    assert len(np.unique(rounded, axis=0)) <= 21
    assert rounded.prod(1).sum() < 1.5 * shapes.prod(1).sum()
