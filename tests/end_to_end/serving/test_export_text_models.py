"""The five text models, loaded from files, exported as if on a GPU, and run by the C loader.

Two of them have LoRA and are quantized.
"""

import functools
import re

import numpy as np
import pytest
import tensorflow as tf
from c_loader import Loader, meta_graph
from eager_text import eagerly  # noqa: F401
from exporting import (
    as_if_on_a_gpu,
    forces_xla,
    on_linux,
    op_names,
    reloaded,
    warmup_requests,
    with_random_weights,
)
from tensorflow.python.tools import saved_model_cli

import keras_attn as ka
from keras_attn.explain.words import join_pieces
from keras_attn.text.tokenizer import END, START

pytestmark = [on_linux, pytest.mark.filterwarnings("ignore:.* (are cut to|have a `quantize`)")]

CORPUS = ["the food was good, but the service was slow.", "where is my card?", "今天 好吃"] * 20
LABELS = ["bad", "fair", "très bien"]
MAX_LENGTH = 14
SEARCH = {"transformer": {"beam_size": 2, "length_penalty": 1.5, "max_length": 6}, "recurrent": {}}
CLASSIFIERS, TRANSLATORS = ["text", "document", "aspect"], list(SEARCH)
MODELS = CLASSIFIERS + TRANSLATORS

TEXTS = [
    "the food was good",
    "  The  service was slow.\nWhere is my card? ",
    "",
    "今天 好吃 🙂",
    "my card " * 40 + "food",
]
ASPECTS = ["food", "service", "", "好吃", "food"]


def make(name):
    tokenizer = ka.Tokenizer.train(CORPUS, lowercase=True)
    small = {"width": 8, "max_length": MAX_LENGTH}
    if name == "text":
        return ka.TextClassifier(
            tokenizer, LABELS, architecture="structured", units=6, subwords=True, **small
        )
    if name == "document":
        vectors = {"food": [1, 0], "card": [0, 1], "好吃": [1, 1]}
        options = {"vectors": vectors, "units": 2, "sentence_length": 5, **small}
        return ka.DocumentClassifier.for_corpus(CORPUS, LABELS, **options)
    if name == "aspect":
        return ka.AspectClassifier(tokenizer, LABELS, units=6, episodes=1, **small)
    if name == "recurrent":
        return ka.RecurrentTranslator(tokenizer, units=6, **small)
    return ka.TransformerTranslator(tokenizer, num_layers=1, num_heads=2, ff_dim=8, **small)


class Served:
    def __init__(self, loader, base_dir, name):
        self.loader, self.name, self.search = loader, name, SEARCH.get(name, {})
        model = make(name)
        if adapted := {"document": "head", "transformer": "embedding"}.get(name):
            getattr(model, adapted).enable_lora(1)
        self.model = reloaded(with_random_weights(model), base_dir)
        if adapted:
            self.model.quantize("int8")
        with as_if_on_a_gpu():
            self.folder = ka.export(self.model, base_dir, **self.search)

    def inputs(self, texts, aspects):
        return {"text": texts, "aspect": aspects} if self.name == "aspect" else {"text": texts}

    def ask(self, texts, aspects, signature="serving_default"):
        return self.loader.run(self.folder, signature, **self.inputs(texts, aspects))

    def check(self, answer, texts, aspects):
        """`answer` is what the model itself gives."""
        if self.name in TRANSLATORS:
            assert list(answer["translation"]) == self.model.translate(texts, **self.search)
            return
        arguments = self.inputs(texts, aspects).values()
        expected = self.model.probabilities(*arguments)
        np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-5)
        assert list(answer["label"]) == [LABELS[number] for number in expected.argmax(axis=1)]


@pytest.fixture(scope="module")
def loader():
    with Loader() as loader:
        yield loader


@pytest.fixture(scope="module")
def served(loader, tmp_path_factory):
    return functools.cache(lambda name: Served(loader, tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", MODELS)
def test_answers_equal_the_models_own(served, name):
    answer = served(name).ask(TEXTS, ASPECTS)
    served(name).check(answer, TEXTS, ASPECTS)
    names = {"translation", "score"} if name in TRANSLATORS else {"label", "probabilities"}
    assert answer.keys() - {"aspect_found"} == {*names, "truncated"}
    assert answer["truncated"][::2].tolist() == [False, False, True]
    assert len({str(row) for row in answer.get("probabilities", answer.get("score"))}) > 3


def test_a_compiled_search_gives_the_same_translations(served, tmp_path):
    plain = served("transformer")
    folder = ka.export(plain.model, tmp_path, xla=True, **plain.search)
    assert forces_xla(folder)
    with Loader(xla=True) as able:
        plain.check(able.run(folder, text=TEXTS), TEXTS, ASPECTS)


@pytest.mark.parametrize("name", TRANSLATORS)
def test_a_score_is_the_log_probability_over_the_length_penalty(served, name):
    model, answer = served(name).model, served(name).ask(TEXTS[:1], None, "explain")
    chosen = model.tokenizer.resource.string_to_id(answer["target_tokens"][0]).numpy()
    source = np.array([[*model.tokenizer.encode(TEXTS[0])[0], END]])
    logs = tf.nn.log_softmax(model((source, np.array([[START, *chosen[:-1]]])))[0]).numpy()
    penalty = ((5 + len(chosen)) / 6) ** SEARCH[name].get("length_penalty", 0.6)
    expected = logs[np.arange(len(chosen)), chosen].sum() / penalty
    np.testing.assert_allclose(answer["score"], [expected], rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_an_export_made_on_a_gpu_holds_no_cudnn_and_no_xla(served, name):
    assert not forces_xla(served(name).folder)
    assert not [op for op in op_names(meta_graph(served(name).folder).graph_def) if "Cudnn" in op]


@pytest.mark.parametrize("signature", ["serving_default", "explain"])
@pytest.mark.parametrize("name", MODELS)
def test_odd_rows_neither_fail_nor_change_the_others(served, name, signature):
    odd = [b"", b"caf\xe9 \xff\xfe food \xed\xa0\x80", b"\x00", b" \n", b"food. " * 180_000]
    odd += [b"x" * 2**20, b"\x80" * 2**20, b"$T$" * 2**18]
    aspects = [b"", b"food", b"\x00", b"(", b"food", b"x" * 2**20, b"\xff", b"ab" * 2**19]
    together = served(name).ask([TEXTS[0], *odd], [ASPECTS[0], *aspects], signature)
    alone = served(name).ask(TEXTS[:1], ASPECTS[:1], signature)
    for key, expected in alone.items():
        assert len(together[key]) == 1 + len(odd)
        found = together[key][tuple(map(slice, expected.shape))]
        if expected.dtype.kind == "f":
            assert np.isfinite(together[key]).all()
            np.testing.assert_allclose(found, expected, atol=1e-4)
        else:
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", MODELS)
def test_bad_bytes_read_as_replacement_characters_and_a_long_text_as_its_start(served, name):
    long = "the food was slow. " * 60_000
    answer = served(name).ask([b"food \xff card", long], ["food", "food"])
    served(name).check(answer, ["food \ufffd card", long[:2000]], ["food", "food"])


@pytest.mark.parametrize("name", MODELS)
def test_a_megabyte_is_read_up_to_max_length_which_bounds_the_search(served, name):
    answer = served(name).ask(["the food was slow " * 60_000], ["food"], "explain")
    tokens = {"document": 5 * MAX_LENGTH, "text": MAX_LENGTH, "aspect": MAX_LENGTH}
    assert answer["tokens"].shape == (1, tokens.get(name, MAX_LENGTH + 1))
    if name in TRANSLATORS:
        longest = SEARCH[name].get("max_length", 2 * MAX_LENGTH + 20)
        assert answer["target_tokens"].shape[1] <= longest + 1


def test_only_the_first_65536_bytes_are_tokenized(served):
    texts = [" " * (65_536 - 4) + "food card", " " * 65_536 + "food"]
    assert served("text").ask(texts, None, "explain")["tokens"].tolist() == [["▁food"], [""]]
    assert served("text").ask(texts, None)["truncated"].all()


def test_a_run_of_combining_marks_is_cut_to_30_before_it_is_normalised(served):
    answer = served("document").ask(["xx" + "\u0316" * 2**19 + " food"], None, "explain")
    assert "".join(answer["tokens"][0]).endswith("<0x78>" + "<0xCC><0x96>" * 30)


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("signature", ["serving_default", "explain"])
@pytest.mark.parametrize("name", MODELS)
def test_every_output_has_a_row_for_each_text_even_if_all_are_empty(served, name, signature, rows):
    answer = served(name).ask([""] * rows, [""] * rows, signature)
    assert {len(output) for output in answer.values()} == {rows}
    served(name).check(answer, [""] * rows, [""] * rows)


@pytest.mark.parametrize("name", MODELS)
def test_explain_adds_the_tokens_and_weights_of_the_models_own_explanation(served, name):
    # Each word is one piece here, so that the model's words are the server's tokens.
    texts, aspects = ["the food was good. where is my card?", "slow service"], ["food", "service"]
    if name in TRANSLATORS:  # Their own `explain` searches eagerly, which is slow.
        texts = ["my card", "slow"]
    model = served(name)
    answer = model.ask(texts, aspects, "explain")
    model.check(answer, texts, aspects)
    options = model.search if name in TRANSLATORS else {"method": None}
    own = model.model.explain(*model.inputs(texts, aspects).values(), **options)
    for row, expected in enumerate(own):
        tokens, weights = answer["tokens"][row], answer["weights"][row]
        words = [token.lstrip("▁").replace("</s>", "<end>") for token in tokens if token]
        assert words == list(expected.tokens)
        assert not weights[..., len(words) :].any()
        if name in TRANSLATORS:  # An untrained model's words have many pieces: average them.
            pieces = answer["target_tokens"][row]
            ids = model.model.tokenizer.resource.string_to_id(pieces[pieces != ""]).numpy()
            ends = np.cumsum([word.pieces for word in join_pieces(model.model.tokenizer, ids)])
            *by_word, padding = np.split(weights[:, : len(words)], ends)
            means = [part.mean(axis=0) for part in by_word]
            np.testing.assert_allclose(means, expected.weights, atol=1e-5)
            assert not padding.any()
        else:
            mean = np.atleast_2d(expected.weights).mean(axis=0)
            np.testing.assert_allclose(weights[: len(words)], mean, atol=1e-5)
    if name == "document":
        assert answer["sentence_numbers"].tolist() == [[0] * 5 + [1] * 5, [0] * 2 + [-1] * 8]


def test_an_aspect_is_found_as_the_model_finds_it(served):
    rows = [
        ("the price of rice", "rice"),
        ("good prices", "RICE"),
        ("slow $T$, but good $T$ and $T$", "food"),
        ("$T$", ""),
        ("was c++ (a.k.a. \\1) good", "C++ (a.k.a. \\1)"),
        ("abc a.c", "a.c"),
        ("écafé CAFE\u0301 good", "café"),
        ("my\xa0card\r\nwas slow", " my card\nwas "),
        ("今天好吃", "好"),
        ("", "food"),
        ("the food", ""),
    ]
    texts, aspects = map(list, zip(*rows, strict=True))
    answer = served("aspect").ask(texts, aspects)
    served("aspect").check(answer, texts, aspects)
    assert answer["aspect_found"].tolist() == [True] * 9 + [False] * 2


def test_an_aspect_that_its_text_lacks_is_put_last_and_reported(served):
    answer = served("aspect").ask(["was slow", "the food"], ["card", "food"])
    served("aspect").check(answer, ["was slow $T$", "the food"], ["card", "food"])
    assert answer["aspect_found"].tolist() == [False, True]


@pytest.mark.parametrize("name", MODELS)
def test_each_signature_has_a_warm_up_request_that_runs(served, loader, name):
    requests = warmup_requests(served(name).folder)
    assert requests.keys() == {"serving_default", "explain"}
    for signature, inputs in requests.items():
        answer = loader.run(served(name).folder, signature, **inputs)
        served(name).check(answer, inputs["text"], inputs.get("aspect"))


@pytest.mark.usefixtures("eagerly")
def test_mixed_precision_gives_float32_and_a_given_warm_up_is_kept(loader, tmp_path):
    tokenizer = ka.Tokenizer.train(CORPUS)
    model = ka.TextClassifier(tokenizer, LABELS, width=8, units=6, dtype="mixed_float16")
    folder = ka.export(with_random_weights(model), tmp_path, warmup={"text": TEXTS})
    inputs = warmup_requests(folder)["explain"]
    assert [text.decode() for text in inputs["text"]] == TEXTS
    answer = loader.run(folder, "explain", **inputs)
    assert answer["probabilities"].dtype == answer["weights"].dtype == "float32"
    np.testing.assert_allclose(answer["probabilities"], model.probabilities(TEXTS), atol=5e-3)


def test_saved_model_cli_runs_the_export(served, tmp_path):
    tag_and_signature = ("serve", "serving_default")
    arguments = (str(served("text").folder), *tag_and_signature, {"text": TEXTS[:2]}, str(tmp_path))
    saved_model_cli.run_saved_model_with_feed_dict(*arguments, overwrite_flag=True)
    expected = served("text").model.probabilities(TEXTS[:2])
    np.testing.assert_allclose(np.load(tmp_path / "probabilities.npy"), expected, atol=1e-5)


def test_keras_exports_a_freshly_loaded_model_on_ids_of_any_length(loader, tmp_path):
    model = reloaded(with_random_weights(make("aspect")), tmp_path)
    with as_if_on_a_gpu():
        model.export(tmp_path / "ids", verbose=False)
    ids = np.array([[270, 280, 265, 0], [290, 0, 0, 0]])
    inputs = (ids, ids == 280)
    names = sorted(meta_graph(tmp_path / "ids").signature_def["serving_default"].inputs)
    (found,) = loader.run(tmp_path / "ids", **dict(zip(names, inputs, strict=True))).values()
    np.testing.assert_allclose(found, model(inputs), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("document", {"beam_size": 2}, "`beam_size` is for translators"),
        ("transformer", {"beam_size": 0}, "`beam_size`"),
        ("document", {"xla": "auto"}, "`xla` must be True or False"),
        ("document", {"warmup": ["a"]}, "a dict with a batch for each of ['text']"),
        ("document", {"warmup": {"text": "a"}}, "must be string of shape (None,)"),
        ("document", {"warmup": {"text": [1]}}, "must be string of shape (None,)"),
        ("document", {"warmup": {"text": []}}, "1 or more"),
        ("aspect", {"warmup": {"text": ["a"], "aspect": ["a", "b"]}}, "equally many rows"),
    ],
)
def test_a_wrong_option_is_refused_before_any_writing(served, tmp_path, name, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ka.export(served(name).model, tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())
