import keras
import numpy as np
import pytest
from tiny_models import by_word, ids, model

from keras_attn import RecurrentTranslator, Tokenizer, WarmupDecay, attention_weights
from keras_attn.explain.words import join_pieces

START, END = 2, 3
TEXT = "the menu was good"


@pytest.mark.parametrize("name", ["recurrent", "translator"])
def test_the_alignment_is_that_of_the_hypothesis_that_the_search_chose(name):
    translator, source = model(name), np.append(ids(TEXT), [[END]], axis=1)
    chosen = {}
    for beam_size in (1, 40):
        options = {"beam_size": beam_size, "length_penalty": 2.0, "max_length": 5}
        _, explained, empty = translator.explain([f"{TEXT} but slow", TEXT, ""], **options)
        target = np.trim_zeros(np.asarray(translator.search(source, **options).ids)[0])
        found = attention_weights(translator, (source, np.array([[START, *target[:-1]]])))
        if name == "recurrent":
            pieces = found["decoder"][0]
        else:
            pieces = np.mean([found[f"decoder/block_{i}"][1][0] for i in (0, 1)], axis=(0, 1))
        by_source = np.column_stack([by_word(pieces[:, :-1], TEXT), pieces[:, -1]])
        ends = np.cumsum([word.pieces for word in join_pieces(translator.tokenizer, target)])
        expected = [rows.mean(axis=0) for rows in np.split(by_source, ends[:-1])]

        assert [explained.prediction] == translator.tokenizer.decode([target.tolist()])
        assert explained.tokens == [*TEXT.split(), "<end>"]
        np.testing.assert_allclose(explained.weights, expected, atol=1e-5)
        assert (empty.prediction, empty.tokens, empty.target_tokens) == ("", ["<end>"], ["<end>"])
        chosen[beam_size] = target.tolist()
    assert chosen[1] != chosen[40]


def test_a_translator_that_reverses_its_input_aligns_on_the_anti_diagonal():
    random = np.random.default_rng(0)
    names = [first + rest for first in "bcdfg" for rest in ("an", "en", "in", "on")]
    rows = [random.choice(names, random.integers(3, 7), replace=False) for _ in range(6020)]
    sources, targets = ([" ".join(row[::way]) for row in rows] for way in (1, -1))
    keras.utils.set_random_seed(0)
    translator = RecurrentTranslator(Tokenizer.train(sources[:200]), width=24, units=32, dropout=0)
    batches = translator.dataset(sources[20:], targets[20:], batch_tokens=200)
    rate = WarmupDecay(1.5e-2, 30, total_steps=3 * len(batches))
    translator.compile(keras.optimizers.Adam(rate, global_clipnorm=1.0))
    translator.fit(batches, epochs=3, verbose=0, shuffle=False)

    explained = translator.explain(sources[:20], max_length=8)
    right = [x for x, target in zip(explained, targets, strict=False) if x.prediction == target]
    assert len(right) >= 18
    assert all(x.target_tokens[:-1] == x.tokens[-2::-1] for x in right)
    # Less the end tokens and mirrored, the anti-diagonal is the diagonal.
    mirrored = [x.weights[:-1, -2::-1] for x in right]
    peaks = np.concatenate([m.argmax(axis=1) == np.arange(len(m)) for m in mirrored])
    assert peaks.mean() > 0.9
    assert np.concatenate([np.diag(m) for m in mirrored]).mean() > 0.5
