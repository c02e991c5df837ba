"""Forecast every numeric column of a time series, and draw which past readings decided.

The models are plain Keras with this library's layers. With no flags the series is a made-up one,
so this needs no network.
"""

import argparse
import math
import os
import warnings
from typing import Any

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Up to twice as fast on some processors.

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

import keras
import numpy as np
from keras import layers, ops

from keras_attn import (
    LuongAttention,
    PositionalEncoding,
    TransformerBlock,
    WarmupDecay,
    cli,
    explain_model,
    export,
)

PATCHES = 14  # The past is read in this many pieces, each a season long if the series allows.
MOST_WINDOWS = 100_000


def attention_lstm(patches: keras.KerasTensor, mask: keras.KerasTensor) -> keras.KerasTensor:
    """The LSTM's last state asks which of its earlier states to read again."""
    lstm = layers.LSTM(64, return_sequences=True, return_state=True, unroll=True, use_cudnn=False)
    states, last, _ = lstm(layers.Dense(64)(patches), mask=mask)
    context = LuongAttention(name="attention")(last, states, value_mask=mask)
    return layers.Concatenate()([context, last])


def plain_lstm(patches: keras.KerasTensor, mask: keras.KerasTensor) -> keras.KerasTensor:
    """The same without attention, to show what that adds."""
    return layers.LSTM(64, unroll=True, use_cudnn=False)(layers.Dense(64)(patches), mask=mask)


def transformer(patches: keras.KerasTensor, mask: keras.KerasTensor) -> keras.KerasTensor:
    """Each patch is a token, as in PatchTST (Nie et al. 2023)."""
    x = PositionalEncoding()(layers.Dense(32)(patches))  # No mask yet: a gap takes up time.
    for name in ("block_1", "block_2"):
        x = TransformerBlock(4, 64, dropout=0.1, norm_first=True, name=name)(x, mask=mask)
    return ops.reshape(x, (-1, PATCHES * 32))  # A masked patch has become zeros.


MODELS = {"lstm": attention_lstm, "plain-lstm": plain_lstm, "transformer": transformer}


def column_model(kind: str, patch: int, horizon: int) -> keras.Model:
    """From one standardised column's past, with NaN for empty cells, to its future."""
    past = keras.Input((PATCHES * patch, 1))
    known = ops.logical_not(ops.isnan(past))

    # A series drifts, so the model sees each window less its mean, and forecasts the same.
    count = ops.sum(ops.cast(known, "float32"), axis=1, keepdims=True)
    level = ops.sum(ops.where(known, past, 0.0), axis=1, keepdims=True) / ops.maximum(count, 1.0)
    patches = ops.reshape(ops.where(known, past - level, 0.0), (-1, PATCHES, patch))
    mask = ops.any(ops.reshape(known, (-1, PATCHES, patch)), axis=-1)

    features = layers.Dropout(0.3)(MODELS[kind](patches, mask))
    future = layers.Reshape((horizon, 1))(layers.Dense(horizon)(features))
    return keras.Model(past, future + level, name="column")


def table_model(column: keras.Model, mean: np.ndarray, variance: np.ndarray) -> keras.Model:
    """`column` on every column of `(batch, steps, columns)`, in and out in the file's own units."""
    steps, horizon, width = column.input_shape[1], column.output_shape[1], len(mean)
    past = keras.Input((steps, width), name="past")
    x = layers.Normalization(mean=mean, variance=variance)(past)
    x = column(ops.reshape(ops.transpose(x, (0, 2, 1)), (-1, steps, 1)))
    x = ops.transpose(ops.reshape(x, (-1, width, horizon)), (0, 2, 1))
    future = layers.Normalization(mean=mean, variance=variance, invert=True)(x)
    return keras.Model(past, future, name="forecaster")


def with_weights(windows: cli.Windows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `fit` takes them. An empty cell of the future has no weight in the loss."""
    past, future = windows
    return past[..., None], np.nan_to_num(future)[..., None], np.isfinite(future).astype("float32")


def fit(
    model: keras.Model, train: cli.Windows, valid: cli.Windows, epochs: int | None, keep_best: Any
) -> None:
    batch = int(np.clip(len(train.past) // 50, 16, 256))
    steps = math.ceil(len(train.past) / batch)
    # Windows overlap, so a long series is soon learnt by heart.
    epochs = epochs or int(np.clip(150_000 // len(train.past), 3, 20))
    rate = WarmupDecay(2e-3, min(50, steps), total_steps=epochs * steps)
    model.compile(keras.optimizers.Adam(rate), "huber")
    past, future, weights = with_weights(train)
    model.fit(
        past,
        future,
        sample_weight=weights,
        batch_size=batch,
        epochs=epochs,
        validation_data=with_weights(valid),
        callbacks=[keep_best],
    )


def usable_columns(table: Any, train_end: int) -> Any:
    """The table with only the columns that can be standardised by the training part."""
    varies = table.iloc[:train_end].nunique() > 1
    names = ", ".join(map(repr, table.columns[~varies]))
    if not varies.any():
        raise ValueError(f"no column varies in the first 60% of the rows, which train: {names}.")
    if names:
        problem = "constant or empty in the first 60% of the rows"
        warnings.warn(f"left out, as {problem}: {names}.", stacklevel=1)
    return table.loc[:, varies]


def choose_sizes(args: argparse.Namespace, train: np.ndarray, rows: int) -> tuple[int, int, int]:
    """The horizon, the season and the length of a patch."""
    longest_patch = len(train) // (3 * PATCHES)  # A window takes a third of the part at most.
    horizon = min(96, rows // 10) if args.horizon is None else args.horizon
    if not 1 <= horizon <= rows // 5:
        raise ValueError(f"--horizon must be from 1 to {rows // 5}, a fifth of the rows.")
    longest = PATCHES * longest_patch
    season = cli.find_season(train, longest) if args.season is None else args.season
    if not 1 <= season <= longest:
        raise ValueError(f"--season must be from 1 to {longest} for a series of {rows:,} rows.")
    return horizon, season, min(max(season, horizon // 4), longest_patch)


def main() -> None:
    parser = cli.script_parser("forecast", __doc__, MODELS)
    args = parser.parse_args()
    table = cli.load_series(parser, args)  # With --train, this is keras_attn.read_series.
    with cli.plain_messages(parser):
        if (rows := len(table)) < 5 * PATCHES:
            raise ValueError(f"{args.train} has {rows} rows, and needs {5 * PATCHES} or more.")

        # Split by time. Nothing after the training part may shape the model, not even a mean.
        train_end, valid_end = rows * 3 // 5, rows * 4 // 5
        table = usable_columns(table, train_end)
        readings = table.to_numpy()
        mean, variance = np.nanmean(readings[:train_end], 0), np.nanvar(readings[:train_end], 0)
        series = ((readings - mean) / np.sqrt(variance)).astype("float32")
        horizon, season, patch = choose_sizes(args, series[:train_end], rows)
        steps = PATCHES * patch
        parts = np.split(series, [steps, train_end, valid_end])[1:]
        if any(np.isnan(part).all() for part in parts):
            raise ValueError("the part that trains, validates or tests is empty. Cut the gap out.")
    outputs = cli.Outputs(parser, args, "model.keras", "forecast.csv", "attention.html")
    cli.show_device()
    print(f"{rows:,} rows of {len(mean)} columns, with {np.isnan(series).sum():,} empty cells")
    print(f"Forecasting {horizon} steps from the last {steps}, with a season of {season}")

    train = cli.cut_windows(series[:train_end], steps, steps, horizon, MOST_WINDOWS)
    valid = cli.cut_windows(series[:valid_end], train_end, steps, horizon, MOST_WINDOWS // 4)
    keras.utils.set_random_seed(args.seed)
    column = column_model(args.model, patch, horizon)
    with outputs.keeping_best() as keep_best:
        fit(column, train, valid, args.epochs, keep_best)

    model = table_model(column, mean, variance)
    latest = readings[None, -steps:].astype("float32")
    future = model.predict(latest, verbose=0)[0]
    outputs.save_model(model)
    outputs.write_csv("forecast.csv", cli.forecast_rows(table, future))
    with outputs.writing() as out:
        export(model, out / "serving")  # The next numbered version for TF Serving.
        # What decided the next step of each of the first few columns.
        targets = [(0, index) for index in range(min(len(mean), 3))]
        past, names = latest.repeat(len(targets), 0), list(table.columns)
        page = explain_model(model, past, series=past, channels=names, labels=names, target=targets)
        page.save_html(out / "attention.html")

    forecasters = {
        "repeating the last season": lambda past: cli.repeat_season(past, season, horizon),
        "linear model": cli.linear_model(train),
        "MSE": lambda past: column.predict(past[..., None], 1024, verbose=0)[..., 0],
    }
    print("Mean squared error on the test part, in standardised units:")
    for name, error in cli.errors(forecasters, series, valid_end, steps, horizon).items():
        print(f"{name} {error:.3f}")
    outputs.finish()


if __name__ == "__main__":
    main()
