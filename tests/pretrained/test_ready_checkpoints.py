"""A checkpoint's own head and sentence modules. tests/oracles compares with `transformers`."""

import huggingface_hub
import numpy as np
import pytest
from exporting import reloaded
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from tiny_encoders import write_checkpoint, write_files, write_sentence_modules

from keras_attn import TextClassifier, load_pretrained

pytestmark = pytest.mark.usefixtures("eagerly")

TEXTS = ["the food is good", "", "好 bad"]


def logits(encoder, weights, rows):
    """BERT's head in NumPy, on the encoder's states."""
    first = encoder(np.array(encoder.tokenizer.encode(rows, pad=True))).numpy()[:, 0]
    pooled = np.tanh(first @ weights["pooler.dense.weight"].T + weights["pooler.dense.bias"])
    return pooled @ weights["classifier.weight"].T + weights["classifier.bias"]


def test_a_classifier_keeps_its_head_and_labels_also_in_its_file(tmp_path):
    weights = write_checkpoint(tmp_path, ["up", "down", "flat"])
    model = reloaded(TextClassifier.from_pretrained(tmp_path), tmp_path)
    expected = softmax(logits(model.encoder, weights, TEXTS), axis=1)
    assert model.labels == ["up", "down", "flat"]
    assert_allclose(model.probabilities(TEXTS), expected, atol=1e-5)
    pairs = [("good", "the bad")]
    wanted = softmax(logits(model.encoder, weights, pairs))
    assert_allclose(model.probabilities(pairs), wanted, atol=1e-5)
    (explained,) = model.explain(TEXTS[0], method=None)
    assert explained.tokens == TEXTS[0].split()
    assert explained.prediction == model.labels[expected[0].argmax()]


def test_fine_tuning_moves_a_kept_head_as_gently_as_the_encoder(tmp_path):
    write_checkpoint(tmp_path, ["LABEL_0", "LABEL_1"])
    model = TextClassifier.from_pretrained(tmp_path, labels=["up", "down"])
    before = model.head.bias.numpy()
    model.compile(total_steps=2, run_eagerly=True)
    model.train_on_batch(np.array([[2, 5, 3]]), np.array([1]))
    assert_allclose(abs(model.head.bias.numpy() - before), 1e-4, rtol=1e-2)


@pytest.mark.parametrize(
    ("labels", "config", "rows"),
    [
        (["LABEL_0"], {}, [("good", "the food"), ("", "bad")]),
        (["joy", "fear"], {"problem_type": "multi_label_classification"}, TEXTS),
    ],
)
def test_a_reranker_and_several_labels_give_sigmoids(tmp_path, labels, config, rows):
    weights = write_checkpoint(tmp_path, labels, **config)
    model = TextClassifier.from_pretrained(tmp_path)
    assert model.pairs == (len(labels) == 1)
    wanted = expit(logits(model.encoder, weights, rows))
    assert_allclose(model.probabilities(rows), wanted, atol=1e-5)


def test_for_corpus_keeps_a_head_for_the_same_labels_and_otherwise_says_so(tmp_path):
    weights = write_checkpoint(tmp_path, ["up", "down"])
    encoder = load_pretrained(tmp_path)
    model = TextClassifier.for_corpus(TEXTS, ["up", "down", "up"], encoder=encoder)
    assert model.labels == ["down", "up"]
    expected = softmax(logits(encoder, weights, TEXTS), axis=1)[:, ::-1]
    assert_allclose(model.probabilities(TEXTS), expected, atol=1e-5)
    for labels in (["up", "flat", "up"], [["up"], ["down"], []]):
        with pytest.warns(UserWarning, match=r"starts a new head.*one of \['up', 'down'\]"):
            TextClassifier.for_corpus(TEXTS, labels, encoder=encoder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["BertForTokenClassification"]}, "that of a BertForTokenClassification"),
        ({"architectures": ["BertForMaskedLM"]}, "no head for a task.*for_corpus"),
        ({"problem_type": "regression"}, "regression of several numbers"),
    ],
)
def test_another_kind_of_head_is_refused_by_name(tmp_path, config, message):
    write_checkpoint(tmp_path, ["a", "b"], **config)
    with pytest.raises(ValueError, match=message):
        TextClassifier.from_pretrained(tmp_path)


def test_every_download_is_of_the_pinned_revision(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, ["a", "b"])
    asked = set()

    def download(name, revision, allow_patterns):
        asked.add((name, revision))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    TextClassifier.from_pretrained("some/model", revision="v2")
    assert asked == {("some/model", "v2")}
    with pytest.raises(ValueError, match="a folder, which has no revisions"):
        load_pretrained(tmp_path, revision="v2")


def states(encoder, texts, **options):
    return [
        encoder(np.array([ids])).numpy()[0] for ids in encoder.tokenizer.encode(texts, **options)
    ]


def test_embed_follows_the_pooling_dense_and_normalising_modules_and_the_length(tmp_path):
    write_checkpoint(tmp_path)
    pooling = {f"pooling_mode_{x}": True for x in ("mean_tokens", "cls_token", "max_tokens")}
    write_sentence_modules(tmp_path, pooling, "Dense", "Normalize", max_seq_length=5)
    kernel, bias = (np.random.default_rng(0).normal(size=x).astype("f") for x in ((4, 18), 4))
    dense = {
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "2_Dense/model.safetensors": {"linear.weight": kernel / 9, "linear.bias": bias},
    }
    write_files(tmp_path, dense)
    encoder = reloaded(load_pretrained(tmp_path), tmp_path)
    pooled = [[*x[0], *x.max(0), *x.mean(0)] for x in states(encoder, TEXTS, max_length=5)]
    expected = np.tanh(pooled @ kernel.T / 9 + bias)
    with pytest.warns(UserWarning, match="1 of 3 texts are cut to 5 tokens"):
        found = encoder.embed(TEXTS)
    assert_allclose(found, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-5)
    assert encoder.embed([]).shape == (0, 4)


def test_embed_puts_the_default_prompt_first(tmp_path):
    write_checkpoint(tmp_path)
    write_sentence_modules(tmp_path, {"pooling_mode": "mean_sqrt_len_tokens"})
    prompts = {"prompts": {"query": "card "}, "default_prompt_name": "query"}
    write_files(tmp_path, {"config_sentence_transformers.json": prompts})
    encoder = load_pretrained(tmp_path)
    assert_allclose(encoder.embed("bad")[0], states(encoder, "card bad")[0].sum(0) / 2, atol=1e-5)


def test_embed_says_when_it_has_no_modules_or_cannot_follow_them(tmp_path):
    write_checkpoint(tmp_path)
    encoder = load_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="the mean of its states"):
        assert_allclose(encoder.embed("bad")[0], states(encoder, "bad")[0].mean(0), atol=1e-5)
    for modules, message in [
        (({"pooling_mode_lasttoken": True},), "the pooling lasttoken"),
        (({"pooling_mode": "mean"}, "LayerNorm"), "the module LayerNorm"),
    ]:
        write_sentence_modules(tmp_path, *modules)
        with pytest.raises(ValueError, match=message):
            load_pretrained(tmp_path).embed("bad")
