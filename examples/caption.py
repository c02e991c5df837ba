"""Read four handwritten digits off one image, left to right, and draw where the model looked.

The digits come with scikit-learn, so this needs no network.
"""

import argparse
import os
from pathlib import Path

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Up to twice as fast on some processors.

import keras
import numpy as np
from keras import layers, ops
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from keras_attn import (
    AttentionDecoder,
    BahdanauAttention,
    HardAttention,
    PositionalEncoding,
    Reinforce,
    WarmupDecay,
)
from keras_attn.text import flags

DIGITS, SIDE = 4, 8  # Each 8 x 8 digit lies somewhere in a band of its own.
HEIGHT, BAND, CELL = 16, 12, 4
GRID = (HEIGHT // CELL, DIGITS * BAND // CELL)
BATCH, FEATURES = 64, 64


def make_images(part: slice, count: int) -> tuple[tuple, np.ndarray, np.ndarray]:
    """The model's inputs, the digits, and for each digit the grid cells that it touches."""
    digits = load_digits()
    rng = np.random.default_rng(0)
    chosen = rng.choice(rng.permutation(len(digits.target))[part], (count, DIGITS))
    images = np.zeros((count, HEIGHT, DIGITS * BAND, 1), "float32")
    touched = np.zeros((count, DIGITS, *GRID), bool)
    for row, step in np.ndindex(chosen.shape):
        y, x = rng.integers(HEIGHT - SIDE + 1), step * BAND + rng.integers(BAND - SIDE + 1)
        images[row, y : y + SIDE, x : x + SIDE, 0] = digits.images[chosen[row, step]] / 16
        cells = [slice(start // CELL, (start + SIDE - 1) // CELL + 1) for start in (y, x)]
        touched[row, step, *cells] = True
    steps = np.tile(np.arange(DIGITS), (count, 1))
    return (images, steps), digits.target[chosen], touched


def make_model(kind: str, coverage: float) -> tuple[keras.Model, keras.Model]:
    """The reader, and a view of it that gives the attention weights."""
    image = keras.Input((HEIGHT, DIGITS * BAND, 1))
    steps = keras.Input((DIGITS,), dtype="int32")

    # Each cell of the grid sees about one digit's worth of pixels, and knows its column.
    grid = layers.MaxPooling2D()(layers.Conv2D(16, 5, padding="same", activation="relu")(image))
    grid = layers.Conv2D(FEATURES, 3, padding="same", activation="relu")(grid)
    lines = ops.reshape(layers.MaxPooling2D()(grid), (-1, GRID[1], FEATURES))
    grid = ops.reshape(PositionalEncoding()(lines), (-1, *GRID, FEATURES))

    if kind == "soft":
        attention: keras.Layer = BahdanauAttention(32, gate=True)
    else:
        attention = HardAttention("concat", units=32, estimator=kind)
    decoder = AttentionDecoder(
        layers.GRUCell(64), attention, style="luong", coverage_penalty=coverage
    )
    # The digits are unrelated, so a step is told its number rather than the digit before it.
    output, weights = decoder(
        layers.Embedding(DIGITS, 16)(steps), grid, return_attention_scores=True
    )
    probabilities = layers.Dense(10, "softmax")(output)
    return keras.Model((image, steps), probabilities), keras.Model((image, steps), weights)


def draw(images: np.ndarray, weights: np.ndarray, read: np.ndarray, path: Path) -> None:
    """A row for each image and a column for each step, with the weights laid over the image."""
    figure = Figure(figsize=(3 * DIGITS, 1.4 * len(images)), layout="constrained")
    for (row, step), axes in np.ndenumerate(figure.subplots(len(images), DIGITS)):
        axes.imshow(images[row, ..., 0], cmap="gray_r")
        shade = np.kron(weights[row, step], np.ones((CELL, CELL)))
        axes.imshow(
            np.ones_like(shade), cmap="Wistia", vmin=0, vmax=1, alpha=0.7 * shade / shade.max()
        )
        axes.set(xticks=[], yticks=[], title=f"digit {step + 1} read as {read[row, step]}")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ("soft", "straight_through", "reinforce")
    parser.add_argument("--attention", choices=kinds, default="soft", help="default: %(default)s")
    parser.add_argument("--coverage", type=float, default=0.0, help="the doubly stochastic penalty")
    flags.add_run_flags(parser, "caption")
    args = parser.parse_args()
    flags.make_out_folder(parser, args)
    keras.utils.set_random_seed(args.seed)

    # No handwritten digit is in two of the three parts.
    train, train_digits, _ = make_images(slice(0, 1300), 12_800)
    valid, valid_digits, _ = make_images(slice(1300, 1450), 500)
    test, test_digits, touched = make_images(slice(1450, None), 1000)

    model, looks = make_model(args.attention, args.coverage)
    trainer = Reinforce(model) if args.attention == "reinforce" else model
    epochs = args.epochs or 10
    rate = WarmupDecay(5e-3, 100, total_steps=epochs * len(train_digits) // BATCH)
    optimizer = keras.optimizers.Adam(rate, global_clipnorm=1.0)
    trainer.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    keep_best = keras.callbacks.EarlyStopping(patience=epochs, restore_best_weights=True)
    trainer.fit(
        train,
        train_digits,
        batch_size=BATCH,
        epochs=epochs,
        validation_data=(valid, valid_digits),
        callbacks=[keep_best],
    )
    model.save(args.out / "model.keras")

    read = model.predict(test, verbose=0).argmax(-1)
    weights = looks.predict(test, verbose=0).reshape(touched.shape)
    draw(test[0][:5], weights, read, args.out / "attention.png")
    print(f"Where it looked is drawn in {args.out / 'attention.png'}")
    print(f"weight on the digit being read {(weights * touched).sum((2, 3)).mean():.3f}")
    print(f"accuracy {(read == test_digits).mean():.3f}")


if __name__ == "__main__":
    main()
