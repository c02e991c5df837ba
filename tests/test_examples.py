"""The example scripts, run as a user runs them."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import keras_attn

EXAMPLES = Path(__file__).parent.parent / "examples"
RELOAD = """
import json, sys
import keras, keras_attn
model = keras.saving.load_model(sys.argv[1])
print(json.dumps(getattr(model, sys.argv[2])(*json.load(sys.stdin))))
"""


def python(*arguments, stdin=None):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines()


def run(script, out, *flags):
    """The script's output and its predictions, as lines. Every script also writes a page."""
    printed = python(EXAMPLES / script, "--out", out, *flags)
    assert "<article>" in (out / "attention.html").read_text("utf-8")
    predictions = out / "predictions.txt"
    return printed, predictions.exists() and predictions.read_text("utf-8").split("\n")[:-1]


def reloaded(out, method, *columns):
    return json.loads(
        python("-c", RELOAD, out / "model.keras", method, stdin=json.dumps(columns))[-1]
    )


def table(path, rows, separator=","):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return path


def share_equal(found, expected):
    return sum(a == b for a, b in zip(found, expected, strict=True)) / len(expected)


def test_the_classifier_learns_the_built_in_corpus_and_reloads(tmp_path):
    texts, labels = keras_attn.load_corpus("docstrings").test
    printed, predictions = run("classify.py", tmp_path, "--epochs", 4)
    accuracy = share_equal(predictions, labels)
    assert printed[-1] == f"accuracy {accuracy:.3f}"
    assert accuracy > 0.7
    assert reloaded(tmp_path, "classify", texts) == predictions


def test_the_translator_gets_95_percent_of_the_dates_right_and_reloads(tmp_path):
    sources, targets = keras_attn.load_corpus("dates").test
    printed, predictions = run("translate.py", tmp_path)
    assert share_equal(predictions, targets) >= 0.95
    assert printed[-1].startswith("BLEU ")
    assert reloaded(tmp_path, "translate", sources) == predictions


def test_a_file_without_labels_gets_a_line_for_each_record_and_no_score(tmp_path):
    rows = [(f"第{i}次。{word}！", word) for i in range(100) for word in ("好吃", "太慢")]
    train = table(tmp_path / "train.csv", [("text", "label"), *rows])
    test = table(tmp_path / "test.csv", [("id", "text"), (1, "太慢！"), (2, ""), (3, "好吃\n好吃")])
    printed, predictions = run(
        "classify.py", tmp_path, "--model", "hierarchical", "--train", train, "--test", test
    )
    assert (len(predictions), predictions[0], predictions[2]) == (3, "太慢", "好吃")
    assert not any(line.startswith("accuracy") for line in printed)


def test_a_recurrent_translator_trains_on_a_tsv_file(tmp_path):
    rows = [(f"number {i}", f"第{i}号") for i in range(60)]
    train = table(tmp_path / "train.tsv", [("source", "target"), *rows], "\t")
    test = table(tmp_path / "test.tsv", [("source", "target"), rows[5], ("", "空")], "\t")
    flags = ("--model", "bahdanau", "--train", train, "--test", test, "--epochs", 25)
    printed, (first, empty) = run("translate.py", tmp_path, *flags)
    assert (first[0], first[-1], empty) == ("第", "号", "")
    assert printed[-1].startswith("BLEU ")


def test_the_aspect_example_gives_one_sentence_two_answers(tmp_path):
    printed, predictions = run("aspect.py", tmp_path, "--epochs", 4)
    assert share_equal(predictions, keras_attn.load_corpus("opinions").test.outputs) > 0.9
    assert printed[-2].endswith("{'food': 'positive', 'service': 'negative'}")


def test_the_caption_example_looks_at_the_digits_and_draws_it(tmp_path):
    printed, _ = run("caption.py", tmp_path, "--epochs", 2)
    on_digit, accuracy = (float(line.split()[-1]) for line in printed[-2:])
    assert accuracy > 0.7
    assert on_digit > 0.5
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")
