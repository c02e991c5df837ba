"""Training in a graph, for the architectures that no example runs in this folder."""

import keras
import numpy as np
from brief_training import train_briefly
from exporting import with_random_weights

from keras_attn import (
    AttentionDecoder,
    DocumentClassifier,
    HardAttention,
    RecurrentTranslator,
    Reinforce,
    TextClassifier,
)

SOURCES = ["one two three", "four", "two one", "three four one two"]
TARGETS = ["一二三", "四", "二一", "三四一二"]
VECTORS = {
    "good": [1, 0],
    "superb": [0.9, 0.1],
    "bad": [-1, 0],
    "awful": [-0.9, -0.1],
    "it": [0, 1],
}
SMALL = {"width": 4, "units": 2}


def check_one_answer_for_each_text_in_order(model):
    texts = ["two one three", "", "two", "😀 שלום"]
    answers = model.translate(texts, max_length=3)
    assert answers == [model.translate(text, max_length=3)[0] for text in texts]
    assert len(set(answers)) > 2
    assert answers[1] == ""
    assert model.translate([]) == []


def test_a_classifier_trains():
    keras.utils.set_random_seed(0)
    options = {"architecture": "structured", "adversarial": 0, "width": 8, "units": 4}
    model = TextClassifier.for_corpus(SOURCES, [0, 1, 0, 1], **options)
    train_briefly(model, model.dataset(SOURCES, [0, 1, 0, 1]), eager=False)


def test_a_translator_trains_and_translates():
    keras.utils.set_random_seed(0)
    model = RecurrentTranslator.for_corpus(SOURCES, TARGETS, attention="local", width=16, units=8)
    train_briefly(model, model.dataset(SOURCES, TARGETS), eager=False)
    # Some random models give every text one answer, which would hide a wrong order.
    check_one_answer_for_each_text_in_order(with_random_weights(model, seed=3))


def test_words_that_training_never_saw_are_understood_and_saved(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_text("".join(f"{word} {x} {y}\n" for word, (x, y) in VECTORS.items()))
    texts, labels = ["it is good", "it is bad"] * 400, ["up", "down"] * 400
    keras.utils.set_random_seed(0)
    model = DocumentClassifier.for_corpus(texts, labels, vectors=path, encoder=None, **SMALL)
    model.compile()
    model.fit(model.dataset(texts, labels, batch_size=4), verbose=0)
    model.save(tmp_path / "model.keras")
    path.unlink()

    loaded, new = keras.saving.load_model(tmp_path / "model.keras"), ["It is superb", "it is awful"]
    assert loaded.classify(new) == ["up", "down"]
    np.testing.assert_array_equal(loaded.probabilities(new), model.probabilities(new))


def test_a_decoder_learns_where_to_look_through_fit_and_reloads(tmp_path):
    # One of five keys is flagged and holds the class; the others hold classes at random.
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    classes, flagged = rng.integers(4, size=(2000, 5)), rng.integers(5, size=2000)
    memories = np.concatenate([np.eye(4)[classes], np.eye(5)[flagged][..., None]], axis=-1)
    x, y = (np.ones((2000, 1, 1)), memories), classes[np.arange(2000), flagged][:, None]

    inputs = keras.Input((1, 1)), keras.Input((5, 5))
    attention = HardAttention(estimator="reinforce")
    decoded = AttentionDecoder(keras.layers.GRUCell(16), attention, style="luong")(*inputs)
    trainer = Reinforce(keras.Model(inputs, keras.layers.Dense(4, "softmax")(decoded)))
    trainer.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    trainer.fit(x, y, epochs=4, verbose=0, validation_split=0.1)
    assert (np.argmax(trainer.model(x), -1) == y).mean() > 0.99

    trainer.save(tmp_path / "trainer.keras")
    loaded = keras.saving.load_model(tmp_path / "trainer.keras")
    np.testing.assert_allclose(loaded(x), trainer(x))
    assert float(loaded.baseline.value) == float(trainer.baseline.value) > 0
