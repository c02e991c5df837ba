"""Small untrained text models, with weights large enough for their attention to be uneven."""

import functools

import keras
import numpy as np

import keras_attn as ka

CORPUS = ["the food was good, but the service was slow.", "where is my card?", "今天 好吃"] * 20
LABELS = ["bad", "fair", "good"]
HOSTILE = (
    '</script><script>window.ran=1</script> <img src="missing.png" onerror="window.ran=1"> '
    "\"onmouseover=\"window.ran=1 '&amp;' <!-- $x$ $\\nosuch{$"
)


@functools.cache
def tokenizer():
    return ka.Tokenizer.train(CORPUS, lowercase=True)


@functools.cache
def model(name, **options):
    keras.utils.set_random_seed(0)
    small = {"width": 8, "units": 6, **options}
    if name == "document":
        made = ka.DocumentClassifier(tokenizer(), [HOSTILE, *LABELS[1:]], **small)
    elif name == "aspect":
        made = ka.AspectClassifier(tokenizer(), LABELS, **small)
    elif name == "recurrent":
        made = ka.RecurrentTranslator(tokenizer(), **small)
    elif name == "translator":
        made = ka.TransformerTranslator(tokenizer(), width=12, ff_dim=8, num_layers=2, num_heads=3)
    else:
        heads = None if name == "lstm" else 2
        made = ka.TextClassifier(tokenizer(), LABELS, architecture=name, heads=heads, **small)
    random = np.random.default_rng(0)
    made.set_weights([random.normal(0, 0.6, weight.shape) for weight in made.get_weights()])
    return made


def ids(text):
    """A batch of one text."""
    return np.array(tokenizer().encode(text))


def by_word(weights, text):
    """Sum the last axis over each space-separated word, whose pieces are counted by encoding it."""
    ends = np.cumsum([len(pieces) for pieces in tokenizer().encode(text.split())])
    return np.stack([part.sum(-1) for part in np.split(weights, ends[:-1], axis=-1)], axis=-1)


def by_word_pair(weights, text):
    """Keys summed and queries averaged over each word."""
    counts = by_word(np.ones(weights.shape[-1]), text)
    return (by_word(by_word(weights, text).swapaxes(-1, -2), text) / counts).swapaxes(-1, -2)


def encoder_weights(text):
    """The Transformer classifier's `(layers, heads, pieces, pieces)`, rollout and pooling."""
    found = ka.attention_weights(model("transformer"), ids(text))
    first, second = (found[f"encoder/block_{index}"][0] for index in (0, 1))
    eye = np.eye(first.shape[-1])
    rollout = (second.mean(0) + eye) @ (first.mean(0) + eye) / 4
    return np.stack([first, second]), rollout, found["pooling"][0]
