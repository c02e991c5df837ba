from pathlib import Path

import pytest

from keras_attn.cli import read_corpus, script_parser

TRAIN = "text,label\n" + "".join(f"text {index},{'ab'[index % 2]}\n" for index in range(20))
PAIRS = "source,target\nyes,ja\nno,nein\n"
OWN = "--train train --test test"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(task, flags, **files):
        for name, content in files.items():
            Path(name).write_bytes(content.encode())
        parser = script_parser(task, "An example.")
        return read_corpus(parser, parser.parse_args(flags.split()), "opinions")

    return read


def test_defaults(run):
    args = script_parser("aspect", None).parse_args([])
    assert (args.out, args.epochs, args.seed) == (Path("runs/aspect"), None, 0)
    assert set(run("aspect", "").test.outputs) == {"negative", "neutral", "positive"}


def test_data_with_no_row_to_spare_goes_without_validation_and_says_so(run, capsys):
    train = "text,label\n" + "".join(f"text {n % 3},{'abc'[n % 3]}\n" for n in range(300))
    corpus = run("classify", OWN, train=train, test=train)
    assert (len(corpus.train.inputs), corpus.valid) == (300, ([], []))
    assert "there is no validation" in capsys.readouterr().err


def test_other_files_follow_the_training_files_spelling_and_pairs(run):
    test = "text,text_pair,label\nx,y,A\n"
    assert run("classify", OWN, train=TRAIN, test=test).test == (["x"], ["a"])
    train = "text,text_pair,label\nx,y,a\nz,y,b\n"
    assert run("classify", OWN, train=train).test == ([("x", "y")], ["a"])


def test_after_pairs_a_test_file_of_single_texts_never_gives_its_labels_as_texts(run, capsys):
    train = "text,text_pair,label\nx,y,a\nz,y,b\n"
    with pytest.raises(SystemExit, match="2"):
        run("classify", OWN, train=train, test="__label__a one text\n__label__b another\n")
    assert "found no pair column" in capsys.readouterr().err
    Path("folder/a").mkdir(parents=True)
    Path("folder/a/1.txt").write_text("one text")
    with pytest.raises(SystemExit, match="2"):
        run("classify", "--train train --test folder")
    assert "this is a folder" in capsys.readouterr().err


def test_validation_comes_from_training_and_every_test_record_is_kept(run, capsys):
    corpus = run("classify", OWN, train=TRAIN, test="text,label\nx,a\n,b\ny,\n\nz,new\n")
    assert corpus.test == (["x", "", "y", "z"], ["a", "b", "", "new"])
    assert (len(corpus.train.inputs), len(corpus.valid.inputs)) == (18, 2)
    assert capsys.readouterr().err.splitlines() == [
        "warning: test: kept 2 rows that lack a text or label (line 3, 4).",
        "warning: test: 1 of 4 rows have labels never seen in training, and count as wrong: 'new'.",
    ]


@pytest.mark.parametrize(
    "test",
    [
        'text\n"well, yes"\n""\nno\n',
        'text\nwell, yes\n""\nno\n',
        'id,text\n1,"well, yes"\n2,\n3,no\n',
        'id,text,label\n1,"well, yes",\n2,,\n3,no,\n',
        '{"text": "well, yes"}\n{"text": ""}\n{"text": "no"}\n',
        "well, yes\n\nno\n\n",
    ],
)
def test_a_test_file_may_have_no_labels(run, test):
    corpus = run("classify", f"{OWN} --label-column label", train=TRAIN, test=test)
    assert corpus.test == (["well, yes", "", "no"], ["", "", ""])


def test_sentences_that_each_have_a_comma_are_whole_texts(run, capsys):
    corpus = run("classify", OWN, train=TRAIN, test="Oh, it broke\nWell, it costs 1,000\n")
    assert corpus.test == (["Oh, it broke", "Well, it costs 1,000"], ["", ""])
    assert "each whole line is one text" in capsys.readouterr().err
    assert run("translate", OWN, train=PAIRS).test.outputs == ["", ""]


def test_a_table_with_spaces_after_its_commas_is_known_by_the_training_file(run):
    corpus = run("classify", OWN, train=TRAIN, test="it broke, a\nit works, b\n")
    assert corpus.test == (["it broke", "it works"], ["a", "b"])
    pairs = "a dog, ein Hund\na cat, eine Katze\n"
    assert run("translate", OWN, train=pairs, test=pairs).test.outputs == ["ein Hund", "eine Katze"]


@pytest.mark.parametrize(
    "other",
    [
        "de,en\nnein,no\n",
        "French;German;English\nnon;nein;no\n",
        '{"translation": {"de": "nein", "en": "no"}}',
    ],
)
def test_other_files_are_read_in_the_training_files_direction(run, other):
    corpus = run("translate", f"{OWN} --valid test", train="en,de\nyes,ja\n", test=other)
    assert corpus.test == corpus.valid == (["no"], ["nein"])


def test_a_strange_header_is_known_again_in_the_test_file(run):
    train = TRAIN.replace("text,label", "Satz,Art")
    assert run("classify", OWN, train=train, test="Satz\nwell, yes\n").test.inputs == ["well, yes"]


def test_a_known_label_shows_that_a_test_files_first_row_is_no_header(run):
    corpus = run("classify", OWN, train=TRAIN, test="it broke,a\n" + "it works,b\n" * 12)
    assert corpus.test.outputs == ["a"] + ["b"] * 12


def test_the_separator_and_the_quote(run):
    files = {"train": "'a|b'|ja\nno|nein\n", "test": "one, two\n"}
    corpus = run("translate", f"{OWN} --separator | --quote '", **files)
    assert sorted(corpus.train.inputs + corpus.valid.inputs) == ["a|b", "no"]
    assert corpus.test == (["one, two"], [""])


def test_a_validation_file_loses_only_unseen_classes(run):
    valid = "text,label\nx,a\ny,new\n"
    corpus = run("classify", f"{OWN} --valid valid", train=TRAIN, test=TRAIN, valid=valid)
    assert (len(corpus.train.inputs), corpus.valid) == (20, (["x"], ["a"]))


def test_aligned_files_and_the_bleu_tokenizer(run):
    files = {"en": "a\n\nb\nc\n", "zh": "一\n\n二\nOK\n"}
    corpus = run("translate", "--train en zh --test en zh", **files)
    assert corpus.test == (["a", "", "b", "c"], ["一", "", "二", "OK"])
    assert corpus.bleu_tokenizer == "zh"
    corpus = run("translate", "--train zh en --test zh")
    assert corpus.test == (["一", "", "二", "OK"], [""] * 4)
    assert corpus.bleu_tokenizer == "13a"


def test_columns_by_name_or_position(run):
    corpus = run(
        "translate", f"{OWN} --source-column 1 --target-column source", train=PAIRS, test=PAIRS
    )
    assert corpus.test == (["ja", "nein"], ["yes", "no"])


@pytest.mark.parametrize(
    "content",
    [
        "price of $T$ , ok\r\nrice\r\n1\r\n$T$ was cold\r\ntea\r\n-1\r\n",
        'aspect,text,label\nrice,"price of Rice , ok",positive\ntea,$T$ was cold,negative\n',
    ],
)
def test_aspect_files(run, content):
    assert run("aspect", OWN, train=content, test=content).test == (
        [("price of $T$ , ok", "rice"), ("$T$ was cold", "tea")],
        ["positive", "negative"],
    )


@pytest.mark.parametrize(
    ("task", "flags", "train", "message"),
    [
        ("classify", "--data multi30k", "", "invalid choice"),
        ("classify", "--train train", TRAIN, "both --train and --test"),
        ("classify", "--data trec --valid train", TRAIN, "cannot go with --data"),
        ("classify", "--epochs 0", "", "whole number from 1"),
        ("classify", "--seed -1", "", "whole number from 0"),
        ("classify", "--train train --test absent", TRAIN, "absent: there is no such file"),
        ("classify", f"{OWN} --encoding klingon", TRAIN, "klingon"),
        ("classify", OWN, "text,label\nx,a\ny,a\n", "single class"),
        ("classify", f"{OWN} --valid test", "text,label\nx,c\ny,d\n", "none of its labels"),
        ("translate", "--train train train train --test test", PAIRS, "two aligned files"),
        ("aspect", OWN, "$T$ a\ntea\n$T$ b\ntea\n1\n", "line 1: this record is out of step"),
        ("aspect", OWN, "text,aspect,label\ngood tea,rice,a\n", "line 2: the text does not hold"),
    ],
)
def test_mistakes_exit_with_a_message(run, capsys, task, flags, train, message):
    with pytest.raises(SystemExit) as caught:
        run(task, flags, train=train, test=TRAIN)
    assert caught.value.code == 2
    assert message in capsys.readouterr().err
