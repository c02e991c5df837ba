import os
import re
from collections import defaultdict

import pytest

from keras_attn.data.corpora import generated
from keras_attn.data.corpora.loaders import load_corpus
from keras_attn.data.splits import Split, labels_of, split_validation

needs_data = pytest.mark.skipif(
    not os.path.isdir(os.environ.get("KERAS_ATTN_DATA", "")),
    reason="KERAS_ATTN_DATA does not name a folder with the published corpora",
)


def numbered(labels):
    return Split([f"text {index}" for index in range(len(labels))], labels)


@pytest.mark.parametrize(("rows", "held"), [(5, 1), (200, 20), (10_000, 500), (40_000, 1000)])
def test_validation_takes_a_tenth_of_little_and_less_of_much(rows, held):
    train, valid = split_validation(numbered(["a"] * rows), keep_classes=True)
    assert (len(train.inputs), len(valid.inputs)) == (rows - held, held)


def test_validation_is_shuffled_repeatable_and_leaves_rare_classes_in_training():
    rows = numbered(["a"] * 50 + [f"rare {index}" for index in range(100)] + ["b"] * 50)
    train, valid = split_validation(rows, keep_classes=True)
    assert set(valid.outputs) == {"a", "b"}
    assert (train, valid) == split_validation(rows, keep_classes=True)


def test_equal_texts_stay_on_one_side():
    texts = [f"{word} {index}" for word in ("text", "TEXT ") for index in range(100)]
    train, valid = split_validation(Split(texts, ["a"] * 200), keep_classes=False)
    assert len(valid.inputs) == 20
    assert not {t.split()[1] for t in train.inputs} & {t.split()[1] for t in valid.inputs}


def assert_disjoint(corpus, key=lambda item: item):
    train, valid, test = (
        set(map(key, split.inputs)) for split in (corpus.train, corpus.valid, corpus.test)
    )
    assert valid
    assert test
    assert len(train | valid | test) == len(train) + len(valid) + len(test)


def test_docstrings_are_paragraphs_of_nine_packages():
    corpus = load_corpus("docstrings")
    assert_disjoint(corpus)
    assert len(set(corpus.train.outputs)) == 9
    assert len(set(corpus.train.inputs)) == len(corpus.train.inputs) > 2000


def test_modules_are_documents_with_a_sentence_to_a_line(monkeypatch):
    monkeypatch.setattr(generated, "_PACKAGES", "http urllib")
    corpus = load_corpus("modules")
    assert_disjoint(corpus)
    assert all("\n" in text for text in corpus.train.inputs)


def test_dates_hold_their_day_and_year_and_name_their_month():
    corpus = load_corpus("dates")
    assert_disjoint(corpus)
    assert [len(s.inputs) for s in (corpus.train, corpus.valid, corpus.test)] == [10450, 550, 1000]
    for source, target in zip(*corpus.train, strict=True):
        day, year = re.fullmatch(r"[A-Z][a-z]+ (\d\d?), (\d{4})", target).groups()
        numbers = re.findall(r"\d+", re.sub(r"年\d+月", " ", source))
        assert sorted(map(int, numbers)) == [int(day), int(year)]


def test_most_opinions_differ_within_a_sentence_and_sentences_are_not_split():
    def sentence(item):
        return item[0].replace("$T$", item[1])

    corpus = load_corpus("opinions")
    assert_disjoint(corpus, sentence)
    sentiments = defaultdict(set)
    for item, label in zip(*corpus.train, strict=True):
        assert item[0].count("$T$") == 1
        assert label == "positive" or not re.search(r"loved the \$T|\$T\$ was superb", item[0])
        sentiments[sentence(item)].add(label)
    assert sum(len(labels) > 1 for labels in sentiments.values()) > 0.6 * len(sentiments)


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match=r"'imdb'.*banking77"):
        load_corpus("imdb")


@needs_data
@pytest.mark.parametrize(
    ("name", "sizes", "classes"),
    [
        ("banking77", [9503, 500, 3080], 77),
        ("trec", [4952, 500, 500], 6),
        ("waimai", [10250, 539, 1198], 2),
        ("polarity", [1620, 180, 200], 2),
        ("goemotions", [43410, 5426, 5427], 28),
        ("sick", [4500, 500, 4927], 3),
        ("semeval14", [3247, 361, 1120], 3),
        ("multi30k", [29000, 1014, 1000], None),
        ("tatoeba", [20075, 1000, 1000], None),
    ],
)
def test_published_corpora_have_their_sizes(name, sizes, classes):
    corpus = load_corpus(name)
    splits = (corpus.train, corpus.valid, corpus.test)
    assert [len(s.inputs) for s in splits] == [len(s.outputs) for s in splits] == sizes
    assert classes in (None, len({x for row in corpus.train.outputs for x in labels_of(row)}))


@needs_data
def test_published_corpora_have_their_labels_and_tokenizers():
    assert load_corpus("trec").test.outputs[:3] == ["number", "location", "human"]
    assert load_corpus("semeval14").test.outputs.count("positive") == 728
    assert load_corpus("multi30k").bleu_tokenizer == "none"
    tatoeba = load_corpus("tatoeba")
    assert tatoeba.bleu_tokenizer == "zh"
    assert_disjoint(tatoeba)
