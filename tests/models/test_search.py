"""The laws of beam search, on a made-up model whose logits depend on the whole prefix."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import log_softmax

from keras_attn.text.models.search import NOT_FOUND, beam_search, distinct

START, END, WORDS, SIZE, STATES = 2, 3, (4, 5, 6), 7, 211


def random_tables(rows, seed=0):
    return 2 * np.random.default_rng(seed).normal(size=(rows, STATES, SIZE)).astype("float32")


def step(ids, tables, state, index):
    state = (state * SIZE + ids) % STATES
    return tf.gather(tables, state, batch_dims=1), state


def search(tables, limits, beam_size, alpha=0.6, step=step):
    state = tf.zeros(len(limits), tf.int32)
    ids, scores = beam_search(
        step, tables, state, tf.constant(limits), beam_size=beam_size, length_penalty=alpha
    )
    return [np.trim_zeros(row, "b").tolist() for row in ids.numpy()], scores.numpy()


def next_log_probabilities(table, prefix):
    state = 0
    for token in (START, *prefix):
        state = (state * SIZE + token) % STATES
    return log_softmax(table[state])


def score(table, tokens, alpha):
    total = sum(next_log_probabilities(table, tokens[:i])[token] for i, token in enumerate(tokens))
    return total / ((5 + len(tokens)) / 6) ** alpha


def test_a_beam_of_one_is_greedy():
    def greedy(table):
        tokens = []
        while len(tokens) < 7 and END not in tokens:
            tokens.append(END + int(next_log_probabilities(table, tokens)[END:].argmax()))
        return tokens if END in tokens else [*tokens, END]

    tables = random_tables(20)
    assert search(tables, [8] * 20, 1, alpha=2.0)[0] == [greedy(table) for table in tables]


@pytest.mark.parametrize("alpha", [0.0, 3.0])
def test_a_beam_wider_than_the_vocabulary_is_exhaustive(alpha):
    tables = random_tables(6)
    every = [[*words, END] for n in range(5) for words in itertools.product(WORDS, repeat=n)]
    best = [max(every, key=lambda tokens: score(table, tokens, alpha)) for table in tables]
    assert search(tables, [5] * 6, 120, alpha)[0] == best
    assert search(tables, [5] * 6, 1, alpha)[0] != best


@pytest.mark.parametrize("beam_size", [1, 10])
def test_each_score_is_a_fresh_scoring_up_to_the_first_end_token(beam_size):
    tables = random_tables(10)
    found, scores = search(tables, [9] * 10, beam_size, alpha=1.5)
    assert all(tokens.index(END) == len(tokens) - 1 for tokens in found)
    expected = [score(table, tokens, 1.5) for table, tokens in zip(tables, found, strict=True)]
    np.testing.assert_allclose(scores, expected, rtol=1e-5)


def test_a_row_does_not_depend_on_its_batch():
    tables, limits = random_tables(5), [1, 3, 12, 6, 2]
    tables[..., END] -= 4  # So that the limits bite.
    together = search(tables, limits, 3, alpha=3.0)[0]
    alone = [search(tables[[i]], limits[i : i + 1], 3, alpha=3.0)[0][0] for i in range(5)]
    assert together == alone
    assert together[0] == [END]
    assert all(len(tokens) <= limit for tokens, limit in zip(together, limits, strict=True))


def test_search_stops_once_no_open_hypothesis_can_win():
    indices = []

    def ending_at_the_third_step(ids, memory, state, index):
        indices.append(int(index))
        likely = END if index == 2 else WORDS[0]
        return 20 * tf.one_hot(tf.fill(tf.shape(ids), likely), SIZE), state

    found, _ = search(random_tables(1), [100], 4, step=ending_at_the_third_step)
    assert found == [[4, 4, END]]
    assert indices == [0, 1, 2]


@pytest.mark.parametrize("size", [640, 1001])
def test_in_a_large_vocabulary_the_search_keeps_the_likeliest_tokens(size):
    logits = np.random.default_rng(0).normal(size=(2, 20, size)).astype("float32")
    logits[..., :END] += 9  # Markers that lead, but may never be chosen.
    logits[..., END] -= 9
    logits[0, 0, -1] = logits[0, 1, 64] = 5

    def step(ids, memory, state, index):
        return tf.gather(memory, tf.minimum(index, 1), axis=1), state

    found, scores = search(logits.transpose(1, 0, 2), [3] * 20, 4, alpha=0.0, step=step)
    best = END + logits[..., END:].argmax(axis=-1)
    assert found == [[*pair, END] for pair in best.T]
    logs = log_softmax(logits, axis=-1)
    np.testing.assert_allclose(scores, logs[..., END:].max(-1).sum(0) + logs[1, :, END], 1e-5)


def searched(tables, limit, **options):
    state, limits = tf.zeros(len(tables), tf.int32), tf.fill([len(tables)], limit)
    return beam_search(step, tables, state, limits, beam_size=120, length_penalty=2.0, **options)


@pytest.mark.parametrize("size", [None, 1, 2, 3])
def test_the_best_few_without_repeats_are_those_of_an_exhaustive_search(size):
    def repeats(words):
        runs = [words[start : start + size] for start in range(len(words) - size + 1)]
        return len(set(runs)) < len(runs)

    tables = random_tables(6)
    tables[..., WORDS[0]] += 3  # So that the likeliest hypotheses repeat it.
    every = [words for n in range(5) for words in itertools.product(WORDS, repeat=n)]
    allowed = [[*words, END] for words in every if not (size and repeats(words))]
    ids, scores = searched(tables, 5, n_best=4, no_repeat_ngram=size)
    for table, found, found_scores in zip(tables, ids.numpy(), scores, strict=True):
        best = sorted(allowed, key=lambda tokens: -score(table, tokens, 2.0))[:4]
        assert [np.trim_zeros(row, "b").tolist() for row in found] == best
        np.testing.assert_allclose(found_scores, [score(table, x, 2.0) for x in best], rtol=1e-4)


@pytest.mark.parametrize(("name", "value"), [("length_penalty", -1.0), ("beam_size", 0)])
def test_options_that_would_break_the_search_are_refused(name, value):
    options = {"beam_size": 2, "length_penalty": 0.6, name: value}
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        beam_search(step, random_tables(1), tf.zeros(1, tf.int32), [3], **options)


def test_a_text_that_two_hypotheses_spell_counts_once():
    texts = tf.constant([["a", "a", "b", "c"], ["", "x", "y", "z"]])
    scores = tf.constant([[-1, -2, -3, -4], [0, -np.inf, -np.inf, -np.inf]], tf.float32)
    texts, scores = distinct(texts, scores, 2)
    assert texts.numpy().tolist() == [[b"a", b"b"], [b"", b""]]
    assert scores.numpy().tolist() == [[-1, -3], [0, NOT_FOUND]]
