import numpy as np
import pytest
from tiny_encoders import write_checkpoint
from tiny_models import LABELS, by_word, ids, model

from keras_attn import TextClassifier, attention_weights

TEXT = "my Ox was"  # Its second word is in several pieces.


@pytest.mark.parametrize(
    ("name", "shape"),
    [("multidim", (2, 3)), ("transformer", (3,))],
)
def test_a_text_in_a_padded_batch_gets_its_own_words_and_weights(name, shape):
    classifier = model(name)
    longer, explained, empty = classifier.explain([f"{TEXT} slow", TEXT, " "], method=None)
    probabilities = np.asarray(classifier(ids(TEXT)))[0]
    pieces = attention_weights(classifier, ids(TEXT))["pooling"][0]

    assert explained.prediction == LABELS[probabilities.argmax()]
    assert explained.probability == pytest.approx(probabilities.max(), abs=1e-5)
    assert (explained.tokens, explained.weights.shape) == (TEXT.split(), shape)
    np.testing.assert_allclose(explained.weights, by_word(pieces, TEXT), atol=1e-5)
    assert longer.tokens[-1] == "slow"
    assert (empty.tokens, empty.weights.size) == ([], 0)


def test_a_document_weighs_each_word_by_its_sentence():
    first, second = "my Ox", "card"
    explained, empty = model("document").explain([f"{first}\n{second}", ""], method=None)
    sizes = [ids(sentence).size for sentence in (first, second)]
    padded = np.zeros((1, 2, max(sizes)), int)
    padded[0, 0, : sizes[0]], padded[0, 1, : sizes[1]] = ids(first), ids(second)
    (words,), (sentences,) = attention_weights(model("document"), padded)["hierarchy"]

    assert explained.sentences == [first, second]
    np.testing.assert_allclose(explained.sentence_weights, sentences, atol=1e-5)
    expected = [*sentences[0] * by_word(words[0], first), *sentences[1] * by_word(words[1], second)]
    np.testing.assert_allclose(explained.weights, expected, atol=1e-5)
    assert (empty.sentences, empty.tokens) == ([], [])


def test_a_word_stays_whole_where_a_long_sentence_is_wrapped():
    (explained,) = model("document", sentence_length=2).explain("my ox", method=None)
    assert explained.tokens == ["my", "ox"]
    assert explained.sentence_weights.sum() == pytest.approx(1, abs=1e-5)


def test_an_aspect_gets_a_row_for_each_episode():
    explained = model("aspect").explain([TEXT, "my $T$ was", ""], ["was", "Ox", ""], method=None)
    in_aspect = np.zeros_like(ids(TEXT))
    in_aspect[0, -1] = 1
    pieces = attention_weights(model("aspect"), (ids(TEXT), in_aspect))["memory"][0]
    assert explained.tokens == [TEXT.split(), TEXT.split(), []]
    np.testing.assert_allclose(explained.weights[0], by_word(pieces, TEXT), atol=1e-5)
    assert not np.allclose(explained.weights[0], explained.weights[1], atol=1e-3)


def test_only_what_the_model_reads_of_a_long_text_is_shown():
    with pytest.warns(UserWarning, match="cut to 2 tokens"):
        assert model("lstm", max_length=2).explain("the food was good", method=None).tokens == [
            ["the", "food"]
        ]


def test_explanations_are_a_sequence_in_input_order():
    texts = ["the food was", "card", "slow service"]
    explained = model("lstm").explain(np.array(texts), method=None)
    assert explained.predictions == [item.prediction for item in explained]
    assert explained[1:].tokens == [["card"], ["slow", "service"]]
    assert len(model("lstm").explain([])) == 0


def test_a_page_is_written_with_its_folders_but_not_over_one(tmp_path):
    explained = model("lstm").explain("好吃 \ud800", method=None)
    explained.save_html(str(tmp_path / "new" / "page.html"))
    assert "好吃" in (tmp_path / "new" / "page.html").read_text("utf-8")
    with pytest.raises(ValueError, match="is a folder"):
        explained.save_html(tmp_path)


def test_a_ready_checkpoint_shades_what_its_first_token_attends_to(tmp_path):
    write_checkpoint(tmp_path / "model", ["up", "down"])
    (explained,) = TextClassifier.from_pretrained(tmp_path / "model").explain("the food is good")
    (reason,), (looked, heads) = explained._card.reasons, explained._card.views
    assert (
        [x.text for x in reason.lines[0].words] == explained.tokens == ["the", "food", "is", "good"]
    )
    expected = heads.weights[-1, :, 0, 1:-1].mean(axis=0)
    np.testing.assert_allclose(looked.lines[0].weights, expected, atol=1e-6)
