import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from brief_training import train_briefly
from exporting import reloaded
from scipy.special import log_softmax

from keras_attn import RecurrentTranslator, Tokenizer, TransformerTranslator

START, END = 2, 3
CHINESE = {"one": "一", "two": "二", "three": "三", "four": "四"}
PHRASES = [words for n in (1, 2, 3) for words in itertools.product(CHINESE, repeat=n)]
SOURCES = [" ".join(words) for words in PHRASES]
TARGETS = ["".join(CHINESE[word] for word in words) for words in PHRASES]
MODELS = {
    "transformer": (TransformerTranslator, {"num_layers": 1, "ff_dim": 8}),
    "bahdanau": (RecurrentTranslator, {"units": 8}),
    "luong": (RecurrentTranslator, {"units": 8, "attention": "luong"}),
    "local": (RecurrentTranslator, {"units": 8, "attention": "local", "window": 2}),
}
TOKENIZER = Tokenizer.train(SOURCES + TARGETS, vocab_size=300)


def make(name, **options):
    keras.utils.set_random_seed(0)
    kind, sizes = MODELS[name]
    return kind(TOKENIZER, width=8, dropout=0.0, **sizes, **options)


@functools.cache
def trained(name):
    model = make(name)
    source, target = np.array([[270, 271, END], [272, END, 0]]), np.array([[280, END], [END, 0]])
    so_far = np.array([[START, 280], [START, 0]])
    train_briefly(model, tf.data.Dataset.from_tensors(((source, so_far), target)))
    return model


# The widest beams have more slots than there are tokens.
@pytest.mark.parametrize(("name", "beam_size"), list(zip(MODELS, [310, 1, 310, 3], strict=True)))
def test_a_score_is_that_of_a_full_pass_over_the_row_alone_even_if_padded_left(name, beam_size):
    model, sources = trained(name), np.array([[270, END, 0], [280, 275, END]])
    found = model.search(sources, beam_size, length_penalty=9.0, max_length=2)
    for source, ids, score in zip(sources, found.ids.numpy(), found.scores.numpy(), strict=True):
        source, ids = np.trim_zeros(source), np.trim_zeros(ids)
        left = [0] * (len(source) - 2)  # Only the second row is padded.
        inputs = np.array([[*left, *source]]), np.array([[*left, START, *ids[:-1]]])
        logits = model(inputs)[0, len(left) :]
        total = log_softmax(logits, axis=-1)[np.arange(len(ids)), ids].sum()
        assert 2 <= len(ids) <= 3
        assert score == pytest.approx(total / ((5 + len(ids)) / 6) ** 9, abs=1e-4)


@pytest.mark.parametrize("name", ["transformer", "local"])
def test_it_has_gradients_and_searches_in_mixed_precision(name):
    model, ids = make(name, dtype="mixed_bfloat16"), np.array([[270, END]])
    model.compile(keras.optimizers.SGD(0.1), run_eagerly=True)
    assert np.isfinite(model.train_on_batch((ids, ids), ids)[0])
    assert np.isfinite(model.search(ids, 2, max_length=1).scores).all()


def test_a_dataset_frames_and_shifts_the_target():
    (one, two), target = TOKENIZER.encode(["one two", "一"])
    (((source, so_far), following),) = trained("luong").dataset("one two", "一")
    assert source.numpy().tolist() == [[one, two, END]]
    assert so_far.numpy().tolist() == [[START, *target]]
    assert following.numpy().tolist() == [[*target, END]]


def test_long_texts_are_cut_with_a_warning_that_counts_them():
    model = make("luong", max_length=4)
    with pytest.warns(UserWarning, match="1 of 2 sources are cut to 4 tokens; the longest has 6"):
        (((source, _), _),) = model.dataset(["one", " ".join(["two"] * 6)], ["一", "二"])
    assert source.shape == (2, 5)


def test_its_file_keeps_the_options_of_its_search(tmp_path):
    model, source = make("luong"), np.array([[270, END]])
    expected = model.search(source, 2, 3.0, max_length=1)
    model.beam_size, model.length_penalty = 2, 3.0
    found = reloaded(model, tmp_path).search(source, max_length=1)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-6)


def test_n_best_widens_the_beam_and_an_empty_text_has_one_translation(eagerly):
    found, empty = trained("luong").translate(["one", ""], 1, max_length=1, n_best=3)
    assert len(set(found)) == len(found) > 1
    assert empty == [""]


def test_a_wide_model_has_a_lower_rate_unless_a_subclass_sets_one(monkeypatch):
    class Gentle(TransformerTranslator):
        peak_rate = 1e-4

    monkeypatch.setattr(TransformerTranslator, "build", lambda self: None)
    wide = {"num_layers": 1, "width": 512, "ff_dim": 4}
    assert TransformerTranslator(TOKENIZER, **wide).peak_rate == TransformerTranslator.peak_rate / 2
    assert Gentle(TOKENIZER, **wide).peak_rate == 1e-4


def test_for_corpus_gives_a_narrow_task_a_small_model():
    varied = [chr(0x4E00 + i) for i in range(300)]
    assert TransformerTranslator.for_corpus(SOURCES, TARGETS, num_layers=1).width == 64
    assert RecurrentTranslator.for_corpus(SOURCES, TARGETS, width=16).width == 16
    assert RecurrentTranslator.for_corpus(varied, varied).width == 128


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model: model.dataset(["a", "b"], ["c"]), "2 sources and 1 targets"),
        (lambda model: model.dataset([], []), "`sources` is empty"),
        (lambda model: model.translate("a", beam_size=0), "`beam_size` must be"),
        (lambda model: model.translate("a", length_penalty=-1), "`length_penalty` must be"),
        (lambda model: model.compile("adam", total_steps=5), "cannot go with an `optimizer`"),
        (lambda model: TransformerTranslator(SOURCES), "Tokenizer.train"),
        (lambda model: TransformerTranslator(model.tokenizer, width=30), "must divide `width`"),
        (lambda model: RecurrentTranslator(model.tokenizer, attention="dot"), "must be one of"),
    ],
)
def test_wrong_input_is_refused(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(trained("luong"))


def test_search_goes_through_the_step_of_a_subclass():
    class Stubborn(TransformerTranslator):
        def step(self, ids, memory, state, index):
            logits, state = super().step(ids, memory, state, index)
            return logits + 50 * keras.ops.one_hot(270, logits.shape[-1]), state

    model = Stubborn(TOKENIZER, num_layers=1, width=8)
    found = model.search(np.array([[280, END]]), 2, max_length=2)
    assert found.ids.numpy().tolist() == [[270, 270, END]]
