import pytest
import tensorflow as tf

from keras_attn.text.models.document_classifier import split_sentences, wrap_sentences

split_in_graph = tf.function(split_sentences, input_signature=[tf.TensorSpec([None], tf.string)])


@pytest.mark.parametrize(
    ("document", "sentences"),
    [
        ("One. Two!  Three? Four", ["One.", "Two!", "Three?", "Four"]),
        ("a line\r\n\r\nanother\rlast\n", ["a line", "another", "last"]),
        ('He said "Stop." Then left...  Really?!', ['He said "Stop."', "Then left...", "Really?!"]),
        ("很好吃。太慢了！！“真的？”是的", ["很好吃。", "太慢了！！", "“真的？”", "是的"]),
        ("Dr. Li paid 3.50 at example.com, e.g. today.", None),
        ("a\x00b", ["a b"]),
        (" \n\u3000", []),
        ("", []),
    ],
)
def test_sentences_end_at_line_breaks_and_stops(document, sentences):
    before, found, after = split_in_graph(["x. y", document, "z"]).to_list()
    assert [text.decode() for text in found] == ([document] if sentences is None else sentences)
    assert (before, after) == ([b"x.", b"y"], [b"z"])


def test_a_long_sentence_goes_on_as_new_ones():
    ids = tf.ragged.constant([[[1, 2, 3, 4, 5], [6]], [], [[7, 8]]])
    assert wrap_sentences(ids, 2).to_list() == [[[1, 2], [3, 4], [5], [6]], [], [[7, 8]]]
