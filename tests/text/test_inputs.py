from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from keras_attn.text.inputs import as_labels, as_strings

TEXTS = ["café", "好", ""]


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        iter,
        np.array,
        lambda texts: np.array(texts, object)[:, None],
        lambda texts: np.array([text.encode() for text in texts]),
        lambda texts: list(np.array(texts)),
        lambda texts: pd.Series(texts, index=[9, 4, 7]),
        lambda texts: pd.Series(texts, dtype="category"),
        lambda texts: pd.DataFrame({"text": texts}),
    ],
)
def test_containers_give_plain_strings(make):
    strings = as_strings(make(TEXTS))
    assert strings == TEXTS
    assert {type(text) for text in strings} == {str}


def test_tensors_and_datasets():
    tf = pytest.importorskip("tensorflow")
    dataset = tf.data.Dataset.from_tensor_slices(TEXTS)
    for values in (tf.constant(TEXTS), list(tf.constant(TEXTS)), dataset, dataset.batch(2)):
        assert as_strings(values) == TEXTS
    assert as_strings(tf.constant("café")) == ["café"]
    assert as_labels(tf.data.Dataset.range(3).batch(2)) == ["0", "1", "2"]
    with pytest.raises(ValueError, match="never ends"):
        as_strings(dataset.repeat())
    with pytest.raises(ValueError, match="several parts"):
        as_strings(tf.data.Dataset.zip(dataset, dataset))


def test_a_lone_string_is_one_text():
    assert as_strings("hello") == as_strings(b"hello") == as_strings(np.array("hello")) == ["hello"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a", None], r"sources\[1\] is missing"),
        (pd.Series(["a", np.nan]), r"sources\[1\] is missing"),
        (pd.Series(["a", None], dtype="string"), r"sources\[1\] is missing"),
        ([3], r"sources\[0\] must be a string. Received int"),
        ([["a", "b"]], "Received list"),
        ([b"caf\xe9"], "not UTF-8"),
        (np.array([["a", "b"]]), r"shape \(1, 2\)"),
        (pd.DataFrame({"text": ["a"], "label": ["b"]}), "Pass one column"),
        ({"a", "b"}, "Received: set"),
        (None, "Received: NoneType"),
        (Path("train.csv"), "Read it first"),
    ],
)
def test_what_is_not_text_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        as_strings(values, "sources")


def test_labels_may_be_whole_numbers_or_booleans():
    assert as_labels([3, True, np.int8(-1), np.False_, 2.0]) == ["3", "True", "-1", "False", "2"]
    with pytest.raises(ValueError, match=r"labels\[1\] is missing"):
        as_labels(np.array([1, np.nan]))
    with pytest.raises(ValueError, match=r"0\.5"):
        as_labels([0.5])
