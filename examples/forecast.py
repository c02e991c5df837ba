"""Forecast every numeric column of a time series, and draw which part of the past the model read.

The models are plain Keras with this library's layers. With no flags the series is a made-up one,
so this needs no network.
"""

import argparse
import math
import warnings
from pathlib import Path

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

import keras
import numpy as np
import pandas as pd
from keras import layers, ops

from keras_attn import (
    KeepBest,
    LuongAttention,
    PositionalEncoding,
    TransformerBlock,
    WarmupDecay,
    explain_model,
    export,
    read_series,
)
from keras_attn.atomic_files import replacing
from keras_attn.cli import flags
from keras_attn.cli.devices import show_device
from keras_attn.cli.forecasting import (
    Windows,
    cut_windows,
    errors,
    etth1,
    find_season,
    linear_model,
    made_up_series,
    repeat_season,
)
from keras_attn.cli.runs import save_model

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


def with_weights(windows: Windows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `fit` takes them. An empty cell of the future has no weight in the loss."""
    past, future = windows
    return past[..., None], np.nan_to_num(future)[..., None], np.isfinite(future).astype("float32")


def fit(model: keras.Model, train: Windows, valid: Windows, epochs: int | None) -> None:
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
        callbacks=[KeepBest()],
    )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--data", choices=["etth1"], help="a published series (default: a made-up one)")
    add("--train", type=Path, metavar="FILE", help="a CSV file: a header, then a row for each step")
    add = parser.add_argument
    add("--model", choices=MODELS, default="lstm", help="default: %(default)s")
    add("--horizon", type=int, metavar="N", help="steps ahead (default: 96, if the file allows)")
    add("--season", type=int, metavar="N", help="steps in a cycle (default: found in the data)")
    flags.add_run_flags(parser, "forecast")
    return parser


def usable_columns(table: pd.DataFrame, train_end: int) -> pd.DataFrame:
    """Those that can be standardised by the training part."""
    varies = table[:train_end].nunique() > 1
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
    season = find_season(train, longest) if args.season is None else args.season
    if not 1 <= season <= longest:
        raise ValueError(f"--season must be from 1 to {longest} for a series of {rows:,} rows.")
    return horizon, season, min(max(season, horizon // 4), longest_patch)


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    with flags.plain_messages(parser):
        named = etth1 if args.data else made_up_series
        table = read_series(args.train.expanduser()) if args.train else named()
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
    flags.make_out_folder(parser, args)
    show_device()
    print(f"{rows:,} rows of {len(mean)} columns, with {np.isnan(series).sum():,} empty cells")
    print(f"Forecasting {horizon} steps from the last {steps}, with a season of {season}")

    train = cut_windows(series[:train_end], steps, steps, horizon, MOST_WINDOWS)
    valid = cut_windows(series[:valid_end], train_end, steps, horizon, MOST_WINDOWS // 4)
    keras.utils.set_random_seed(args.seed)
    column = column_model(args.model, patch, horizon)
    fit(column, train, valid, args.epochs)

    model = table_model(column, mean, variance)
    latest = readings[None, -steps:].astype("float32")
    future = pd.DataFrame(model.predict(latest, verbose=0)[0], columns=table.columns)
    with flags.saving(parser, args):
        save_model(model, args.out / "model.keras")
        export(model, args.out / "serving")  # The next numbered version for TF Serving.
        with replacing(args.out / "forecast.csv") as file:
            file.write(future.to_csv(index=False).encode())
        if args.model != "plain-lstm":
            title = [f"The last {steps} steps"]
            looks = explain_model(
                model, latest, series=latest, channels=table.columns, titles=title
            )
            looks.save_html(args.out / "attention.html")

    forecasters = {
        "repeating the last season": lambda past: repeat_season(past, season, horizon),
        "linear model": linear_model(train),
        "MSE": lambda past: column.predict(past[..., None], 1024, verbose=0)[..., 0],
    }
    print("Mean squared error on the test part, in standardised units:")
    for name, error in errors(forecasters, series, valid_end, steps, horizon).items():
        print(f"{name} {error:.3f}")


if __name__ == "__main__":
    main()
