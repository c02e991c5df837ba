"""The models that the examples make under their other flags."""

import os
import runpy
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest

from keras_attn import Reinforce
from keras_attn.cli import Split


def load(script):
    with mock.patch.dict(os.environ):
        return runpy.run_path(str(Path(__file__).parents[2] / "examples" / script))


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


@pytest.mark.parametrize("attention", ["straight_through", "reinforce"])
def test_a_step_of_the_caption_model_moves_its_hard_attention(attention):
    script = load("caption.py")
    inputs, digits, _ = script["make_images"](slice(None), 4)
    keras.utils.set_random_seed(0)
    model = script["make_model"](attention, coverage=0.1)
    scoring = model.get_layer("decoder").attention
    before = scoring.get_weights()
    trainer = Reinforce(model) if attention == "reinforce" else model
    trainer.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    assert np.isfinite(trainer.train_on_batch(inputs, digits))
    assert not any(map(np.array_equal, before, scoring.get_weights()))
