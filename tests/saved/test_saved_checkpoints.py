"""Checkpoints written by a release must resume in every later one."""

import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attn

HERE = Path(__file__).parent
OTHER_DEFAULTS = HERE / "v2/translator_checkpoint.keras"
CHECKPOINTS = sorted({*HERE.glob("v*/*checkpoint.keras")} - {OTHER_DEFAULTS})
PLANNED = 2  # The epochs of the programs that wrote them.
IDS = np.array([[5, 3]], "int32")


def model_of(saved, **options):
    """What the program that wrote the checkpoint made, but with today's defaults."""
    with zipfile.ZipFile(saved) as archive:
        config = json.loads(archive.read("config.json"))["config"]
    if "labels" in config:
        model = keras_attn.TextClassifier.from_config(config)
        config = {**model.get_config(), "an_option_of_a_later_release": 1}
        model.get_config = lambda: config
    else:
        tokenizer = keras.saving.deserialize_keras_object(config["tokenizer"])
        sizes = {"num_layers": 1, "width": 4, "num_heads": 2, "ff_dim": 3, **options}
        model = keras_attn.TransformerTranslator(tokenizer, **sizes)
    model.compile(run_eagerly=True)
    return model


def resume(model, saved, folder, epochs):
    """The epochs that it trained."""
    batch = (IDS, IDS[:, 0] * 0) if hasattr(model, "labels") else ((IDS, IDS), IDS)
    callbacks = [keras_attn.KeepBest()] if saved == HERE / "v2/checkpoint.keras" else []
    options = {"epochs": epochs, "callbacks": callbacks, "checkpoint": shutil.copy(saved, folder)}
    history = model.fit(tf.data.Dataset.from_tensors(batch), verbose=0, **options)
    assert int(model.optimizer.iterations) == epochs
    return history.epoch


@pytest.mark.parametrize("saved", CHECKPOINTS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_checkpoint_resumes_at_its_planned_epochs(saved, tmp_path):
    # A longer run may have another schedule, which would hide a change in how one is recognised.
    assert resume(model_of(saved), saved, tmp_path, PLANNED) == []


def test_a_checkpoint_outlives_a_change_of_default_rates_and_of_nothing_else(tmp_path):
    with pytest.warns(UserWarning, match="this run's learning_rate, weight_decay, dropout"):
        assert resume(model_of(OTHER_DEFAULTS), OTHER_DEFAULTS, tmp_path, 3) == [2]
    other = model_of(OTHER_DEFAULTS, num_heads=1, dropout=0.01)
    with pytest.raises(ValueError, match=r"another num_heads\."):
        resume(other, OTHER_DEFAULTS, tmp_path, 3)
    with pytest.raises(ValueError, match="another dropout"):
        resume(other, HERE / "v3/translator_checkpoint.keras", tmp_path, 3)
