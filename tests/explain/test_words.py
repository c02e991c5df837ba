import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import ids, tokenizer

from keras_attn.explain.words import Word, as_text, join_pieces, sum_by_word, word_matrix


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Where is my CARD?", "Where|is|my|CARD|?"),
        ("(don't pay 3.14, e-mail me!)", "(|don't|pay|3.14|,|e-mail|me|!)"),
        ("今天卡丢了，ok", "今天|卡|丢|了|，|ok"),  # Only the first is a piece; the rest are bytes.
        ("שלום, Ωμέγας 👩‍💻", "שלום|,|Ωμέγας|👩‍💻"),
        ("น้ำดี", "น้|ำ|ดี"),  # A vowel or tone mark stays on its letter.
    ],
)
def test_pieces_join_into_words_as_they_were_written(text, expected):
    words = join_pieces(tokenizer(), ids(text)[0], text)
    assert [word.text for word in words] == expected.split("|")
    assert as_text(words) == text


def test_a_cut_inside_a_character_leaves_no_broken_bytes():
    pieces = ids("card 卡")[0][:-1]
    assert join_pieces(tokenizer(), pieces) == [Word("card", len(pieces), True)]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.text(st.sampled_from("aZ .,'卡。😀א\t\n\u200d9"), max_size=12))
def test_no_piece_and_no_character_is_lost(text):
    pieces = ids(text)[0]
    words = join_pieces(tokenizer(), pieces, text)
    assert "".join(word.text for word in words) == "".join(text.split())
    assert sum(word.pieces for word in words) == len(pieces)


def test_keys_are_summed_and_queries_averaged():
    words = [Word("ab", 2, True), Word("c", 1, True)]
    weights = np.array([[0.1, 0.2, 0.7], [0.5, 0.4, 0.1], [0.0, 0.2, 0.8]])
    np.testing.assert_allclose(sum_by_word(weights[0], words), [0.3, 0.7])
    np.testing.assert_allclose(word_matrix(weights, words, words), [[0.6, 0.4], [0.2, 0.8]])
