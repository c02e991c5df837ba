import itertools

import keras
import numpy as np
import pytest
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
    "transformer": (TransformerTranslator, {"num_layers": 2, "ff_dim": 32}),
    "bahdanau": (RecurrentTranslator, {"units": 32}),
    "luong": (RecurrentTranslator, {"units": 32, "attention": "luong"}),
    "local": (RecurrentTranslator, {"units": 32, "attention": "local", "window": 2}),
}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(SOURCES + TARGETS, vocab_size=300)


def make(name, tokenizer, **options):
    keras.utils.set_random_seed(0)
    kind, sizes = MODELS[name]
    return kind(tokenizer, width=32, dropout=0.0, **sizes, **options)


@pytest.fixture(scope="module", params=MODELS)
def trained(request, tokenizer):
    model = make(request.param, tokenizer)
    train_briefly(model, model.dataset(SOURCES[::7], TARGETS[::7], batch_tokens=999))
    return model


@pytest.mark.parametrize("beam_size", [1, 400])
def test_a_score_is_that_of_a_full_pass_over_the_row_alone(trained, beam_size):
    sources = [[*ids, END] for ids in trained.tokenizer.encode(["two", "four one unseen words"])]
    padded = keras.utils.pad_sequences(sources, padding="post")
    found = trained.search(padded, beam_size, length_penalty=0.6, max_length=4)
    for source, ids, score in zip(sources, found.ids.numpy(), found.scores.numpy(), strict=True):
        ids = np.trim_zeros(ids, "b")
        logits = trained((np.array([source]), np.array([[START, *ids[:-1]]])))[0]
        total = log_softmax(logits, axis=-1)[np.arange(len(ids)), ids].sum()
        assert len(ids) <= 5
        assert score == pytest.approx(total / ((5 + len(ids)) / 6) ** 0.6, abs=1e-4)


def test_left_padding_changes_nothing(trained):
    source, target = np.array([[270, 280, END]]), np.array([[START, 275]])
    padded = trained(tuple(np.pad(ids, [(0, 0), (2, 0)]) for ids in (source, target)))
    np.testing.assert_allclose(padded[:, 2:], trained((source, target)), atol=1e-4)


@pytest.mark.parametrize("name", ["transformer", "local"])
def test_it_trains_and_searches_in_mixed_precision(name, tokenizer):
    model = make(name, tokenizer, dtype="mixed_bfloat16")
    model.compile(run_eagerly=True)
    ((inputs, expected),) = model.dataset(SOURCES[:4], TARGETS[:4])
    assert np.isfinite(model.train_on_batch(inputs, expected)[0])
    assert np.isfinite(model.search(inputs[0], 2, max_length=2).scores).all()


def test_a_dataset_frames_and_shifts_the_target(tokenizer):
    (one, two), target = tokenizer.encode(["one two", "一"])
    (((source, so_far), following),) = make("luong", tokenizer).dataset("one two", "一")
    assert source.numpy().tolist() == [[one, two, END]]
    assert so_far.numpy().tolist() == [[START, *target]]
    assert following.numpy().tolist() == [[*target, END]]


def test_long_texts_are_cut_with_a_warning_that_counts_them(tokenizer):
    model = make("luong", tokenizer, max_length=4)
    with pytest.warns(UserWarning, match="1 of 2 sources are cut to 4 tokens; the longest has 6"):
        (((source, _), _),) = model.dataset(["one", " ".join(["two"] * 6)], ["一", "二"])
    assert source.shape == (2, 5)


def test_its_file_keeps_the_options_of_its_search(tokenizer, tmp_path):
    model, source = make("luong", tokenizer), np.array([[270, END]])
    expected = model.search(source, 2, 3.0, max_length=2)
    model.beam_size, model.length_penalty = 2, 3.0
    found = reloaded(model, tmp_path).search(source, max_length=2)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-6)


def test_a_wide_model_has_a_lower_rate_unless_a_subclass_sets_one(tokenizer):
    class Gentle(TransformerTranslator):
        peak_rate = 1e-4

    wide = {"num_layers": 1, "width": 512, "ff_dim": 4}
    assert TransformerTranslator(tokenizer, **wide).peak_rate == TransformerTranslator.peak_rate / 2
    assert Gentle(tokenizer, **wide).peak_rate == 1e-4


def test_for_corpus_gives_a_narrow_task_a_small_model():
    varied = [chr(0x4E00 + i) for i in range(300)]
    assert TransformerTranslator.for_corpus(SOURCES, TARGETS).width == 64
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
def test_wrong_input_is_refused(tokenizer, misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(make("luong", tokenizer))


def test_search_goes_through_the_step_of_a_subclass(tokenizer):
    class Stubborn(TransformerTranslator):
        def step(self, ids, memory, state, index):
            logits, state = super().step(ids, memory, state, index)
            return logits + 50 * keras.ops.one_hot(270, logits.shape[-1]), state

    model = Stubborn(tokenizer, num_layers=1, width=8)
    assert model.search(np.array([[280, END]]), 2, max_length=2).ids.numpy().tolist() == [
        [270, 270, END]
    ]
