import copy
import pickle
import unicodedata

import keras
import pytest
import sentencepiece
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_encoders import unigram

from keras_attn import Tokenizer

TEXTS = ["the cat sat on the mat", "the café is open", "我喜欢吃饺子", "我喜欢喝茶"] * 5


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(TEXTS)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="▁")), max_size=4))
def test_any_text_comes_back_composed(tokenizer, texts):
    composed = [unicodedata.normalize("NFC", text) for text in texts]
    assert tokenizer.decode(tokenizer.encode(texts)) == composed


def test_spaces_line_breaks_and_unseen_scripts_come_back(tokenizer):
    texts = ["  two  spaces ", "a\nb\tc", "", " ", "😀 שלום ไทย"]
    assert tokenizer.decode(tokenizer.encode(texts)) == texts


def test_the_graph_gives_the_ids_of_the_sentencepiece_library(tokenizer):
    library = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model)
    graph = tf.function(tokenizer.tokenize, input_signature=[tf.TensorSpec([None], tf.string)])
    assert graph(TEXTS[:4]).to_list() == library.encode([f" {text}" for text in TEXTS[:4]])


def test_frequent_words_become_one_piece_in_english_and_chinese(tokenizer):
    the, twice, chinese = tokenizer.encode(["the", "the the", "我喜欢"])
    assert twice == the * 2
    assert len(the) == len(chinese) == 1


def test_composed_and_decomposed_accents_get_the_same_ids(tokenizer):
    assert tokenizer.encode("caf\u00e9") == tokenizer.encode("cafe\u0301")


def test_lowercase_reaches_beyond_ascii():
    folding = Tokenizer.train(TEXTS, lowercase=True)
    assert folding.decode(folding.encode("CAFÉ ПРИВЕТ")) == ["café привет"]


def test_broken_text_is_replaced_and_spares_its_neighbours(tokenizer):
    ids = tokenizer.tokenize(tf.constant([b"a\xffb", b"cat"]))
    assert tokenizer.decode(ids.to_list()) == ["a\ufffdb", "cat"]
    assert tokenizer.decode(tokenizer.encode("a\ud800b")) == ["a?b"]


def test_one_very_long_line_is_learned_from():
    learned = Tokenizer.train(["zebra crossing " * 2000])
    assert len(learned.encode("zebra crossing")[0]) == 2


def test_vocab_size_is_an_upper_bound():
    assert Tokenizer.train(TEXTS, vocab_size=290).vocab_size == 290


def test_training_is_repeatable(tokenizer):
    assert Tokenizer.train(TEXTS).model == tokenizer.model


def test_a_used_tokenizer_can_be_copied_pickled_and_serialised():
    used = Tokenizer.train(TEXTS, lowercase=True)
    ids = used.encode("The cat")
    config = keras.saving.serialize_keras_object(used)
    copies = (
        copy.deepcopy(used),
        pickle.loads(pickle.dumps(used)),
        keras.saving.deserialize_keras_object(config),
    )
    assert [twin.encode("The cat") for twin in copies] == [ids] * 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tokenizer.train([]), "no text"),
        (lambda: Tokenizer.train(["", " \n"]), "no text"),
        (lambda: Tokenizer.train(["ab"], vocab_size=100), "at least 263"),
        (lambda: Tokenizer(TEXTS), "Tokenizer.train"),
    ],
)
def test_wrong_input_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("make", [lambda: Tokenizer.train(["good food"]), unigram])
def test_a_used_tokenizer_outlives_a_new_seed(make):
    tokenizer = make()
    ids = tokenizer.encode("good")
    keras.utils.set_random_seed(0)
    assert tokenizer.encode("good") == ids
