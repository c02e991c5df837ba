import keras
import numpy as np
import tensorflow as tf

from keras_attn.text.batches import length_batches

LENGTHS = np.random.default_rng(0).integers(1, 40, 300)
ROWS = (tf.ragged.constant([[i + 1] * n for i, n in enumerate(LENGTHS)]), np.arange(300))


def shuffled():
    return length_batches(ROWS, LENGTHS, max_rows=16, max_tokens=200, shuffle=True)


def row_numbers(batches):
    return [rows.numpy().tolist() for _, rows in batches]


def test_unshuffled_rows_keep_their_order_within_both_limits():
    ids = tf.ragged.constant([[1, 2, 3], [4], [], [5, 6], [7] * 9, [8]])
    batches = length_batches(
        ids, ids.row_lengths().numpy(), max_rows=3, max_tokens=6, shuffle=False
    )
    assert [batch.numpy().tolist() for batch in batches] == [
        [[1, 2, 3], [4, 0, 0]],
        [[0, 0], [5, 6]],
        [[7] * 9],
        [[8]],
    ]
    assert len(batches) == 4


def test_documents_are_padded_on_both_axes():
    ids = tf.ragged.constant([[], [[1, 2], [3]], [[4, 5, 6]]])
    (batch,) = length_batches(ids, np.zeros(3, int), max_rows=3, max_tokens=9, shuffle=False)
    assert batch.numpy().tolist() == [
        [[0, 0, 0], [0, 0, 0]],
        [[1, 2, 0], [3, 0, 0]],
        [[4, 5, 6], [0, 0, 0]],
    ]


def test_a_batch_of_empty_rows_has_one_step_of_padding():
    ids = tf.ragged.constant([[], []], tf.int32)
    (batch,) = length_batches(ids, np.zeros(2, int), max_rows=2, max_tokens=9, shuffle=False)
    assert batch.numpy().tolist() == [[0], [0]]


def test_a_shuffled_epoch_holds_every_row_once_with_little_padding():
    seen, cells = [], 0
    for ids, rows in shuffled().as_numpy_iterator():
        np.testing.assert_array_equal(ids[:, 0], rows + 1)
        np.testing.assert_array_equal((ids > 0).sum(1), LENGTHS[rows])
        assert ids.size <= 200
        seen.extend(rows)
        cells += ids.size
    assert sorted(seen) == list(range(300))
    assert cells < 1.1 * LENGTHS.sum()


def test_epochs_differ_and_follow_the_seed():
    def two_epochs(seed):
        keras.utils.set_random_seed(seed)
        batches = shuffled()
        return row_numbers(batches), row_numbers(batches)

    first, second = two_epochs(1)
    assert sorted(map(sorted, first)) != sorted(map(sorted, second))
    assert two_epochs(1) == (first, second)
    assert two_epochs(2)[0] != first
