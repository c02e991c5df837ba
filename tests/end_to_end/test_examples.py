"""Three examples for one short epoch. `test_encoder_example.py` runs the classifier.

`benchmarks/floors.py` checks how well they learn.
"""

import functools
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from c_loader import Loader
from eager_text import eagerly  # noqa: F401
from exporting import on_linux

import keras_attn
from keras_attn.cli import Corpus, Split, flags

EXAMPLES = Path(__file__).parents[2] / "examples"
OUT = Path("out")


@functools.cache
def short_corpus(name):
    whole = keras_attn.load_corpus(name)
    return Corpus(*(Split(*(x[:12] for x in split)) for split in whole[:3]))


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Returns a script's globals, to be changed before its `main` runs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--out", str(OUT), "--epochs", "1"])
    monkeypatch.setattr(flags, "load_corpus", short_corpus)
    monkeypatch.setattr(keras_attn, "export", mock.Mock(wraps=keras_attn.export))
    # A few eager steps take less time than tracing one.
    monkeypatch.setattr(keras.Model, "run_eagerly", property(lambda _: True, lambda *_: None))
    with mock.patch.dict(os.environ):
        yield lambda name: runpy.run_path(str(EXAMPLES / name))["main"].__globals__


def share_equal(found, expected):
    return np.mean(np.array(found) == expected)


def saved_and_exported():
    """The trained model, which the script must have saved, exported and explained."""
    model, folder = keras_attn.export.call_args.args
    saved = keras.saving.load_model(OUT / "model.keras")
    assert folder == OUT / "serving"
    assert int(saved.optimizer.iterations) > 0
    assert all(map(np.array_equal, saved.get_weights(), model.get_weights()))
    assert "<article" in (OUT / "attention.html").read_text("utf-8")
    return saved, model


def served(output, **inputs):
    with Loader() as loader:
        return loader.run((OUT / "serving" / "1").resolve(), **inputs)[output].tolist()


@on_linux
def test_the_translator_scores_its_predictions_and_keeps_its_penalty(script, monkeypatch, capsys):
    names = script("translate.py")
    names["LENGTH_PENALTIES"] = (1.4,)
    monkeypatch.setitem(keras_attn.TransformerTranslator.sizes["narrow"], "num_layers", 1)
    names["main"]()

    printed, (saved, model) = capsys.readouterr().out.splitlines(), saved_and_exported()
    sources, targets = short_corpus("dates").test
    predictions = (OUT / "predictions.txt").read_text("utf-8").split("\n")[:-1]
    translations = model.translate(sources)
    assert predictions == [" ".join(x.splitlines()) for x in translations]
    assert served("translation", text=sources) == translations
    exact, chrf, bleu = printed[-3:]
    right = share_equal(predictions, targets)
    assert (exact, chrf[:5], bleu[:5]) == (f"exactly right {right:.3f}", "chrF ", "BLEU ")
    assert "The model keeps length penalty 1.4." in printed
    assert saved.length_penalty == 1.4


def test_the_length_penalty_rises_for_as_long_as_bleu_does(script):
    words = {0.6: 4, 1.0: 5, 1.4: 6, 1.8: 5, 2.2: 7}  # BLEU punishes a short translation.
    model = mock.Mock()
    model.translate = lambda _, length_penalty: [" ".join("abcdefg"[: words[length_penalty]])]
    rows = Split(["source"], ["a b c d e f g"])
    assert script("translate.py")["choose_length_penalty"](model, Corpus(rows, rows, rows)) == 1.4


@on_linux
@pytest.mark.usefixtures("eagerly")
def test_the_aspect_example_scores_its_predictions(script, capsys):
    script("aspect.py")["main"]()
    (answers, score), (_, model) = capsys.readouterr().out.splitlines()[-2:], saved_and_exported()
    pairs, labels = short_corpus("opinions").test
    predictions = (OUT / "predictions.txt").read_text("utf-8").split()
    texts, aspects = map(list, zip(*pairs, strict=True))
    assert predictions == model.classify(texts, aspects)
    assert predictions == served("label", text=texts, aspect=aspects)
    assert score == f"accuracy {share_equal(predictions, labels):.3f}"
    assert "{'food': '" in answers


def test_the_caption_example_draws_where_it_looked(script, capsys):
    OUT.mkdir()
    (OUT / "model.keras").write_text("earlier")
    names = script("caption.py")
    make_images = names["make_images"]
    names["make_images"] = lambda part, count: make_images(part, count // 100)
    names["WarmupDecay"] = lambda peak, warmup, total_steps: peak
    names["main"]()

    on_digit, accuracy = capsys.readouterr().out.splitlines()[-2:]
    assert on_digit.startswith("weight on the digit being read 0.")
    assert accuracy.startswith("accuracy 0.")
    assert (OUT / "earlier" / "1" / "model.keras").read_text() == "earlier"
    assert (OUT / "attention.png").read_bytes().startswith(b"\x89PNG")
    assert "<article" in (OUT / "attention.html").read_text("utf-8")
    assert keras.saving.load_model(OUT / "model.keras").output_shape[1:] == (4, 10)
