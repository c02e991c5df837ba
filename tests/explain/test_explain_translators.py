import numpy as np
import pytest
from tiny_models import by_word, ids, model

from keras_attn import attention_weights
from keras_attn.explain.words import join_pieces

START, END = 2, 3
TEXT = "my ox"  # Its second word is in several pieces.


@pytest.mark.parametrize("name", ["recurrent", "translator"])
def test_the_alignment_is_that_of_the_hypothesis_that_the_search_chose(name, monkeypatch):
    translator, source = model(name), np.append(ids(TEXT), [[END]], axis=1)
    search, searches = translator.search, []

    def watched(batch, *options):
        searches.append((np.asarray(batch), options[:3], found := search(batch, *options)))
        return found

    monkeypatch.setitem(vars(translator), "search", watched)
    _, explained, empty = translator.explain([f"{TEXT} was", TEXT, ""], 3, 2.0, max_length=2)
    ((batch, options, best),) = searches
    (row,) = np.flatnonzero(np.count_nonzero(batch, axis=1) == source.size)
    target = np.trim_zeros(np.asarray(best.ids)[row])
    assert (options, len(target) > 1) == ((3, 2.0, 2), True)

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
