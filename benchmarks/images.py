"""Train a small CNN with and without each gate, and a ViT, on scikit-learn's 8 by 8 digits.

Three-fold cross-validation tests each of the 1,797 images once. No setting was tuned. It needs the
`examples` extra, and no network. Run: python benchmarks/images.py
"""

import argparse
from collections.abc import Callable

import keras
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold

import keras_attn


def cnn(gate: Callable[[], keras.Layer]) -> list[keras.Layer]:
    return [
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        gate(),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 3, activation="relu"),
        layers.Flatten(),
    ]


def vit() -> list[keras.Layer]:
    return [
        layers.Conv2D(32, 4, strides=4),
        keras_attn.LearnedTokens(),
        keras_attn.PositionalEncoding(learned=True, max_length=1 + 2 * 2),
        keras_attn.TransformerStack(2, 4, 64, norm_first=True, activation="gelu"),
        layers.Lambda(lambda tokens: tokens[:, 0]),
    ]


MODELS = {
    "CNN": lambda: cnn(layers.Identity),
    "CNN with `SqueezeExcitation`": lambda: cnn(keras_attn.SqueezeExcitation),
    "CNN with `CBAM`": lambda: cnn(keras_attn.CBAM),
    "ViT": vit,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30, help="default: %(default)s")
    epochs = parser.parse_args().epochs

    digits = load_digits()
    images, labels = digits.images[..., None] / 16, digits.target
    folds = list(StratifiedKFold(3, shuffle=True, random_state=0).split(images, labels))
    print("| model | weights | accuracy | errors in each fold |\n|---|---|---|---|")
    for name, body in MODELS.items():
        errors = []
        for seed, (train, test) in enumerate(folds):
            keras.utils.set_random_seed(seed)
            model = keras.Sequential([keras.Input((8, 8, 1)), *body(), layers.Dense(10, "softmax")])
            rate = keras.optimizers.schedules.CosineDecay(3e-3, epochs * len(train) // 32)
            model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
            model.fit(images[train], labels[train], epochs=epochs, verbose=0)
            guesses = keras.ops.convert_to_numpy(model(images[test])).argmax(axis=1)
            errors.append(int((guesses != labels[test]).sum()))
        accuracy, listed = 1 - sum(errors) / len(labels), ", ".join(map(str, errors))
        print(f"| {name} | {model.count_params():,} | {accuracy:.1%} | {listed} |", flush=True)


if __name__ == "__main__":
    main()
