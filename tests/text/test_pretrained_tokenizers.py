"""On vocabularies small enough to split by eye. tests/oracles compares with `transformers`."""

import pickle

import pytest
from tiny_encoders import unigram, wordpiece


def pieces(tokenizer, texts, **options):
    rows = tokenizer.encode(texts, **options)
    return [" ".join(tokenizer.vocabulary[number] for number in row) for row in rows]


def test_wordpiece_normalises_splits_and_takes_the_longest_pieces():
    expected = {
        "The CAFÉ,cards!": "the cafe , card ##s !",
        "go\u200bod\x00\u3000好好bad": "good 好 好 bad",
        "good😀 is": "[UNK] is",
        "a" * 101: "[UNK]",
        "bad[MASK] food": "bad [MASK] food",
    }
    assert pieces(wordpiece(), list(expected)) == [f"[CLS] {x} [SEP]" for x in expected.values()]
    assert pieces(wordpiece(), "") == ["[CLS] [SEP]"]
    assert wordpiece().encode([]) == []
    cased = wordpiece(lowercase=False, strip_accents=False)
    assert pieces(cased, "The café cafe") == ["[CLS] [UNK] [UNK] cafe [SEP]"]


def test_unigram_takes_the_likeliest_pieces_and_of_two_orders_the_longer_piece_last():
    found = pieces(unigram(), ["good\n cards", "the 好好", "xxx"])
    assert found == ["<s> ▁good ▁card s </s>", "<s> ▁the ▁ <unk> </s>", "<s> ▁ x xx </s>"]


def test_a_pair_loses_the_end_of_its_longer_text_first():
    pairs = [("a b c d e", "f"), ("a", "b c d e f"), ("a b c", "d e f"), ("", "")]
    assert pieces(wordpiece(), pairs, max_length=7) == [
        "[CLS] a b c [SEP] f [SEP]",
        "[CLS] a [SEP] b c d [SEP]",
        "[CLS] a b [SEP] d e [SEP]",
        "[CLS] [SEP] [SEP]",
    ]
    with pytest.raises(ValueError, match="counts the markers too, so it must be at least 5"):
        wordpiece().encode(pairs, max_length=4)


def test_the_second_text_has_its_own_type_only_in_bert():
    for tokenizer, types in ((wordpiece(), [0, 0, 0, 1, 1]), (unigram(), [0] * 6)):
        ids = tokenizer.encode([("good", "bad")])
        assert tokenizer.token_types(ids).numpy().tolist() == [types]


def test_padding_is_the_tokenizers_own_unless_it_is_traded_for_zero():
    assert unigram().encode(["good", ""], pad=True) == [[0, 4, 2], [0, 2, 1]]
    assert unigram().with_zero_padding().encode(["good", ""], pad=True) == [[1, 4, 2], [1, 2, 0]]


def test_a_used_tokenizer_can_be_pickled():
    tokenizer = wordpiece()
    assert tokenizer.encode("cards") == pickle.loads(pickle.dumps(tokenizer)).encode("cards")
