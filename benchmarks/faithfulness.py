"""Print how well attribution and attention find what decided a model's answer.

Run: python benchmarks/faithfulness.py [planted] [reviews] [minilm]
"""

import argparse
import collections
import time
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_attn as ka

SHARE = 0.2
ENCODERS = {
    "LSTM": lambda: [layers.LSTM(32, return_sequences=True)],
    "BiLSTM": lambda: [layers.Bidirectional(layers.LSTM(32, return_sequences=True))],
    "two Transformer blocks": lambda: [ka.PositionalEncoding(), ka.TransformerStack(2, 2, 64)],
}


def trained(first: list[Any], x: Any, y: np.ndarray, epochs: int) -> keras.Model:
    head = layers.Dense(int(y.max()) + 1, "softmax")
    model = keras.Sequential([*first, ka.AttentionPooling(), head])
    model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=epochs, verbose=0)
    return model


def planted() -> None:
    """Classes 1 and 2 each have a cause at one place. Class 0 has none, and is not scored."""
    random, count, tested = np.random.default_rng(0), 3150, 150
    rows, labels = np.arange(count), random.integers(3, size=count)

    def report(name: str, model: keras.Model, x: np.ndarray, causes: np.ndarray) -> None:
        accuracy = np.mean(np.argmax(model(x[:tested]), axis=1) == labels[:tested])
        shares = []
        for method in ("attention", "integrated_gradients"):
            best = ka.attribute(model, x[:tested], method=method).reshape(tested, -1).argmax(axis=1)
            # Attention cannot tell channels apart, so it need only find the step.
            right = causes.any(2, keepdims=True) if (method, x.ndim) == ("attention", 3) else causes
            hits = np.broadcast_to(right, x.shape).reshape(count, -1)[rows[:tested], best]
            shares.append(f"{hits[labels[:tested] > 0].mean():.0%}")
        print(f"| {name} | {accuracy:.0%} | {' | '.join(shares)} |", flush=True)

    print(f"Top score on the cause, in {np.sum(labels[:tested] > 0)} held-out rows that have one")
    print("| model | accuracy | attention | integrated gradients |\n|---|---|---|---|")
    lengths = random.integers(8, 21, count)
    ids = random.integers(3, 50, (count, 20)) * (np.arange(20) < lengths[:, None])
    ids[rows[labels > 0], random.integers(lengths)[labels > 0]] = labels[labels > 0]
    for name, encoder in ENCODERS.items():
        keras.utils.set_random_seed(0)
        first = [layers.Embedding(50, 32, mask_zero=True), *encoder()]
        report(name, trained(first, ids[tested:], labels[tested:], 3), ids, np.isin(ids, (1, 2)))

    causes = np.zeros((count, 30, 4), bool)
    starts = random.integers(28, size=count)
    for offset in range(3):
        causes[rows, starts + offset, labels] = labels > 0
    series = (random.normal(size=causes.shape) + 4 * causes).astype("float32")
    for name, x in ("near 0", series), ("far from 0", series + np.array([900, -50, 300, 20], "f4")):
        keras.utils.set_random_seed(0)
        scale = layers.Normalization(mean=x[tested:].mean(axis=(0, 1)), variance=np.ones(4))
        model = trained(
            [keras.Input((30, 4)), scale, *ENCODERS["LSTM"]()], x[tested:], labels[tested:], 4
        )
        report(f"LSTM on four channels {name}", model, x, causes)


def sentences(split: Any) -> tuple[list[str], np.ndarray]:
    """SemEval's restaurant sentences of up to 20 words that are only positive or negative."""
    opinions = collections.defaultdict(set)
    for (text, aspect), label in zip(*split, strict=True):
        opinions[text.replace("$T$", aspect)].add(label)
    kept = {x: y == {"positive"} for x, y in opinions.items() if y in ({"positive"}, {"negative"})}
    kept = {text: label for text, label in kept.items() if len(text.split()) <= 20}
    return list(kept), np.array(list(kept.values()), int)


def deletions(name: str, explained: Any, predict: Any, labels: np.ndarray) -> None:
    """The words are taken out of the text, which the model then reads afresh."""
    before = predict([" ".join(item.tokens) for item in explained])
    classes, random, falls = before.argmax(axis=1), np.random.default_rng(0), []
    for way in (lambda x: random.random(len(x.tokens)), lambda x: x.weights, lambda x: x.scores):
        texts = []
        for item in explained:
            top = np.argsort(-way(item))[: max(1, round(SHARE * len(item.tokens)))]
            texts.append(" ".join(np.delete(item.tokens, top)))
        falls.append((before - predict(texts))[np.arange(len(texts)), classes].mean())
    print(
        f"Fall in the prediction's probability without the top fifth of words, {len(labels)} texts"
    )
    print("| model | accuracy | random | attention | integrated gradients |\n|---|---|---|---|---|")
    print(
        f"| {name} | {np.mean(classes == labels):.0%} | {' | '.join(f'{x:.3f}' for x in falls)} |"
    )


def reviews(train: tuple, test: tuple) -> keras.Model:
    keras.utils.set_random_seed(0)
    reader = layers.TextVectorization()
    reader.adapt(train[0])
    embedding = layers.Embedding(reader.vocabulary_size(), 32, mask_zero=True)
    inner = trained([embedding, *ENCODERS["BiLSTM"]()], reader(train[0]), train[1], 3)
    model = keras.Sequential([keras.Input((), dtype="string"), reader, inner])
    explained = ka.explain_model(model, test[0])
    deletions("BiLSTM", explained, lambda x: np.asarray(inner(reader(x))), test[1])
    print(ka.faithfulness(model, test[0]))
    speed(model, test[0][:11])
    return model


def speed(model: keras.Model, texts: list[str]) -> None:
    seconds, words = [], []
    for text in texts:
        start = time.process_time()
        words.append(len(ka.explain_model(model, [text])[0].tokens))
        seconds.append(time.process_time() - start)
    print(
        f"After the first, one text of {min(words[1:])} to {max(words[1:])} words takes a median "
        f"of {np.median(seconds[1:]):.2f} s of CPU time, and at most {max(seconds[1:]):.2f} s"
    )


def minilm(train: tuple, test: tuple) -> keras.Model:
    keras.utils.set_random_seed(0)
    labels = np.array(["negative", "positive"])[train[1]]
    encoder = "sentence-transformers/all-MiniLM-L6-v2"
    model = ka.TextClassifier.for_corpus(train[0], labels, encoder=encoder)
    batches = model.dataset(train[0], labels)
    model.compile(total_steps=2 * len(batches))
    model.fit(batches, epochs=2, verbose=0)
    deletions("MiniLM", model.explain(test[0]), model.probabilities, test[1])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all three")
    parser.add_argument("--texts", type=int, default=100, help="of the test set; default: 100")
    args = parser.parse_args()
    if unknown := set(args.parts) - {"planted", "reviews", "minilm"}:
        parser.error(f"there is no part {sorted(unknown)}")
    for part in args.parts or ["planted", "reviews", "minilm"]:
        if part == "planted":
            planted()
            continue
        corpus = ka.load_corpus("semeval14")
        test = tuple(x[: args.texts] for x in sentences(corpus.test))
        {"reviews": reviews, "minilm": minilm}[part](sentences(corpus.train), test)


if __name__ == "__main__":
    main()
