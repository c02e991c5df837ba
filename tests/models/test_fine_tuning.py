"""Classifiers on a tiny random encoder."""

import keras
import numpy as np
import pytest
from exporting import reloaded, with_random_weights
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from tiny_encoders import tiny_encoder, unigram, wordpiece, write_checkpoint

from keras_attn import AspectClassifier, DocumentClassifier, TextClassifier, faithfulness
from keras_attn.text.models.fine_tuning import FineTuningAdam

TEXTS, LABELS = ["The Café is good!", "bad cards", ""], ["up", "down", "down"]
DATA = np.array([[2, 5, 6, 3], [2, 7, 3, 0]]), np.array([1, 0])


def classifier(tokenizer=None, texts=TEXTS, **options):
    return TextClassifier.for_corpus(texts, LABELS, encoder=tiny_encoder(tokenizer), **options)


@pytest.mark.parametrize(
    ("tokenizer", "text"), [(unigram, "the food is good"), (wordpiece, ("the food", "is bad"))]
)
def test_a_new_classifier_is_a_head_on_the_mean_state_of_the_texts_own_tokens(tokenizer, text):
    model = classifier(tokenizer(), [text] * 3)
    own = model.encoder.tokenizer
    ids = np.array(own.encode([text]))
    states = model.encoder(ids).numpy()[0]
    mean = states[[own.vocabulary[number] not in own.markers for number in ids[0]]].mean(axis=0)
    longer = ("good " * 6, "bad") if model.pairs else "good " * 9
    batch = model.encode([text, longer])[0].to_tensor()
    assert_allclose(model(batch)[0], softmax(mean @ model.head.kernel.numpy()), atol=1e-5)


def test_each_classifier_trains_a_copy_of_its_encoder_and_a_clone_keeps_the_frozen_words():
    encoder = tiny_encoder()
    before = encoder.get_weights()
    first = TextClassifier.for_corpus(TEXTS, LABELS, encoder=encoder)
    second = TextClassifier(encoder.tokenizer, ["down", "up"], encoder=encoder)
    with_random_weights(first)
    for untouched in (encoder, second.encoder):
        for found, expected in zip(untouched.get_weights(), before, strict=True):
            assert_array_equal(found, expected)
    assert encoder.embedding.trainable
    table = keras.models.clone_model(first).encoder.embedding.embeddings
    assert_array_equal(table.numpy(), first.encoder.embedding.embeddings.numpy())


def test_a_written_marker_is_one_token_that_neither_pads_nor_ends_the_text():
    model = classifier(texts=[("good", "bad")] * 3)
    ids = model.encode([("[MASK] [SEP] [PAD]", "bad")])[0].to_tensor()
    names = b" ".join(model.tokenizer.names(ids[0]).numpy()).decode()
    assert names == "[CLS] [MASK] [SEP] [PAD] [SEP] bad [SEP]"
    assert np.all(ids != 0)
    assert model.tokenizer.token_types(ids).numpy().tolist() == [[0, 0, 0, 0, 0, 1, 1]]

    config = model.get_config()
    del config["splits_markers"]  # As in a file from before, which was trained on the pieces.
    assert TextClassifier.from_config(config).encode([("[MASK]", "")])[1].tolist() == [3 + 6]


def test_the_first_step_moves_new_layers_thirty_times_as_far_and_no_word_vector():
    model = classifier()
    model.compile(total_steps=2, run_eagerly=True)
    watched = [model.head.kernel, model.encoder.norm.beta, model.encoder.embedding.embeddings]
    before = [weight.numpy() for weight in watched]
    model.train_on_batch(*DATA)
    # Adam's first step is as long as its rate.
    moves = [abs(weight.numpy() - old).max() for weight, old in zip(watched, before, strict=True)]
    assert_allclose(moves, [3e-3, 1e-4, 0], rtol=1e-2)


def test_its_optimizer_takes_the_steps_of_keras_adam():
    ours, theirs = (keras.Variable([1.0, -2.0], name="weight") for _ in range(2))
    optimizers = FineTuningAdam(0.01, new_layers=["weight"], factor=5), keras.optimizers.Adam(0.05)
    for gradient in ([0.3, -1.0], [0.1, 2.0], [-4.0, 0.0]):
        for optimizer, weight in zip(optimizers, (ours, theirs), strict=True):
            optimizer.apply([keras.ops.array(gradient)], [weight])
    assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5)


def test_the_model_in_a_checkpoint_goes_on_from_it_with_its_words_frozen(tmp_path):
    model, path = classifier(), tmp_path / "last.keras"
    model.compile(run_eagerly=True)
    model.fit(*DATA, checkpoint=path, shuffle=False, verbose=0)
    loaded = keras.saving.load_model(path)
    assert not loaded.encoder.embedding.trainable
    assert loaded.fit(*DATA, checkpoint=path, shuffle=False, verbose=0).epoch == []
    for either in (model, loaded):
        either.train_on_batch(*DATA)
    for resumed, unbroken in zip(loaded.get_weights(), model.get_weights(), strict=True):
        assert_array_equal(resumed, unbroken)


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("quantized", [False, True])
def test_what_keras_can_do_to_a_model_is_kept_in_its_file(tmp_path, quantized):
    model, ids = classifier(), DATA[0]
    before = model(ids)
    if quantized:
        model.quantize("int8")
    else:
        model.encoder.stack.enable_lora(2)
        model.dtype_policy = "mixed_bfloat16"
    loaded = reloaded(model, tmp_path)
    assert len(loaded.trainable_weights) == len(model.trainable_weights)
    assert_allclose(after := loaded(ids), model(ids), atol=1e-6)
    assert_allclose(after, before, atol=0.05)


def test_an_explanation_has_the_users_words_and_markers_only_in_the_grid():
    model = with_random_weights(classifier())
    first, _, empty = explained = model.explain(TEXTS, method="gradient_input")
    assert first.tokens == ["The", "Café", "is", "good", "!"]
    assert first.weights.sum() == pytest.approx(1)
    assert first._card.views[1].rows == ["[CLS]", *first.tokens, "[SEP]"]
    assert (explained[1].tokens, empty.tokens) == (["bad", "cards"], [])


def test_faithfulness_deletes_words_and_never_markers():
    model = with_random_weights(classifier(unigram()))
    before, after = np.array(model(model.encode(["good", ""])[0].to_tensor()))
    fall = (before - after)[before.argmax()]
    assert_allclose(faithfulness(model, ["good", ""]), [fall, fall, fall, 1], atol=1e-5)


def test_an_aspect_is_marked_in_its_text_and_follows_it_even_when_the_text_is_cut():
    texts, aspects = ["the food is good", "a b c d e f g cards h i j"], ["food", "cards"]
    model = AspectClassifier.for_corpus(
        texts, aspects, ["up", "down"], encoder=tiny_encoder(), max_length=9
    )
    with pytest.warns(UserWarning, match="1 of 2 texts are cut to 9 tokens; the longest has 17"):
        (ids, in_aspect), _ = model.encode(texts, aspects)
    assert [" ".join(model.tokenizer.vocabulary[n] for n in row) for row in ids.to_list()] == [
        "[CLS] the food is good [SEP] food [SEP]",
        "[CLS] g card ##s h [SEP] card ##s [SEP]",
    ]
    assert in_aspect.to_list() == [[0, 0, 1, 0, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0, 0, 0, 0]]
    (explained,) = model.explain(texts[:1], aspects[:1], method=None)
    assert explained.tokens == texts[0].split()
    assert explained._card.note.endswith("aspect: food")


def test_a_small_corpus_gets_more_epochs_and_a_large_one_fewer():
    model = classifier()
    assert [model.suggest_epochs(range(n)) for n in (2, 30, 300, 5000)] == [20, 10, 4, 2]


def test_options_that_cannot_go_with_an_encoder_are_named(tmp_path):
    encoder = tiny_encoder()
    for options, message in [
        ({"vectors": {"good": [1.0]}}, "leave out `vectors`"),
        ({"architecture": "transformer"}, "takes the place of architecture='transformer'"),
        ({"max_length": 25}, "has 24 positions"),
        ({"max_length": 2}, "at least 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            TextClassifier.for_corpus(TEXTS, LABELS, encoder=encoder, **options)
    write_checkpoint(tmp_path)
    with pytest.warns(UserWarning, match="`width` has no effect with `encoder`"):
        assert TextClassifier.for_corpus(TEXTS, LABELS, encoder=tmp_path, width=9).width == 6
    with pytest.raises(ValueError, match="`tokenizer` must be None or"):
        TextClassifier(wordpiece(), LABELS[:2], encoder=str(tmp_path))
    with pytest.raises(ValueError, match="takes no pretrained encoder"):
        DocumentClassifier.for_corpus(TEXTS, LABELS, encoder=str(tmp_path))
