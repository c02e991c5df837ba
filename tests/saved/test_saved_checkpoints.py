"""Checkpoints written by a release must resume in every later one."""

import shutil
from pathlib import Path

import keras
import pytest

import keras_attn

HERE = Path(__file__).parent
CHECKPOINTS = sorted(HERE.glob("v*/*checkpoint.keras"))
PLANNED = 2  # The epochs of the programs that wrote them.
OTHER_DEFAULTS = "ignore:.*from a release with other defaults"


def resume(saved, folder, epochs, later_config=None, **options):
    """Run the program that wrote the checkpoint again. Returns the epochs that it trained."""
    path = shutil.copy(saved, folder)
    loaded = keras.saving.load_model(path, compile=False)
    if isinstance(loaded, keras_attn.TextClassifier):
        model = keras_attn.TextClassifier.from_config(loaded.get_config())
        batches = model.dataset(["the café", "猫"], model.labels)
        validation = {"validation_data": batches, "callbacks": [keras_attn.KeepBest()]}
        extras = {} if isinstance(model.encoder, keras.Model) else validation
    else:
        sizes = {"num_layers": 1, "width": 4, "num_heads": 2, "ff_dim": 3, **options}
        model = keras_attn.TransformerTranslator(loaded.tokenizer, **sizes)
        batches, extras = model.dataset(["the café"], ["猫"]), {}
    if later_config:
        config = {**model.get_config(), **later_config}
        model.get_config = lambda: config
    model.compile(run_eagerly=True)
    history = model.fit(batches, epochs=epochs, checkpoint=path, verbose=0, **extras)
    assert int(model.optimizer.iterations) == epochs
    return history.epoch


@pytest.mark.filterwarnings(OTHER_DEFAULTS)
@pytest.mark.parametrize("saved", CHECKPOINTS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_checkpoint_resumes_at_its_planned_epochs(saved, tmp_path):
    # A longer run may have another schedule, which would hide a change in how one is recognised.
    assert resume(saved, tmp_path, PLANNED) == []


def test_training_goes_on_though_a_later_release_has_more_options(tmp_path):
    assert resume(HERE / "v2/checkpoint.keras", tmp_path, 3, {"a_later_option": 1}) == [2]


def test_a_checkpoint_outlives_a_change_of_default_rates_and_of_nothing_else(tmp_path):
    v2, v3 = (HERE / version / "translator_checkpoint.keras" for version in ("v2", "v3"))
    with pytest.warns(UserWarning, match="this run's learning_rate, weight_decay, dropout"):
        assert resume(v2, tmp_path, 3) == [2]
    assert resume(v3, tmp_path, 3) == [2]
    with pytest.raises(ValueError, match=r"another num_heads\."):
        resume(v2, tmp_path, 3, num_heads=1)
    with pytest.raises(ValueError, match="another dropout"):
        resume(v3, tmp_path, 3, dropout=0.01)
