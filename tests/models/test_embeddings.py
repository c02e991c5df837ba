import keras
import numpy as np
import pytest

from keras_attn import AspectClassifier, TextClassifier, Tokenizer
from keras_attn.text.models.embeddings import PretrainedEmbedding, SubwordEmbedding, part_ids
from keras_attn.text.tokenizer import RESERVED

VECTORS = {
    "good": [1, 0],
    "superb": [0.9, 0.1],
    "bad": [-1, 0],
    "awful": [-0.9, -0.1],
    "it": [0, 1],
}
SMALL = {"width": 4, "units": 2}


def test_a_piece_has_the_longer_pieces_inside_it_as_parts():
    pieces = [" cards", "ca", "ard", " card", "好", "好吃", "吃"]
    parts = [[pieces[i - RESERVED] for i in row if i] for row in part_ids(pieces)[RESERVED:]]
    assert parts[0] == [" cards", " card", "ard"]
    assert parts[1] == ["ca"]
    assert parts[5] == ["好吃", "好", "吃"]
    runs = part_ids(["a" * size for size in range(1, 21)])
    assert (runs[-1] - RESERVED + 1).tolist() == [20, 19, 18, 17, 16, 15, 14, 13]


def test_parts_are_summed_over_the_root_of_their_count():
    tokenizer = Tokenizer.train(["好吃,", "吃好吃", "好吃吃"])
    pair, good, eat = (RESERVED + tokenizer.text_pieces().index(p) for p in ("好吃", "好", "吃"))
    layer = SubwordEmbedding(tokenizer, 3, "uniform")
    found, table = layer(np.array([[pair, good, 0]]))[0], layer.embeddings.numpy()
    expected = [(table[pair] + table[good] + table[eat]) / 3**0.5, table[good], [0, 0, 0]]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_only_trained_ids_are_corrected_and_fully_where_there_is_no_vector(policy):
    layer = PretrainedEmbedding(3, 1, 2, 2, dtype=policy)
    layer.vectors.assign([[0, 0], [1, 0], [0, 1]])
    layer.projection.assign([[2], [3]])
    layer.corrections.assign([[7], [10]])
    found = np.asarray(layer(np.array([[2, 0], [1, 2]])), "float32")
    np.testing.assert_allclose(found[..., 0], [[3, 7], [2 + 0.2 * 10, 3]], atol=0.02)


def test_a_clone_has_new_weights_but_the_same_frozen_vectors():
    model = TextClassifier.for_corpus(["good", "bad"], ["up", "down"], vectors=VECTORS, **SMALL)
    ours, clone = model.embedding, keras.models.clone_model(model).embedding
    assert np.count_nonzero(np.any(clone.vectors.numpy(), axis=1)) == len(VECTORS)
    np.testing.assert_array_equal(clone.vectors.numpy(), ours.vectors.numpy())
    assert not np.allclose(clone.projection.numpy(), ours.projection.numpy())


def test_explanations_show_the_words_as_written():
    model = TextClassifier.for_corpus(
        ["it is good", "bad"], ["up", "down"], vectors=VECTORS, **SMALL
    )
    assert model.explain("Superb, is IT?", method=None).tokens == [["Superb", ",", "is", "IT", "?"]]


def test_an_aspect_keeps_its_place_among_pretrained_words():
    model = AspectClassifier.for_corpus(["good $T$", "$T$"], ["it"] * 2, [0, 1], vectors=VECTORS)
    ids, in_aspect = (x.to_tensor() for x in model.encode("awful bad $T$ superb", "it")[0])
    assert model.tokenizer.decode([ids[in_aspect > 0].numpy().tolist()]) == ["it"]
    assert in_aspect.numpy().tolist() == [[0, 0, 1, 0]]
