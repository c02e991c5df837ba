import functools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from brief_training import train_briefly
from exporting import reloaded, with_random_weights

from keras_attn import (
    AspectClassifier,
    DocumentClassifier,
    TextClassifier,
    Tokenizer,
    attention_weights,
)
from keras_attn.text.models.aspect_classifier import weigh_by_location

pytestmark = pytest.mark.usefixtures("eagerly")

CLUES = {"café": "drink", "饺子": "food", "bus": "travel"}
FRAMES = ["{}", "the {}", "{}! the"]
TEXTS = [frame.format(clue) for frame in FRAMES for clue in CLUES]
LABELS = [*CLUES.values()] * len(FRAMES)
SMALL = {"width": 8, "units": 4, "dropout": 0.1, "token_dropout": 0.05}
MODELS = {
    "lstm": (TextClassifier, {}),
    **{  # An adversarial step takes twice as long, so one model has it.
        name: (TextClassifier, {"architecture": name, "adversarial": 0})
        for name in ("structured", "multidim", "transformer")
    },
    "hierarchical": (DocumentClassifier, {}),
}


def make(name="lstm", **options):
    keras.utils.set_random_seed(0)
    kind, choice = MODELS[name]
    return kind.for_corpus(TEXTS, LABELS, **SMALL, **choice, **options)


@functools.cache
def trained(name):
    model = make(name)
    train_briefly(model, model.dataset(TEXTS, LABELS))
    return model


@pytest.mark.parametrize("name", MODELS)
def test_it_learns_and_a_text_does_not_depend_on_its_batch(name):
    model, texts = trained(name), ["the bus! bus", ""]
    alone = np.concatenate([model.probabilities(text) for text in texts])
    assert not np.allclose(*alone, atol=1e-5)
    np.testing.assert_allclose(model.probabilities(texts), alone, atol=1e-6)
    np.testing.assert_allclose(alone.sum(axis=1), 1, atol=1e-5)


def test_a_label_is_the_likeliest_of_its_own_row_in_any_container():
    model = trained("structured")
    likeliest = [model.labels[number] for number in model.probabilities(TEXTS[:3]).argmax(axis=1)]
    assert model.classify(pd.Series(TEXTS[:3])) == likeliest
    assert model.answers(np.eye(3)[[2, 0]]) == ["travel", "drink"]
    assert model.classify([]) == []


@pytest.mark.parametrize("name", ["lstm", "hierarchical"])
def test_case_spacing_and_the_form_of_accents_make_no_difference(name):
    plain, other = trained(name).encode(["the café", "  THE\u00a0 CAFE\u0301 "])[0].to_list()
    assert plain == other


def test_a_saved_model_keeps_its_optimizer_and_predictions(tmp_path):
    model = trained("multidim")
    loaded = reloaded(model, tmp_path)
    assert int(loaded.optimizer.iterations.value) == 1
    for ours, theirs in zip(loaded.optimizer.variables, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    np.testing.assert_array_equal(loaded.probabilities("bus"), model.probabilities("bus"))
    assert (loaded.labels, loaded.tokenizer.model) == (model.labels, model.tokenizer.model)


def test_a_summary_ends_with_the_head_though_the_weights_do_not():
    model, lines = trained("lstm"), []
    model.summary(print_fn=lambda text, **_: lines.append(text))
    assert "".join(lines).index("pooling") < "".join(lines).index("head")
    assert model.layers[-1] is model.pooling


def test_the_structured_penalty_is_in_the_loss():
    model = trained("structured")
    # A one-token text gives four equal hops, so A Aᵀ is all ones: twelve are off the diagonal.
    ids, label = np.array([[270]]), np.array([1])
    plain = -np.log(model(ids)[0]) @ (0.1 / 3 + np.array([0, 0.9, 0]))
    model.reset_metrics()
    assert model.test_on_batch(ids, label)[0] == pytest.approx(plain + 0.01 * 12, rel=1e-5)


def test_predict_and_attention_weights_keep_the_order_of_an_unshuffled_dataset():
    model, texts = trained("lstm"), [TEXTS[6], "bus", TEXTS[3]]
    batches = model.dataset(texts, LABELS[:3], batch_size=2, shuffle=False)
    found = model.predict(batches, verbose=0)
    np.testing.assert_allclose(found, model.probabilities(texts), atol=1e-6)
    counts = np.count_nonzero(attention_weights(model, batches)["pooling"], axis=1)
    assert counts.tolist() == list(map(len, model.tokenizer.encode(texts)))
    with pytest.raises(ValueError, match="shuffle=False"):
        model.predict(model.dataset(texts, LABELS[:3]))


def test_integer_labels_become_names():
    model = TextClassifier(Tokenizer.train(TEXTS), labels=[7, 3], **SMALL)
    assert (model.labels, model.task.targets(np.array([3, 7])).tolist()) == (["7", "3"], [1, 0])


def test_long_texts_are_cut_with_a_warning_that_counts_them():
    model = make(max_length=2)
    with pytest.warns(UserWarning, match="1 of 2 texts are cut to 2 tokens"):
        cut, short = model.encode(["the bus the café", "the bus"])[0].to_list()
    assert cut == short


def test_a_document_is_split_wrapped_and_cut():
    model = make("hierarchical", encoder=None, sentence_length=2, max_length=3)
    the, bus = model.tokenizer.encode("the bus")[0]
    with pytest.warns(UserWarning, match="1 of 1 texts are cut to 3 sentences; the longest has 4"):
        ids, _ = model.encode("the bus the\nbus\nthe")
    assert ids.to_list() == [[[the, bus], [the], [bus]]]


def test_a_documents_dropped_tokens_are_as_if_never_written():
    keras.utils.set_random_seed(0)
    rates = {"dropout": 0, "sentence_dropout": 0, "token_dropout": 0.5}
    model = DocumentClassifier(Tokenizer.train(["a b"]), ["no", "yes"], width=4, units=2, **rates)
    with_random_weights(model)
    subsets = np.array(model(np.array([[[7, 9]], [[7, 0]], [[9, 0]], [[0, 0]]])))[:, 0]
    trained = np.array(model(np.tile([[7, 9]], (40, 1, 1)), training=True))[:, :1]
    matches = np.isclose(trained, subsets, atol=1e-6)
    assert matches.any(axis=1).all()
    assert matches.any(axis=0).all()


def test_a_small_corpus_gets_a_narrower_transformer_and_more_epochs():
    model, large = (
        TextClassifier.for_corpus(TEXTS * n, LABELS * n, architecture="transformer", units=1)
        for n in (1, 500)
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
        (lambda model: TextClassifier(model.tokenizer, ["only"]), "2 or more classes"),
        (lambda model: TextClassifier(model.tokenizer, LABELS), r"sorted\(set\(labels\)\)"),
        (lambda model: TextClassifier(model.tokenizer, [0, 1], architecture="cnn"), "one of"),
    ],
)
def test_wrong_input_is_refused(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(trained("lstm"))


def test_memory_is_weighted_by_distance_to_the_aspect():
    # Five real tokens after one of padding; the aspect is the third and fourth of them.
    mask, in_aspect = np.array([[[0, 1, 1, 1, 1, 1]], [[0, 0, 0, 1, 1, 0]]], bool)
    memory = weigh_by_location(np.full((1, 6, 1), 10, "float32"), mask, in_aspect)
    expected = [[6, -0.4], [8, -0.2], [10, 0], [10, 0], [8, 0.2]]
    np.testing.assert_allclose(memory[0, 1:], expected, atol=1e-6)


@pytest.fixture(scope="module")
def aspect_model():
    texts = ["the food was bad", "rice good price bad", "price good"]
    columns = texts, ["food", "rice", "price"], ["bad", "good", "good"]
    keras.utils.set_random_seed(0)
    model = AspectClassifier.for_corpus(*columns, **SMALL, episodes=2, max_length=9)
    train_briefly(model, model.dataset(*columns))
    return model


def test_one_sentence_is_read_anew_for_each_aspect(aspect_model):
    sentence = "price bad rice good"
    price, rice = aspect_model.probabilities([sentence] * 2, ["price", "rice"])
    assert np.abs(price - rice).max() > 1e-5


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
        (ids, in_aspect), _ = aspect_model.encode(text, "food")
    assert aspect_model.tokenizer.decode(ids.to_list()) == ["the " * 4 + "food" + " was" * 4]
    assert in_aspect.to_list() == [[0, 0, 0, 0, 1, 0, 0, 0, 0]]
