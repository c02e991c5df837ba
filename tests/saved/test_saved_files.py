"""Files saved by a release must open in every later one, and give what they gave then.

Each folder here is one version of the format. Never regenerate or edit one: a change that makes
this test fail needs a migration. A new class or option gets a new file beside the old ones.
"""

import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_attn

FILES = sorted(Path(__file__).parent.glob("v*/*.keras"))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_file_gives_its_recorded_outputs(path):
    record = json.loads(path.with_suffix(".json").read_text("utf-8"))
    if "text" in record and keras.backend.backend() != "tensorflow":
        pytest.skip("Text models need the TensorFlow backend.")
    model = keras.saving.load_model(path)
    inputs = tuple(map(np.array, record["inputs"]))
    outputs = keras.tree.flatten(model(inputs if len(inputs) > 1 else inputs[0]))
    for found, expected in zip(outputs, record["outputs"], strict=True):
        np.testing.assert_allclose(keras.ops.convert_to_numpy(found), expected, atol=1e-4)
    if "text" in record:
        assert model.tokenizer.encode(record["text"]) == record["ids"]
        assert getattr(model, "labels", None) == record["labels"]


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It holds a text model.")
def test_training_goes_on_from_a_released_checkpoint(tmp_path, monkeypatch):
    path = shutil.copy(Path(__file__).parent / "v2" / "checkpoint.keras", tmp_path)
    model = keras_attn.TextClassifier.from_config(keras.saving.load_model(path).get_config())
    config = {**model.get_config(), "a_later_option": 1}
    monkeypatch.setattr(model, "get_config", lambda: config)
    model.compile(run_eagerly=True)
    batches = model.dataset(["the café", "猫"], model.labels)
    options = {"validation_data": batches, "callbacks": [keras_attn.KeepBest()], "verbose": 0}
    assert model.fit(batches, epochs=3, checkpoint=path, **options).epoch == [2]
    assert int(model.optimizer.iterations) == 3


def resume_translator(version, folder, **options):
    """The program that wrote the checkpoint, with one more epoch."""
    path = shutil.copy(Path(__file__).parent / version / "translator_checkpoint.keras", folder)
    tokenizer = keras.saving.load_model(path, compile=False).tokenizer
    sizes = {"num_layers": 1, "width": 4, "num_heads": 2, "ff_dim": 3, **options}
    model = keras_attn.TransformerTranslator(tokenizer, **sizes)
    model.compile(run_eagerly=True)
    batches = model.dataset(["the café"], ["猫"])
    assert model.fit(batches, epochs=3, checkpoint=path, verbose=0).epoch == [2]
    assert int(model.optimizer.iterations) == 3


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It holds a text model.")
def test_a_checkpoint_outlives_a_change_of_default_rates_and_of_nothing_else(tmp_path):
    with pytest.warns(UserWarning, match="this run's learning_rate, weight_decay, dropout"):
        resume_translator("v2", tmp_path)
    resume_translator("v3", tmp_path)
    with pytest.raises(ValueError, match=r"another num_heads\."):
        resume_translator("v2", tmp_path, num_heads=1)
    with pytest.raises(ValueError, match="another dropout"):
        resume_translator("v3", tmp_path, dropout=0.01)


def test_every_public_class_is_in_a_released_file():
    configs = "".join(zipfile.ZipFile(path).read("config.json").decode() for path in FILES)
    classes = [
        name for name in keras_attn.__all__ if hasattr(getattr(keras_attn, name), "get_config")
    ]
    classes.remove("CustomScore")  # Only a user's subclass is ever saved.
    assert [name for name in classes if f'"keras_attn>{name}"' not in configs] == []
