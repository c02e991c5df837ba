"""Files with several labels for a text, or with two texts for a label."""

import pandas as pd
import pytest

from keras_attn import read_labelled
from keras_attn.data.splits import Split, hold_out

EXPECTED = ["So good", "Oh no", "A door"], [["joy", "fear"], ["fear"], []]
IN_ONE_CELL, IN_COLUMNS = {"label_separator": ","}, {"label_column": ["joy", "fear"]}


@pytest.fixture
def read(tmp_path):
    def reader(content, **options):
        (tmp_path / "file").write_text(content, "utf-8")
        return read_labelled(tmp_path / "file", **options)

    return reader


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('text,labels\nSo good,"joy, fear,joy"\nOh no,"fear,"\nA door,\n', IN_ONE_CELL),
        ("text;label\nSo good;joy|fear\nOh no;fear\nA door;\n", {"label_separator": "|"}),
        ("text\tlabel\nSo good\t['joy', 'fear']\nOh no\t[\"fear\"]\nA door\t[]\n", IN_ONE_CELL),
        ("text\tlabel\nSo good\t['joy' 'fear']\nOh no\t[fear]\nA door\t[]\n", IN_ONE_CELL),
        ("__label__joy __label__fear So good\n__label__fear Oh no\nA door\n", IN_ONE_CELL),
        ("id,fear,text,joy\n1,1,So good,1\n2,1,Oh no,0\n3,0,A door,0\n", IN_COLUMNS),
        ("Text;joy;fear\nSo good;TRUE;1,0\nOh no;;x\nA door;no\n", IN_COLUMNS),
        ("text,joy,fear\nSo good,1,1\nOh no,0,1\nA door,0,0\n", {"label_column": [1, 2]}),
        ("text,a,b\nSo good,joy,fear\nOh no,,fear\nA door,,\n", {"label_column": ["a", "b"]}),
    ],
)
def test_every_way_to_write_several_labels_gives_the_same_lists(read, content, options):
    assert read(content, **options) == EXPECTED


def test_lists_in_json_and_parquet_keep_a_separator_inside_a_label(tmp_path):
    table = pd.DataFrame({"text": ["a", "b"], "labels": [["food, drink", 'a "x"'], []]})
    table.to_json(tmp_path / "json", orient="records", lines=True)
    table.to_parquet(tmp_path / "parquet")
    for name in ("json", "parquet"):
        assert read_labelled(tmp_path / name, **IN_ONE_CELL)[1] == table["labels"].tolist()
        with pytest.raises(ValueError, match=r"several values.*give , as label_separator="):
            read_labelled(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,joy,fear\na,1,0\nb,0,2\n", IN_COLUMNS, "line 3: the column 'fear' has '2'"),
        ("text,joy,fear\na,0.7,0.2\n", IN_COLUMNS, "line 2: the column 'joy' has '0.7'"),
        ("text,joy,fear\na,0,0\n", IN_COLUMNS, "no row has a label"),
        ("text,joy\na,1\n", IN_COLUMNS, "'fear' is not one column of its own"),
        ("text,label\na,x\n", {"label_separator": ""}, "label_separator must be text"),
        ("text,label\na,x\n", {"pair_column": "other"}, "Give pair_column="),
    ],
)
def test_what_cannot_be_read_with_confidence_is_refused(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_a_pair_is_a_tuple_and_needs_both_texts(read):
    content = "label,sentence_B,sentence_A\nyes,It runs,A dog runs\nno,,A cat\n"
    with pytest.warns(UserWarning, match="skipped 1 row that lacks a text or pair or label"):
        assert read(content, pair_column="sentence_B") == ([("A dog runs", "It runs")], ["yes"])
    content = "A dog runs\tIt runs\tyes\nA cat sits\tIt runs\tyes\n"
    assert read(content, pair_column=1)[0] == [("A dog runs", "It runs"), ("A cat sits", "It runs")]


@pytest.mark.parametrize("names", ["text,text_pair", "premise,hypothesis", "sentence1,sentence2"])
def test_a_second_text_is_found_by_its_name(read, names):
    content = f"{names},label\nA dog runs,It runs,yes\n"
    assert read(content) == ([("A dog runs", "It runs")], ["yes"])
    assert read(content, text_column=0) == (["A dog runs"], ["yes"])


def test_every_label_keeps_a_training_row():
    rows = Split([f"text {n}" for n in range(20)], [["all", f"own {n % 15}"] for n in range(20)])
    rest, held = hold_out(rows, 10, keep_classes=True)
    assert len(held.inputs) == 5
    assert len({label for labels in rest.outputs for label in labels}) == 16
