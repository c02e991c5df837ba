"""The example scripts, run as a user runs them. `training/` runs them on a user's files."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import keras
import tensorflow as tf

import keras_attn
from keras_attn.data.splits import Split

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(script, out, *flags):
    """The script's output and its predictions, as lines. Every script also writes a page."""
    command = [sys.executable, *map(str, (EXAMPLES / script, "--out", out, *flags))]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr[-3000:]
    printed = done.stdout.splitlines()
    assert "<article>" in (out / "attention.html").read_text("utf-8")
    predictions = out / "predictions.txt"
    return printed, predictions.exists() and predictions.read_text("utf-8").split("\n")[:-1]


def load(script):
    """A script's names, in this process, which saves importing TensorFlow again."""
    with mock.patch.dict(os.environ):
        return runpy.run_path(str(EXAMPLES / script))


def check_model_and_export(out, method, output, texts, predictions):
    """This is not the process that wrote them."""
    assert getattr(keras.saving.load_model(out / "model.keras"), method)(texts) == predictions
    served = tf.saved_model.load(out / "serving" / "1")
    answers = served.signatures["serving_default"](text=tf.constant(texts[:20]))[output]
    assert [answer.decode() for answer in answers.numpy()] == predictions[:20]


def share_equal(found, expected):
    return sum(a == b for a, b in zip(found, expected, strict=True)) / len(expected)


def test_the_classifier_learns_the_built_in_corpus_and_reloads(tmp_path):
    texts, labels = keras_attn.load_corpus("docstrings").test
    printed, predictions = run("classify.py", tmp_path, "--epochs", 1)
    accuracy = share_equal(predictions, labels)
    assert printed[-1] == f"accuracy {accuracy:.3f}"
    assert accuracy > 0.7
    check_model_and_export(tmp_path, "classify", "label", texts, predictions)


def test_the_translator_gets_95_percent_of_the_dates_right_and_reloads(tmp_path):
    sources, targets = keras_attn.load_corpus("dates").test
    printed, predictions = run("translate.py", tmp_path, "--epochs", 4)
    assert share_equal(predictions, targets) >= 0.95
    assert printed[-1].startswith("BLEU ")
    check_model_and_export(tmp_path, "translate", "translation", sources, predictions)


def test_the_aspect_example_gives_one_sentence_two_answers(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["aspect.py", "--out", str(tmp_path), "--epochs", "3"])
    load("aspect.py")["main"]()
    predictions = (tmp_path / "predictions.txt").read_text("utf-8").splitlines()
    assert share_equal(predictions, keras_attn.load_corpus("opinions").test.outputs) > 0.9
    answers = capsys.readouterr().out.splitlines()[-2]
    assert answers.endswith("{'food': 'positive', 'service': 'negative'}")
    assert "<article>" in (tmp_path / "attention.html").read_text("utf-8")
    assert (tmp_path / "serving" / "1" / "saved_model.pb").is_file()


def test_the_paper_preset_is_transformer_tiny_with_a_schedule_for_the_whole_run():
    pairs = Split([f"number {i}" for i in range(999)], [f"Zahl {i}" for i in range(999)])
    script = load("translate.py")
    model = script["new_model"](pairs, "transformer", "paper")
    batches, epochs = script["paper_training"](model, pairs, 40)
    assert (model.num_layers, model.width, model.ff_dim, model.num_heads) == (4, 128, 256, 4)
    schedule = model.optimizer.get_config()["learning_rate"]["config"]
    assert schedule["warmup_steps"] < schedule["total_steps"] == 40 * len(batches)
    assert epochs == 40


def test_the_paper_preset_makes_room_for_a_large_alphabet():
    lines = ["".join(map(chr, range(start, start + 50))) for start in range(0x4E00, 0x6200, 50)]
    model = load("translate.py")["new_model"](Split(lines, lines), "transformer", "paper")
    assert model.tokenizer.vocab_size > 5150


def test_the_caption_example_looks_at_the_digits_and_draws_it(tmp_path):
    printed, _ = run("caption.py", tmp_path, "--epochs", 2)
    on_digit, accuracy = (float(line.split()[-1]) for line in printed[-2:])
    assert accuracy > 0.7
    assert on_digit > 0.5
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")
