import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from brief_training import STEPS, train_briefly

from keras_attn import (
    AspectClassifier,
    DocumentClassifier,
    TextClassifier,
    Tokenizer,
    attention_weights,
)
from keras_attn.text.models.aspect_classifier import weigh_by_location

CLUES = {"café": "drink", "饺子": "food", "bus": "travel"}
FRAMES = ["{}", "where is the {} today", "we waited. then came the {}! good", "我想要{}。谢谢"]
TEXTS = [frame.format(clue) for frame in FRAMES for clue in CLUES]
LABELS = [*CLUES.values()] * len(FRAMES)
SMALL = {"width": 16, "units": 8, "dropout": 0.1, "token_dropout": 0.05}
MODELS = {
    "lstm": (TextClassifier, {}),
    **{  # An adversarial step takes twice as long to trace, so one model has it.
        name: (TextClassifier, {"architecture": name, "adversarial": 0})
        for name in ("structured", "multidim", "transformer")
    },
    "hierarchical": (DocumentClassifier, {}),
}


def make(name="lstm", **options):
    keras.utils.set_random_seed(0)
    kind, choice = MODELS[name]
    return kind.for_corpus(TEXTS, LABELS, **SMALL, **choice, **options)


@pytest.fixture(scope="module", params=MODELS)
def trained(request):
    model = make(request.param)
    train_briefly(model, model.dataset(TEXTS, LABELS, batch_size=len(TEXTS)))
    return model


def test_a_label_is_the_likeliest_of_its_own_row(trained):
    alone = np.concatenate([trained.probabilities(text) for text in TEXTS])
    assert len(np.unique(alone.round(5), axis=0)) == len(TEXTS)
    np.testing.assert_allclose(trained.probabilities(TEXTS), alone, atol=1e-5)
    assert trained.classify(TEXTS) == [trained.labels[number] for number in alone.argmax(1)]


def test_a_text_does_not_depend_on_its_batch(trained):
    texts = ["", TEXTS[3], "😀 שלום", TEXTS[6] * 9]
    together = trained.probabilities(texts)
    alone = np.concatenate([trained.probabilities([text]) for text in texts])
    np.testing.assert_allclose(together, alone, atol=1e-5)
    np.testing.assert_allclose(together.sum(axis=1), 1, atol=1e-5)


def test_case_spacing_and_the_form_of_accents_make_no_difference(trained):
    plain, other = trained.probabilities(["the café", "  THE\u00a0 CAFE\u0301 "])
    np.testing.assert_allclose(plain, other, atol=1e-6)


def test_texts_come_in_any_container(trained):
    texts, expected = TEXTS[:3], trained.probabilities(TEXTS[:3])
    containers = (tuple, np.array, pd.Series, tf.constant, tf.data.Dataset.from_tensor_slices)
    for container in containers:
        np.testing.assert_array_equal(trained.probabilities(container(texts)), expected)
    assert trained.classify("bus") == trained.classify(texts)[2:]
    assert trained.classify([]) == []


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_saved_model_keeps_its_optimizer_and_predictions(trained, tmp_path):
    trained.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert int(loaded.optimizer.iterations.value) == STEPS
    for ours, theirs in zip(loaded.optimizer.variables, trained.optimizer.variables, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    ids = trained.encode(TEXTS)[0].to_tensor()
    np.testing.assert_array_equal(loaded(ids), trained(ids))
    assert (loaded.labels, loaded.tokenizer.model) == (trained.labels, trained.tokenizer.model)


def test_the_structured_penalty_is_in_the_loss():
    model = make("structured")
    model.compile()
    # A one-token text gives four equal hops, so A Aᵀ is all ones: twelve are off the diagonal.
    ids, label = np.array([[270]]), np.array([1])
    plain = -np.log(model(ids)[0]) @ (0.1 / 3 + np.array([0, 0.9, 0]))
    assert model.test_on_batch(ids, label)[0] == pytest.approx(plain + 0.01 * 12, rel=1e-5)


def test_predict_and_attention_weights_keep_the_order_of_an_unshuffled_dataset():
    model, texts = make(), [TEXTS[6], "bus", TEXTS[3]]
    model.compile(run_eagerly=True)
    batches = model.dataset(texts, LABELS[:3], batch_size=2, shuffle=False)
    alone = [model(model.encode(text)[0].to_tensor())[0] for text in texts]
    np.testing.assert_allclose(model.predict(batches, verbose=0), alone, atol=1e-6)
    counts = np.count_nonzero(attention_weights(model, batches)["pooling"], axis=1)
    assert counts.tolist() == list(map(len, model.tokenizer.encode(texts)))
    with pytest.raises(ValueError, match="shuffle=False"):
        model.predict(model.dataset(texts, LABELS[:3]))


def test_integer_labels_become_names():
    model = TextClassifier(Tokenizer.train(TEXTS), labels=[7, 3], **SMALL)
    ((_, numbers),) = model.dataset(["bus", "the bus"], np.array([3, 7]), shuffle=False)
    assert (model.labels, numbers.numpy().tolist()) == (["7", "3"], [1, 0])


def test_long_texts_are_cut_with_a_warning_that_counts_them():
    model = make(max_length=2)
    with pytest.warns(UserWarning, match="1 of 2 texts are cut to 2 tokens"):
        cut, short = model.probabilities(["the bus the café", "the bus"])
    np.testing.assert_allclose(cut, short, atol=1e-6)


def test_a_document_is_split_wrapped_and_cut():
    model = make("hierarchical", sentence_length=2, max_length=3)
    the, bus = model.tokenizer.encode("the bus")[0]
    with pytest.warns(UserWarning, match="1 of 1 texts are cut to 3 sentences; the longest has 4"):
        ((ids, _),) = model.dataset("the bus the\nbus\nthe", "travel")
    assert ids.numpy().tolist() == [[[the, bus], [the, 0], [bus, 0]]]


def test_a_documents_dropped_tokens_are_as_if_never_written():
    keras.utils.set_random_seed(0)
    rates = {"dropout": 0, "sentence_dropout": 0, "token_dropout": 0.5}
    model = DocumentClassifier(Tokenizer.train(["a b"]), ["no", "yes"], width=4, units=2, **rates)
    model.set_weights([np.random.normal(size=weight.shape) for weight in model.get_weights()])
    subsets = np.array(model(np.array([[[7, 9]], [[7, 0]], [[9, 0]], [[0, 0]]])))[:, 0]
    trained = np.array(model(np.tile([[7, 9]], (40, 1, 1)), training=True))[:, :1]
    matches = np.isclose(trained, subsets, atol=1e-6)
    assert matches.any(axis=1).all()
    assert matches.any(axis=0).all()


def test_a_small_corpus_gets_a_narrower_transformer_and_more_epochs():
    model, large = (
        TextClassifier.for_corpus(TEXTS * n, LABELS * n, architecture="transformer")
        for n in (1, 400)
    )
    assert model.width < large.width
    assert model.suggest_epochs(range(10)) > model.suggest_epochs(range(100_000)) >= 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model: model.dataset(["a"], ["taxi"]), r"lacks, such as \['taxi'\]"),
        (lambda model: model.dataset(["a", "b"], ["food"]), "2 texts and 1 labels"),
        (lambda model: model(tf.constant(["a"])), "takes token ids, but got strings"),
        (lambda model: model.fit(["a"], ["food"]), "takes token ids, but got strings"),
        (lambda model: model.evaluate(pd.Series(["a"])), "takes token ids, but got strings"),
        (lambda model: model.predict(np.array(["a"])), "takes token ids, but got strings"),
        (lambda model: model.dataset([], []), "`texts` is empty"),
        (lambda model: model.classify(["a", None]), r"texts\[1\] is missing"),
        (lambda model: TextClassifier(model.tokenizer, ["only"]), "two or more classes"),
        (lambda model: TextClassifier(model.tokenizer, LABELS), r"sorted\(set\(labels\)\)"),
        (lambda model: TextClassifier(model.tokenizer, [0, 1], architecture="cnn"), "one of"),
    ],
)
def test_wrong_input_is_refused(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(make())


def test_memory_is_weighted_by_distance_to_the_aspect():
    # Five real tokens after one of padding; the aspect is the third and fourth of them.
    mask, in_aspect = np.array([[[0, 1, 1, 1, 1, 1]], [[0, 0, 0, 1, 1, 0]]], bool)
    memory = weigh_by_location(np.full((1, 6, 1), 10, "float32"), mask, in_aspect)
    expected = [[6, -0.4], [8, -0.2], [10, 0], [10, 0], [8, 0.2]]
    np.testing.assert_allclose(memory[0, 1:], expected, atol=1e-6)


@pytest.fixture(scope="module")
def aspect_model():
    rows = [
        (f"the {things[0]} was {words[0]} but the {things[1]} was {words[1]}", thing, word)
        for things in itertools.permutations(["food", "price", "rice"], 2)
        for words in itertools.product(["good", "bad"], repeat=2)
        for thing, word in zip(things, words, strict=True)
    ]
    columns = [list(column) for column in zip(*rows, strict=True)]
    keras.utils.set_random_seed(0)
    model = AspectClassifier.for_corpus(*columns, **SMALL, max_length=9)
    train_briefly(model, model.dataset(*columns, batch_size=len(rows)))
    return model


def test_one_sentence_is_read_anew_for_each_aspect(aspect_model):
    sentence = "the price was bad but the rice was good"
    price, rice = aspect_model.probabilities([sentence] * 2, ["price", "rice"])
    assert np.abs(price - rice).max() > 1e-4


def test_a_mark_means_the_same_as_a_mention(aspect_model):
    texts = ["the $T$ was bad", "the Food was bad", "", "no aspect"]
    marked, mentioned, *odd = aspect_model.probabilities(texts, ["food", "food", "", ""])
    np.testing.assert_allclose(marked, mentioned, atol=1e-6)
    assert np.isfinite(odd).all()
    with pytest.raises(ValueError, match="does not hold its aspect"):
        aspect_model.classify("the food was bad", "wine")


def test_a_long_text_is_cut_around_its_aspect(aspect_model):
    text = "the " * 30 + "food" + " was" * 30
    with pytest.warns(UserWarning, match="cut to 9 tokens"):
        (((ids, in_aspect), _),) = aspect_model.dataset(text, "food", "good")
    assert aspect_model.tokenizer.decode(ids.numpy().tolist()) == ["the " * 4 + "food" + " was" * 4]
    assert in_aspect.numpy().tolist() == [[0, 0, 0, 0, 1, 0, 0, 0, 0]]
