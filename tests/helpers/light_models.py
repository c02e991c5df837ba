"""Models with few weights, since tracing a training step costs time for each."""

import functools

import keras

from keras_attn import StructuredSelfAttention, Tokenizer
from keras_attn.text.models.base import real_tokens
from keras_attn.text.models.classifier import Classifier, Encoder
from keras_attn.text.models.translator import Translator

TEXTS = [f"{word} {'x' * (i % 5)} {i}" for i in range(12) for word in ("good", "bad")]
LABELS = [text.split()[0] for text in TEXTS]
TOKENIZER = Tokenizer.train(TEXTS)


class TwoHops(Encoder):
    """Its pooling adds a loss of its own."""

    def build(self, model):
        model.pooling = StructuredSelfAttention(model.units, hops=2, penalty=0.5)
        model.pooling.build((None, None, model.width))
        return model.width

    def features(self, model, ids, embedded, training):
        return keras.ops.sum(model.pooling(embedded, mask=real_tokens(ids)), axis=1)

    def config(self, model):
        return {}


@keras.saving.register_keras_serializable("tests")
class SmallClassifier(Classifier):
    config_keys = ("dropout",)

    def __init__(self, tokenizer=TOKENIZER, dropout=0.0, **kwargs):
        sizes = {"width": 6, "units": 3, "token_dropout": 0.0, "max_length": 50}
        super().__init__(tokenizer, ["bad", "good"], TwoHops(), dropout=dropout, **sizes, **kwargs)
        self.build()


@keras.saving.register_keras_serializable("tests")
class SmallTranslator(Translator):
    """Each next token comes from the one before it and the sum of the source."""

    peak_rate = 1e-2
    config_keys = ()

    def __init__(self):
        super().__init__(TOKENIZER, width=6, dropout=0.0, max_length=50)
        self.embedding.build((None, None))
        self.built = True

    def call(self, inputs, training=None):
        source, target = map(self.embedding, inputs)
        return self._logits(target + keras.ops.mean(source, axis=1, keepdims=True))


@functools.cache
def train(kind):
    """Weights and logs after two epochs of batches that two replicas cannot share evenly."""
    keras.utils.set_random_seed(0)
    if kind == "translator":
        model = SmallTranslator()
        targets = ["x 1 " * (i * 5 % 7) for i in range(9)]
        parts = [(TEXTS[a:b], targets[a:b]) for a, b in ((0, 5), (5, 6), (6, 8))]
    else:
        model = SmallClassifier(adversarial=0.1)  # The translator has Keras's own `train_step`.
        texts = ["", *TEXTS[1:7], "", ""]  # The layer's loss leaves empty texts out.
        parts = [(texts[a:b], LABELS[a:b]) for a, b in ((0, 5), (5, 6), (6, 8), (7, 9))]
    sizes = {"batch_tokens": 999} if kind == "translator" else {}
    batches = functools.reduce(
        lambda first, second: first.concatenate(second),
        [model.dataset(*part, shuffle=False, **sizes) for part in parts],
    )
    # Unlike Adam, SGD shows a gradient of the wrong size. The norm clips some steps and not all.
    model.compile(keras.optimizers.SGD(0.5, global_clipnorm=0.7))
    history = model.fit(batches, validation_data=batches, epochs=2, verbose=0).history
    return {"weights": [weight.tolist() for weight in model.get_weights()], "logs": history}
