"""Score TF-IDF with logistic regression, the baseline in docs/results.md.

It trains on the same rows as the examples. The validation rows choose the regularisation, and
the threshold where a text has several labels.

Run: python benchmarks/tfidf.py [NAME ...]
"""

import argparse
import re
from functools import partial
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_union
from sklearn.preprocessing import MultiLabelBinarizer

from keras_attn import load_corpus
from keras_attn.data.splits import ASPECT_MARK, Corpus

NAMES = ("banking77", "trec", "waimai", "polarity", "semeval14", "goemotions", "sick")
STRENGTHS = (1, 10, 100)  # scikit-learn's C.
THRESHOLDS = np.arange(1, 20) / 20
NEAR = 3  # Words on each side of an aspect.


def words(text: str) -> list[str]:
    """Words and punctuation. Chinese has no spaces, so each of its characters is a word."""
    return re.findall(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+|\S", text.lower())


def view(number: int, item: Any) -> list[str]:
    """One of the three lists of words that stand for an aspect in its text, or for a pair."""
    if ASPECT_MARK in item[0]:
        before, _, after = map(words, item[0].partition(ASPECT_MARK))
        return [before + after, words(item[1]), before[-NEAR:] + after[:NEAR]][number]
    first, second = map(words, item)
    only_first = [word for word in first if word not in second]
    only_second = [word for word in second if word not in first]
    return [first + second, only_first, only_second][number]


def features(corpus: Corpus) -> list[Any]:
    """TF-IDF of words and of two words in a row, for the training, validation and test rows."""
    is_text = isinstance(corpus.train.inputs[0], str)
    readers: list[Any] = [words] if is_text else [partial(view, number) for number in range(3)]
    options = {"lowercase": False, "token_pattern": None, "ngram_range": (1, 2), "min_df": 2}
    union = make_union(
        *(TfidfVectorizer(tokenizer=x, sublinear_tf=True, **options) for x in readers)
    )
    train = union.fit_transform(corpus.train.inputs)
    return [train, union.transform(corpus.valid.inputs), union.transform(corpus.test.inputs)]


def accuracy(corpus: Corpus) -> float:
    train, valid, test = features(corpus)
    models = (LogisticRegression(C=x, max_iter=1000) for x in STRENGTHS)
    fitted = (model.fit(train, corpus.train.outputs) for model in models)
    best = max(fitted, key=lambda model: model.score(valid, corpus.valid.outputs))
    return best.score(test, corpus.test.outputs)


def macro_f1(corpus: Corpus) -> float:
    train, valid, test = features(corpus)
    as_columns = MultiLabelBinarizer().fit(corpus.train.outputs).transform
    score = partial(f1_score, average="macro", zero_division=0)
    tried = []
    for strength in STRENGTHS:
        model = OneVsRestClassifier(LogisticRegression(C=strength, max_iter=1000))
        found = model.fit(train, as_columns(corpus.train.outputs)).predict_proba(valid)
        true = as_columns(corpus.valid.outputs)
        tried += [(score(true, found >= x), model, x) for x in THRESHOLDS]
    _, best, threshold = max(tried, key=lambda row: row[0])
    return score(as_columns(corpus.test.outputs), best.predict_proba(test) >= threshold)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no corpus named {unknown[0]}. Choose from {', '.join(NAMES)}")
    print("| corpus | score |\n|---|---|")
    for name in names:
        corpus = load_corpus(name)
        if isinstance(corpus.train.outputs[0], list):
            print(f"| {name} | macro F1 {macro_f1(corpus):.3f} |", flush=True)
        else:
            print(f"| {name} | accuracy {accuracy(corpus):.3f} |", flush=True)


if __name__ == "__main__":
    main()
