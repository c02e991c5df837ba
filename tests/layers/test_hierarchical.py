import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, assign, bits, built, floats, normal
from layer_cases import CASES

from keras_attn import HierarchicalAttention


def test_with_equal_scores_it_is_a_mean_of_the_real_sentences_means():
    document = floats([[[1, 2, 3], [99, 99, 99], [99, 10, 99]]])[..., None]
    layer = built(HierarchicalAttention(2, encoder=None), document)
    for level in (layer.word_level, layer.sentence_level):
        assign(level.pooling, queries=0)
    mask = bits("111", "000", "010")[None]
    output, (words, sentences) = layer(document, mask=mask, return_attention_scores=True)
    assert_close(output, [[(2 + 10) / 2]])
    assert_close(words, [[[1 / 3] * 3, [0, 0, 0], [0, 1, 0]]])
    assert_close(sentences, [[1 / 2, 0, 1 / 2]])


@pytest.mark.parametrize(("encoder", "width"), [("gru", 2 * 11), ("lstm", 2 * 11), (None, 7)])
def test_units_is_the_width_of_each_direction(encoder, width):
    assert HierarchicalAttention(11, encoder=encoder)(normal(2, 3, 5, 7)).shape == (2, width)


def test_empty_sentences_cost_no_encoder_rows(monkeypatch):
    documents = normal(2, 3, 2, 7)
    layer, rows = built(HierarchicalAttention(2), documents), []
    encoder = layer.word_level.encoder
    encode = encoder._encode_real_tokens
    monkeypatch.setattr(
        encoder, "_encode_real_tokens", lambda x, mask: rows.append(len(mask)) or encode(x, mask)
    )
    layer(documents, mask=np.stack([bits("10", "00", "11"), bits("00", "01", "00")]))
    assert rows == [3]


@pytest.mark.slow
def test_under_xla_every_sentence_is_encoded():
    case = CASES["hierarchical_gru"]
    layer, ((documents,), masks) = case.layer(), case.batch(np.nan)
    compiled = tf.function(lambda x, mask: layer(x, mask=mask), jit_compile=True, autograph=False)
    assert_close(compiled(documents, masks["mask"]), case.expect(layer, [documents], masks)[0])
