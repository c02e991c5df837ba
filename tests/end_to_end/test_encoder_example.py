"""A tiny encoder from files of pairs with several labels, on two devices, through to its export."""

import keras
import numpy as np
import pytest
from c_loader import Loader
from exporting import on_linux, with_random_weights
from new_process import lines, run_steps, table
from tiny_encoders import tiny_encoder, unigram, write_checkpoint

import keras_attn

pytestmark = on_linux

WORDS = ("good", "bad", "card")
PAIRS = [(f"the {first} 好", f"is {second}!") for first in WORDS for second in WORDS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    write_checkpoint(folder / "bert")
    rows = [(*pair, *(int(word in "".join(pair)) for word in WORDS[:2])) for pair in PAIRS]
    table(folder / "rows.csv", [("text", "more", *WORDS[:2]), *rows])
    flags = "--train rows.csv --valid rows.csv --test rows.csv --pair-column more --epochs 3"
    flags += " --label-column good bad --encoder bert --out ."
    example = ["example", "classify.py", *flags.split()]
    log = run_steps(folder, ["two_devices"], ["no_graph_rewriting"], example)
    assert "Training on 2 devices" in log
    (folder / "bert").rename(folder / "gone")
    return folder


def test_the_file_the_predictions_and_the_export_agree(folder):
    model = keras.saving.load_model(folder / "model.keras")
    assert (model.labels, int(model.optimizer.iterations)) == (["bad", "good"], 3)
    assert 0.5 not in model.thresholds.numpy()
    expected = model.probabilities(PAIRS)
    assert [", ".join(row) for row in model.answers(expected)] == lines(folder / "predictions.txt")
    assert lines(folder / "classify.txt")[-1].startswith("exactly right ")
    assert "[SEP]" in (folder / "attention.html").read_text("utf-8")

    first, second = map(list, zip(*PAIRS, strict=True))
    with Loader() as loader:
        served = folder / "serving" / "1"
        answer = loader.run(served, "explain", text=first, text_pair=second)
        odd = loader.run(served, text=[b"\xff\0", "good " * 9999], text_pair=["", "[PAD]"])
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-5)
    assert [list(filter(None, row)) for row in answer["labels"]] == model.answers(expected)
    assert " ".join(answer["tokens"][1]) == "[CLS] the good 好 [SEP] is bad ! [SEP]"
    assert np.isfinite(odd["probabilities"]).all()


def test_an_aspect_export_with_a_sentencepiece_tokenizer_answers_as_its_model(tmp_path):
    texts, aspects = ["the food is good", "bad cards 😀", ""], ["food", "cards", ""]
    encoder = tiny_encoder(unigram())
    model = keras_attn.AspectClassifier.for_corpus(texts, aspects, [0, 1, 1], encoder=encoder)
    version = keras_attn.export(with_random_weights(model), tmp_path)
    with Loader() as loader:
        answer = loader.run(version, "explain", text=texts, aspect=aspects)
    expected = model.probabilities(texts, aspects)
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-5)
    assert list(answer["tokens"][2][:5]) == ["<s>", "</s>", "</s>", "</s>", ""]
