import gzip
import http.client
import json
import shutil
import sys

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

from keras_attn.data.vectors import read_embedding, read_vector_file
from keras_attn.text import vocabulary as vectors
from keras_attn.text.tokenizer import RESERVED
from keras_attn.text.vocabulary import pretrained_vocabulary

GLOVE = "the 1 2\ncafé -0.5 3e-1\n好吃 0 4\n"


def read(tmp_path, content):
    path = tmp_path / "vectors.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_vector_file(path, lambda word, rank: True)


def spelled(vocabulary, text):
    pieces = vocabulary.tokenizer.text_pieces()
    (ids,) = vocabulary.tokenizer.encode(text)
    return [pieces[number - RESERVED] if number >= RESERVED else "byte" for number in ids]


@pytest.mark.parametrize(
    "content",
    [
        GLOVE,
        "3 2\n" + GLOVE.replace("\n", " \n"),  # As word2vec and fastText write it.
        GLOVE.replace(" ", "\t").replace("\n", "\r\n\r\n"),
        GLOVE.encode("utf-8-sig"),
        GLOVE.encode("utf-16"),
        gzip.compress(GLOVE.encode(), mtime=0),
        GLOVE + ". . . 7 7\n  7 7\nthe 7 7",
    ],
    ids=["glove", "word2vec", "tabs", "mark", "utf-16", "gzip", "spaces and repeats"],
)
def test_every_form_of_a_file_gives_the_same_vectors(tmp_path, content):
    found = read(tmp_path, content)
    assert list(found) == ["the", "café", "好吃"]
    np.testing.assert_allclose(list(found.values()), [[1, 2], [-0.5, 0.3], [0, 4]])


def test_only_a_plain_space_ends_a_word(tmp_path):
    assert list(read(tmp_path, "\x85 1 2\na\xa0b 1 2\n7 1 2")) == ["\x85", "a\xa0b", "7"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "no vectors"),
        ("3 2\n", "no vectors"),
        (GLOVE + "cut 1", "line 4: 'cut' has 1 numbers, where 2 were expected"),
        (GLOVE + "long 1 2 3", "line 4: 'long' has 3 numbers"),
        ("the,1,2", "line 1: 'the,1,2' has 0 numbers"),
        ("1 2 3\n4 5 6\n", "no words"),
        ("the 0,5 1", "line 1: '0,5' is not a number"),
        ("the 1 2\nodd nan 1", "line 2: 'odd' has NaN"),
        (GLOVE.encode("gbk"), "line 2: this is not UTF-8"),
        (b"1 2\nthe " + np.array([1, 2], "float32").tobytes(), "binary"),
        (b"PK\x03\x04 and so on", "Unpack it"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_a_cut_word_and_a_short_file_draw_warnings(tmp_path):
    with pytest.warns(UserWarning, match=r"1 words that are not UTF-8 \(line 4\)"):
        assert len(read(tmp_path, GLOVE.encode() + b"\xe5\xa5 1 2")) == 3
    with pytest.warns(UserWarning, match="promises 9 words, but it has 3"):
        read(tmp_path, "9 2\n" + GLOVE)


def test_known_words_are_whole_and_others_are_spelled_in_learnt_pieces():
    words = ["good", "Superb", "好", "吃", "好吃", "!", "e-mail"]
    texts = ["good zork zork", "太好吃"]
    vocabulary = pretrained_vocabulary(texts, dict(zip(words, np.eye(7), strict=True)))
    assert spelled(vocabulary, "SUPERB!good\tzork") == [" superb", " !", " good", " zork"]
    assert spelled(vocabulary, "好吃吃λ") == [" ", "好吃", "吃", "byte", "byte"]
    assert vocabulary.tokenizer.encode("") == [[]]

    ((good, zork, superb),) = vocabulary.tokenizer.encode("good zork superb")
    assert max(good, zork) < vocabulary.trained <= superb
    assert not vocabulary.matrix[zork].any()
    # "e-mail" is three words here, so six one-hot vectors are centred.
    expected = np.array([-1, 5, -1, -1, -1, -1, 0]) / 30**0.5
    np.testing.assert_allclose(vocabulary.matrix[superb], expected, atol=1e-3)


def test_of_several_cases_the_lower_one_wins():
    vocabulary = pretrained_vocabulary(["apple"], {"Apple": [-1], "apple": [1], "pear": [0]})
    assert vocabulary.matrix[vocabulary.tokenizer.encode("Apple")[0]].tolist() == [[1]]


def test_a_long_file_gives_its_first_words_and_those_of_the_texts(tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "_COMMON_WORDS", 1)
    (path := tmp_path / "vectors.vec").write_text("the 1\nrare 2\nNeeded 3\n好吃 9", "utf-8")
    tokenizer, matrix, _ = pretrained_vocabulary(["needed, 很好吃"], path)
    known = np.array(tokenizer.text_pieces())[matrix[RESERVED:, 0] != 0]
    assert sorted(known) == [" needed", " the", "好吃"]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("glove.txt", FileNotFoundError, "no such file"),
        ("/no/such/model", FileNotFoundError, "no such file"),
        (np.eye(2), ValueError, "must be a file of word vectors"),
        ("", ValueError, "must be a file of word vectors"),
        ({"good": [1, 2], "bad": [1]}, ValueError, "all of one length. Received: 'bad'"),
        ({"good": [1], "bad": [np.nan]}, ValueError, "NaN or infinity for 'bad'"),
        ({"好": [1], "!": [2]}, ValueError, "knows no word of the training texts"),
    ],
)
def test_a_bad_source_is_refused(source, error, message):
    with pytest.raises(error, match=message):
        pretrained_vocabulary(["good!"], source)


def model_folder(folder, tokens, decoder, name="bert.embeddings.word_embeddings.weight"):
    """A model whose vector for id `i` is `[i, 1]`. Id 0 is a marker."""
    numbers = {token: number for number, token in enumerate(["[UNK]", *tokens])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "[UNK]"))
    tokenizer.add_special_tokens(["[UNK]"])
    tokenizer.decoder = decoder
    tokenizer.save(str(folder / "tokenizer.json"))
    matrix = np.array([[number, 1] for number in numbers.values()], ml_dtypes.bfloat16)
    save_file({"positions.weight": matrix * 0, name: matrix}, folder / "model.safetensors")
    return folder


@pytest.fixture
def bert(tmp_path):
    return model_folder(tmp_path, ["play", "##ing", "."], tokenizers.decoders.WordPiece())


@pytest.mark.parametrize(
    ("tokens", "decoder", "name"),
    [
        (["play", "##ing", "é"], "WordPiece", "embeddings.word_embeddings.weight"),
        (["Ġplay", "ing", "ĠÃ©", "Ã"], "ByteLevel", "transformer.wte.weight"),
        (["▁play", "ing", "▁é", "<0xC3>"], "Metaspace", "shared.weight"),
    ],
)
def test_each_family_of_models_gives_the_same_pieces(tmp_path, tokens, decoder, name):
    folder = model_folder(tmp_path, tokens, getattr(tokenizers.decoders, decoder)(), name)
    found = {piece: int(vector[0]) for piece, vector in read_embedding(folder).items()}
    assert found == {" play": 1, "ing": 2, " é": 3}


def test_a_name_is_downloaded_and_only_the_shard_with_the_embedding(bert, monkeypatch):
    (bert / "model.safetensors").rename(bert / "2.safetensors")
    shards = {"head": "1.safetensors", "bert.embeddings.word_embeddings.weight": "2.safetensors"}
    (bert / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    (cache := bert / "cache").mkdir()
    (bert / "1.safetensors").touch()

    def download(model, revision, allow_patterns):
        if model != "maker/bert-1.5":
            raise OSError("404")
        for name in allow_patterns:
            if (bert / name).exists():
                shutil.copy(bert / name, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    vocabulary = pretrained_vocabulary(["playing playing"], "maker/bert-1.5")
    assert spelled(vocabulary, "Playing.") == [" play", "ing", " ."]
    assert not (cache / "1.safetensors").exists()
    with pytest.raises(OSError, match=r"maker/typo: .* Check the name"):
        pretrained_vocabulary(["play"], "maker/typo")


def test_a_download_that_is_cut_off_names_the_cure(monkeypatch):
    def cut_off(*_, **__):
        raise http.client.IncompleteRead(b"half", 4)  # Like httpx's errors, it is no OSError.

    monkeypatch.setattr(huggingface_hub, "snapshot_download", cut_off)
    with pytest.raises(OSError, match=r"download .* failed .*4 bytes read.* try again"):
        read_embedding("maker/bert")


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_a_damaged_or_missing_file_of_a_model_is_named(bert, name):
    (bert / name).write_text("version 1")
    with pytest.raises(ValueError, match=f"{name}: this file is damaged"):
        read_embedding(bert)
    (bert / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        read_embedding(bert)


@pytest.mark.parametrize(
    ("name", "message"), [("conv.weight", "a model of text"), ("wte.weight", "has 4 ids")]
)
def test_weights_that_do_not_fit_are_refused(bert, name, message):
    save_file({name: np.eye(2)}, bert / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        read_embedding(bert)


def test_a_missing_library_names_the_extra(bert, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"needs safetensors: .*keras-attn\[pretrained\]"):
        read_embedding(bert)
