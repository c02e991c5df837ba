"""Each example for one short epoch. `benchmarks/floors.py` checks how well they learn."""

import keras
import pytest
from c_loader import Loader
from exporting import on_linux
from new_process import lines, run_steps

import keras_attn

pytestmark = on_linux

EXAMPLES = ("classify", "translate", "aspect", "caption")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "caption").mkdir()
    (folder / "caption" / "model.keras").write_text("earlier")
    runs = [("example", f"{name}.py", "--out", name, "--epochs", 1) for name in EXAMPLES]
    run_steps(folder, ["shorten_the_corpora"], *runs)
    return folder


def scored_rows(corpus):
    return [column[:: len(column) // 100 + 1] for column in keras_attn.load_corpus(corpus).test]


def share_equal(found, expected):
    return sum(a == b for a, b in zip(found, expected, strict=True)) / len(expected)


def check_model_and_export(out, method, output, **inputs):
    """This is not the process that wrote them."""
    expected = lines(out / "predictions.txt")[:20]
    inputs = {name: column[:20] for name, column in inputs.items()}
    model = keras.saving.load_model(out / "model.keras")
    assert int(model.optimizer.iterations) > 0
    assert getattr(model, method)(*inputs.values()) == expected
    with Loader() as loader:
        assert list(loader.run(out / "serving" / "1", **inputs)[output]) == expected


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_writes_a_page(folder, name):
    assert "<article" in (folder / name / "attention.html").read_text("utf-8")


def test_the_classifier_scores_its_predictions_and_reloads(folder):
    texts, labels = scored_rows("docstrings")
    accuracy = share_equal(lines(folder / "classify" / "predictions.txt"), labels)
    assert lines(folder / "classify.txt")[-1] == f"accuracy {accuracy:.3f}"
    check_model_and_export(folder / "classify", "classify", "label", text=texts)


def test_the_translator_scores_its_predictions_and_reloads(folder):
    sources, targets = scored_rows("dates")
    right = share_equal(lines(folder / "translate" / "predictions.txt"), targets)
    exact, chrf, bleu = lines(folder / "translate.txt")[-3:]
    assert (exact, chrf[:5], bleu[:5]) == (f"exactly right {right:.3f}", "chrF ", "BLEU ")
    penalty = keras.saving.load_model(folder / "translate" / "model.keras").length_penalty
    assert f"The model keeps length penalty {penalty}." in lines(folder / "translate.txt")
    check_model_and_export(folder / "translate", "translate", "translation", text=sources)


def test_the_aspect_example_scores_its_predictions_and_reloads(folder):
    pairs, labels = scored_rows("opinions")
    accuracy = share_equal(lines(folder / "aspect" / "predictions.txt"), labels)
    answers, score = lines(folder / "aspect.txt")[-2:]
    assert score == f"accuracy {accuracy:.3f}"
    assert "{'food': '" in answers
    texts, aspects = map(list, zip(*pairs, strict=True))
    check_model_and_export(folder / "aspect", "classify", "label", text=texts, aspect=aspects)


def test_the_caption_example_draws_where_it_looked(folder):
    on_digit, accuracy = lines(folder / "caption.txt")[-2:]
    assert on_digit.startswith("weight on the digit being read 0.")
    assert accuracy.startswith("accuracy 0.")
    assert (folder / "caption" / "earlier" / "1" / "model.keras").read_text() == "earlier"
    assert (folder / "caption" / "attention.png").read_bytes().startswith(b"\x89PNG")
    assert keras.saving.load_model(folder / "caption" / "model.keras").output_shape[1:] == (4, 10)
