"""examples/predict.py, in this process, on models with random weights."""

import csv
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from eager_text import eagerly  # noqa: F401
from exporting import with_random_weights
from light_models import TOKENIZER, SmallClassifier
from tiny_encoders import tiny_encoder, write_checkpoint

from keras_attn import AspectClassifier, RecurrentTranslator, TextClassifier, cli
from keras_attn.cli import answers
from keras_attn.cli.outputs import as_text

pytestmark = pytest.mark.usefixtures("eagerly")

SCRIPT = Path(__file__).parents[2] / "examples" / "predict.py"
ODDS = np.array([[0.625, 0.75]])  # In place of a model's arithmetic, which is slow to trace.


@pytest.fixture
def predict(tmp_path, monkeypatch):
    def run(content, *flags, model="model.keras"):
        if not isinstance(model, str):  # Where the file is not the point, it would only take time.
            monkeypatch.setattr(cli, "load_text_model", mock.Mock(return_value=model))
            model = "model.keras"
        Path("new").write_text(content, "utf-8")
        with (
            mock.patch.dict(os.environ),
            mock.patch.object(sys, "argv", ["", model, "new", *flags]),
        ):
            runpy.run_path(str(SCRIPT), run_name="__main__")
        assert Path("answers.csv").read_bytes().startswith(b"\xef\xbb\xbf")
        with open("answers.csv", encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))

    monkeypatch.chdir(tmp_path)
    return run


def classifier(kind, *corpus):
    return with_random_weights(kind.for_corpus(*corpus, encoder=tiny_encoder()))


def test_every_record_gets_its_label_and_probabilities_in_order(predict, monkeypatch, capsys):
    monkeypatch.setattr(answers, "_ROWS_AT_ONCE", 2)
    model, texts = classifier(TextClassifier, ["a", "b"], ["=up", "down"]), ["=1+1", "", 'a,\n"好"']
    model.save("model.keras")
    header, *rows = predict('id,review,date\n1,=1+1,May\n2,,May\n3,"a,\n""好""",May\n', model=".")
    assert header == ["text", "label", "probability", "p(=up)", "p(down)"]
    assert [row[0] for row in rows] == ["'=1+1", *texts[1:]]
    expected = np.array(model(model.encode(texts)[0].to_tensor()))
    assert [row[1] for row in rows] == [["'=up", "down"][best] for best in expected.argmax(1)]
    found = np.array([row[2:] for row in rows], float)
    np.testing.assert_allclose(found, np.c_[expected.max(1), expected], atol=1e-5)
    out, err = capsys.readouterr()
    assert "3/3" in out
    assert err.splitlines() == ["warning: new: kept 1 row that lacks a text (line 3)."]


def test_pairs_aspects_and_several_labels_have_their_own_columns(predict):
    pairs = classifier(TextClassifier, [("a", "b")] * 2, [["x", "y"], []])
    aspects = classifier(AspectClassifier, ["a", "b"], ["a", "b"], ["x", "y"])
    for model in (pairs, aspects):
        model.probabilities = mock.create_autospec(model.probabilities, return_value=ODDS)
    assert predict("hypothesis\tpremise\nbad\tgood\n", model=pairs) == [
        ["text", "text_pair", "labels", "p(x)", "p(y)"],
        ["good", "bad", "x, y", "0.625", "0.75"],
    ]
    pairs.probabilities.assert_called_once_with([("good", "bad")])
    header, row = predict("good $T$\nfood\n\n", model=aspects)
    assert (header[:3], row[:3]) == (["text", "aspect", "label"], ["good food", "food", "y"])
    aspects.probabilities.assert_called_once_with(("good $T$",), ("food",))


def test_a_translator_writes_a_row_for_each_of_its_best_translations(predict):
    model = with_random_weights(RecurrentTranslator(TOKENIZER, width=4, units=2, max_length=4))
    header, *rows = predict("good\n\nbad\n", "--n-best", "3", "--no-repeat-ngram", "1", model=model)
    assert header == ["source", "translation", "score"]
    assert [row[0] for row in rows] == ["good"] * 3 + [""] + ["bad"] * 3
    assert len({row[1] for row in rows[:3]}) == 3
    assert rows[:3] == sorted(rows[:3], key=lambda row: -float(row[2]))


def test_a_hugging_face_classifier_takes_the_place_of_a_run(predict, monkeypatch):
    write_checkpoint(Path("cache"), labels=["up", "down"])
    download = mock.Mock(return_value="cache")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(TextClassifier, "probabilities", lambda self, texts: ODDS)
    header, row = predict("good\n", model="someone/classifier")
    assert download.call_args.args[0] == "someone/classifier"
    assert header == ["text", "label", "probability", "p(up)", "p(down)"]
    assert row == ["good", "down", "0.75", "0.625", "0.75"]
    monkeypatch.setattr(TextClassifier, "from_pretrained", lambda name, pairs: (name, pairs))
    assert answers.load_text_model(Path("cache"), pairs=True) == ("cache", True)
    with pytest.raises(FileNotFoundError, match="no such file"):
        answers.load_text_model(Path("cache/slip"))


def test_a_mistake_is_named_and_overwrites_nothing(predict, capsys):
    SmallClassifier().save("model.keras")
    keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]).save("other.keras")
    Path("answers.csv").write_text("earlier")
    for content, flags, model, message in [
        ("good", [], "absent.keras", "absent.keras: there is no such file"),
        ("good", [], "new", "new: Keras cannot open this"),
        ("good", [], "other.keras", "neither classifies nor translates"),
        ("good", ["--out", "./new"], "model.keras", "would overwrite new"),
        ("good", ["--out", "."], "model.keras", "a folder or a device"),
        ("good", ["--out", "model.keras"], ".", "--out names a model"),
        ("good", ["--out", "new/answers.csv"], ".", "Give another --out"),
        ("good", ["--n-best", "2"], "model.keras", "--n-best is not for the kind of model"),
        ("", [], "model.keras", "the file is empty"),
    ]:
        with pytest.raises(SystemExit):
            predict(content, *flags, model=model)
        assert message in capsys.readouterr().err
        assert (Path("answers.csv").read_text(), Path("new").read_text()) == ("earlier", content)


def test_ctrl_c_keeps_the_finished_rows_and_a_rerun_the_earlier_answers(predict, monkeypatch):
    def interrupt(model, inputs):
        if inputs == ["c"]:
            raise KeyboardInterrupt
        return classes(model, inputs)

    SmallClassifier().save("model.keras")
    classes = answers._classes
    monkeypatch.setattr(answers, "_ROWS_AT_ONCE", 2)
    monkeypatch.setattr(answers, "_classes", interrupt)
    Path("answers.csv").write_text("earlier")
    with pytest.raises(SystemExit, match="130"):
        predict("a\nb\nc\n")
    finished = Path("answers.partial.csv").read_text("utf-8-sig")
    assert [row[0] for row in csv.reader(finished.splitlines())] == ["text", "a", "b"]
    assert len(predict("a\n")) == 2
    assert Path("earlier/1/answers.csv").read_text() == "earlier"
    assert Path("earlier/1/answers.partial.csv").read_text("utf-8-sig") == finished


def test_only_what_a_spreadsheet_would_change_gets_an_apostrophe():
    changed = ["=A1", "+1", "- so so", "@me", " =1", "\tx", "＝1", "007", "1/2", "1e5", "1" * 16]
    changed += ["March 5, 2021", "5. März 2021", "Mar-21", "2021年3月5日", "3 pm", "true", "#N/A"]
    assert list(map(as_text, changed)) == [f"'{cell}" for cell in changed]
    kept = ["", "a=1", "5 stars", "-1", "0", "27", "好", "March", "5 may go", "true story", "#1"]
    assert list(map(as_text, kept)) == kept
