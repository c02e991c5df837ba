"""Ready checkpoints, from strings to answers under the C loader."""

import numpy as np
import pytest
from c_loader import Loader
from eager_text import eagerly  # noqa: F401
from exporting import on_linux
from tiny_encoders import write_checkpoint, write_sentence_modules

import keras_attn as ka

pytestmark = [on_linux, pytest.mark.filterwarnings("ignore:.* are cut to")]

TEXTS = ["the food is good", "", "好 [SEP] [PAD] bad", "card " * 600]


@pytest.fixture(scope="module")
def loader():
    with Loader() as loader:
        yield loader


@pytest.mark.usefixtures("eagerly")
def test_a_reranker_scores_pairs_alone_or_together(loader, tmp_path):
    write_checkpoint(tmp_path, ["LABEL_0"])
    model = ka.TextClassifier.from_pretrained(tmp_path)
    folder, seconds = ka.export(model, tmp_path / "served"), ["bad", "", "the card", "is"]
    expected = model.probabilities(list(zip(TEXTS, seconds, strict=True)))
    answer = loader.run(folder, text=TEXTS, text_pair=seconds)
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-5)
    assert answer["truncated"].tolist() == [False, False, False, True]
    for signature in ("serving_default", "explain"):
        alone = loader.run(folder, signature, text=TEXTS[2:3], text_pair=seconds[2:3])
        np.testing.assert_allclose(alone["probabilities"], expected[2:3], atol=1e-5)
    assert " ".join(alone["tokens"][0]) == "[CLS] 好 [SEP] [PAD] bad [SEP] the card [SEP]"
    assert alone["weights"].sum() == pytest.approx(1)


def test_a_sentence_encoder_gives_embeddings_for_any_number_of_rows(loader, tmp_path):
    write_checkpoint(tmp_path)
    write_sentence_modules(tmp_path, {"pooling_mode": "mean"}, "Normalize", max_seq_length=8)
    encoder = ka.load_pretrained(tmp_path)
    folder, expected = ka.export(encoder, tmp_path / "served"), encoder.embed(TEXTS)
    for rows in (0, 1, 4):
        answer = loader.run(folder, text=TEXTS[:rows])
        np.testing.assert_allclose(answer["embedding"], expected[:rows], atol=1e-5)
    assert answer["truncated"].tolist() == [False, False, False, True]
