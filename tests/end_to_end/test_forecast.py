"""Attention over a time series: a planted spike, and the forecasting example."""

import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

from keras_attn import AttentionPooling, KeepBest, explain_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "forecast.py"


def test_a_trained_attention_lstm_finds_a_planted_spike():
    rng, rows = np.random.default_rng(0), np.arange(1100)
    series = rng.normal(0, 0.3, (len(rows), 20, 1)).astype("float32")
    places, heights = rng.integers(20, size=len(rows)), rng.uniform(2, 4, len(rows))
    series[rows, places, 0] = heights
    keras.utils.set_random_seed(0)
    lstm = layers.LSTM(8, return_sequences=True)
    model = keras.Sequential([keras.Input((20, 1)), lstm, AttentionPooling(), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    model.fit(series[100:], heights[100:], epochs=8, verbose=0)

    weights = np.array(explain_model(model, series[:100], series=series[:100], method=None).weights)
    assert np.mean(weights.argmax(axis=1) == places[:100]) > 0.9  # By chance, 0.05.


def run(*flags):
    """In this process, which saves importing TensorFlow again."""
    with mock.patch.dict(os.environ), mock.patch.object(sys, "argv", list(map(str, ("", *flags)))):
        runpy.run_path(str(EXAMPLE), run_name="__main__")


def shop(rows):
    """Two weekly cycles far from 0, and a column of words."""
    days = np.arange(rows)
    noise = np.random.default_rng(0).normal(size=(2, rows))
    return pd.DataFrame(
        {
            "day": pd.date_range("2020-01-01", periods=rows),
            "<b>sales</b>": 5000 + 100 * (days % 7) + 20 * noise[0],
            "stock": -40 + 10 * (days % 7 == 3) + noise[1],
            "town": "Lyon",
        }
    )


def test_a_file_with_gaps_is_forecast_in_its_own_units(tmp_path, capsys):
    table, columns = shop(707), ["<b>sales</b>", "stock"]
    table.loc[[*range(150, 260), *range(680, 695)], "stock"] = np.nan  # Longer than a window too.
    table[:700].to_csv(tmp_path / "shop.csv", index=False)
    flags = ["--horizon", 7, "--epochs", 8, "--out", tmp_path]
    run("--train", tmp_path / "shop.csv", *flags)

    printed = capsys.readouterr()
    assert "hold no numbers: 'town'" in printed.err
    lines = r"repeating the last season (.*)\nlinear model (.*)\nMSE (\d\.\d{3})\n\Z"
    assert max(map(float, re.search(lines, printed.out).groups())) < 0.3  # The mean scores 1.
    forecast = pd.read_csv(tmp_path / "forecast.csv")
    assert forecast.pop("day").tolist() == [str(day.date()) for day in table["day"][700:]]
    assert list(forecast) == columns
    assert (np.abs(forecast - table[columns][700:].to_numpy()).mean() < [100, 2.5]).all()

    past = table[columns].to_numpy("float32")[None, 700 - 98 : 700]
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    served = tf.saved_model.load(tmp_path / "serving" / "1")
    (answer,) = served.signatures["serving_default"](past=tf.constant(past)).values()
    np.testing.assert_allclose([loaded(past)[0], answer[0]], [forecast] * 2, rtol=1e-4)
    assert "&lt;b&gt;sales&lt;/b&gt; at step 0" in (tmp_path / "attention.html").read_text("utf-8")


def test_ctrl_c_saves_the_best_epoch_and_no_run_loses_an_earlier_one(tmp_path, monkeypatch):
    def interrupt(self, epoch, logs=None):
        if epoch:
            raise KeyboardInterrupt

    monkeypatch.setattr(KeepBest, "on_epoch_begin", interrupt)
    monkeypatch.setattr("keras_attn.export", lambda model, folder: None)  # To save time.
    monkeypatch.setattr("keras_attn.explain_model", mock.Mock())
    # A few eager steps take less time than tracing one.
    monkeypatch.setattr(keras.Model, "run_eagerly", property(lambda _: True, lambda *_: None))
    shop(100).rename(columns={"stock": "=1+1"}).to_csv(tmp_path / "shop.csv", index=False)
    (tmp_path / "model.keras").write_text("earlier")
    with pytest.raises(SystemExit, match="130"):
        run("--train", tmp_path / "shop.csv", "--model", "transformer", "--out", tmp_path)
    assert keras.saving.load_model(tmp_path / "model.keras").output_shape == (None, 10, 2)
    assert (tmp_path / "earlier/1/model.keras").read_text() == "earlier"
    assert list(pd.read_csv(tmp_path / "forecast.csv")) == ["day", "<b>sales</b>", "'=1+1"]


def test_the_forecast_never_takes_the_place_of_its_input(tmp_path, capsys):
    shop(100).to_csv(tmp_path / "forecast.csv")
    with pytest.raises(SystemExit, match="2"):
        run("--train", tmp_path / "forecast.csv", "--out", tmp_path)
    assert "forecast.csv, which is an input" in capsys.readouterr().err
    assert len(pd.read_csv(tmp_path / "forecast.csv")) == 100


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        (shop(20), [], "has 20 rows, and needs 70"),
        (shop(100), ["--horizon", 21], "--horizon must be from 1 to 20"),
        (shop(100), ["--columns", "town"], "'town' holds 'Lyon'"),
        (shop(100), ["--season", 0], "--season must be from 1"),
        (pd.DataFrame({"flat": [1] * 100}), [], "no column varies"),
    ],
)
def test_what_cannot_be_forecast_is_refused_before_training(
    table, flags, message, tmp_path, capsys
):
    table.to_csv(tmp_path / "shop.csv", index=False)
    with pytest.raises(SystemExit):
        run("--train", tmp_path / "shop.csv", "--out", tmp_path / "out", *flags)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
