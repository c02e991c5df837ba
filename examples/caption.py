"""Read four handwritten digits off one image, left to right, and draw where the model looked.

The digits come with scikit-learn, so this needs no network.
"""

import os

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Up to twice as fast on some processors.

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

import keras
import numpy as np
from keras import layers, ops
from sklearn.datasets import load_digits

from keras_attn import (
    AttentionDecoder,
    BahdanauAttention,
    HardAttention,
    PositionalEncoding,
    Reinforce,
    WarmupDecay,
    attention_weights,
    cli,
    explain_images,
)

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


def make_model(kind: str, coverage: float) -> keras.Model:
    """A reader that takes an image and the numbers of its steps."""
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
        layers.GRUCell(64), attention, style="luong", coverage_penalty=coverage, name="decoder"
    )
    # The digits are unrelated, so a step is told its number rather than the digit before it.
    output = decoder(layers.Embedding(DIGITS, 16)(steps), grid)
    return keras.Model((image, steps), layers.Dense(10, "softmax")(output))


def main() -> None:
    parser = cli.script_parser("caption", __doc__)
    kinds = ("soft", "straight_through", "reinforce")
    parser.add_argument("--attention", choices=kinds, default="soft", help="default: %(default)s")
    parser.add_argument("--coverage", type=float, default=0.0, help="the doubly stochastic penalty")
    args = parser.parse_args()
    outputs = cli.Outputs(parser, args, "model.keras", "attention.html", "attention.png")
    cli.show_device()
    keras.utils.set_random_seed(args.seed)

    # No handwritten digit is in two of the three parts.
    train, train_digits, _ = make_images(slice(0, 1300), 12_800)
    valid, valid_digits, _ = make_images(slice(1300, 1450), 500)
    test, test_digits, touched = make_images(slice(1450, None), 1000)

    model = make_model(args.attention, args.coverage)
    trainer = Reinforce(model) if args.attention == "reinforce" else model
    epochs = args.epochs or 10
    rate = WarmupDecay(5e-3, 100, total_steps=epochs * len(train_digits) // BATCH)
    optimizer = keras.optimizers.Adam(rate, global_clipnorm=1.0)
    trainer.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    with outputs.keeping_best() as keep_best:
        trainer.fit(
            train,
            train_digits,
            batch_size=BATCH,
            epochs=epochs,
            validation_data=(valid, valid_digits),
            callbacks=[keep_best],
        )
    outputs.save_model(model)

    read = model.predict(test, verbose=0).argmax(-1)
    weights = attention_weights(model, test)["decoder"].reshape(touched.shape)
    looks = explain_images(1 - test[0][:5], weights[:5], grid=GRID, tokens=read[:5])  # Dark ink.
    with outputs.writing() as out:
        looks.save_html(out / "attention.html")
        cli.write_plot(out / "attention.png", looks.plot())
    print(f"Where it looked is drawn in {out / 'attention.png'}")
    print(f"weight on the digit being read {(weights * touched).sum((2, 3)).mean():.3f}")
    print(f"accuracy {(read == test_digits).mean():.3f}")
    outputs.finish()


if __name__ == "__main__":
    main()
