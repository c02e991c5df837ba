"""Files saved by a release must open in every later one, and give what they gave then.

Each folder here is one version of the format. Never regenerate or edit one: a change that makes
this test fail needs a migration. A new class or option gets a new file beside the old ones.
"""

import json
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
    # JAX would otherwise compile every operation by itself.
    run = model.predict_on_batch if keras.backend.backend() == "jax" else model
    outputs = keras.tree.flatten(run(inputs if len(inputs) > 1 else inputs[0]))
    for found, expected in zip(outputs, record["outputs"], strict=True):
        np.testing.assert_allclose(keras.ops.convert_to_numpy(found), expected, atol=1e-4)
    if "text" in record:
        assert model.tokenizer.encode(record["text"]) == record["ids"]
        assert getattr(model, "labels", None) == record["labels"]


def test_every_public_class_is_in_a_released_file():
    configs = "".join(zipfile.ZipFile(path).read("config.json").decode() for path in FILES)
    classes = [
        name for name in keras_attn.__all__ if hasattr(getattr(keras_attn, name), "get_config")
    ]
    classes = sorted({*classes} - {"CustomScore", "PositionBias"})  # Users save their subclasses.
    assert [name for name in classes if f'"keras_attn>{name}"' not in configs] == []
