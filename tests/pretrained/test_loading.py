"""Reading a checkpoint's folder. tests/oracles compares the states with `transformers`."""

import json

import keras
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file
from tiny_encoders import BERT_PIECES, tiny_encoder, unigram, write_checkpoint, write_files

from keras_attn import attention_weights, load_pretrained, named_weights
from keras_attn.text.pretrained.tokenizer_files import read_pretrained_tokenizer


def test_shards_in_bfloat16_under_a_prefix_and_old_names_are_read(tmp_path):
    weights = write_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    weights = {name: x.astype(ml_dtypes.bfloat16) for name, x in weights.items()}
    renamed = [
        ("bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"), x)
        for name, x in weights.items()
    ]
    for number, shard in enumerate([renamed[:9], renamed[9:]], 1):
        save_file(dict(shard), tmp_path / f"model-0000{number}-of-00002.safetensors")
    ours = named_weights(load_pretrained(tmp_path))
    assert_array_equal(ours["norm/beta"], weights["embeddings.LayerNorm.bias"].astype("float32"))
    key = weights["encoder.layer.0.attention.self.key.weight"].astype("float32")
    assert_array_equal(ours["stack/block_0/self_attention/qkv_kernel"][:, 6:12], key.T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mpnet"}, "model_type is 'mpnet'.*'bert' or 'distilbert' or 'xlm-roberta'"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type is 'relative_key'"),
        ({"is_decoder": True}, "is_decoder is True"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"vocab_size": 9}, "tokenizer has 69 ids, but its embedding only 9"),
        ({"num_hidden_layers": 2}, r"do not fit config.json \('encoder.layer.1.* is missing"),
        ({"intermediate_size": 7}, "do not fit config.json"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(tmp_path, change, message):
    write_checkpoint(tmp_path, **change)
    with pytest.raises(ValueError, match=message):
        load_pretrained(tmp_path)


def described(model, *steps):
    markers = {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]}
    return json.dumps(
        {
            "model": model,
            "added_tokens": [{"id": 1, "content": "<pad>", "special": True}],
            "normalizer": {"type": "Sequence", "normalizers": [{"type": x} for x in steps]},
            "pre_tokenizer": None,
            "post_processor": markers,
        }
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "no model.safetensors. Only safetensors are read"),
        ("model.safetensors", "cut short", "model.safetensors: this file is damaged"),
        ("config.json", None, "no config.json"),
        ("config.json", "{", "config.json: this file is damaged"),
        ("config.json", '{"model_type": "bert"}', "it lacks 'vocab_size'"),
        ("vocab.txt", None, "no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json: this file is damaged"),
        ("tokenizer.json", described({"merges": []}), "has the model BPE"),
        ("tokenizer.json", described({"unk_id": 3}, "NFKD"), r"Unigram after the steps \['NFKD'\]"),
        ("tokenizer.json", described({}, "Lowercase"), r"WordPiece after the steps \['Lowercase"),
        ("tokenizer_config.json", '{"tokenizer_class": "BertJapaneseTokenizer"}', "BertJapanese"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_missing_damaged_or_foreign_file_is_named(tmp_path, name, content, message):
    write_checkpoint(tmp_path)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_text(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_pretrained(tmp_path)


def test_a_file_is_not_looked_up_as_a_name(tmp_path):
    write_checkpoint(tmp_path)
    with pytest.raises(ValueError, match=r"is a file. Give the folder"):
        load_pretrained(tmp_path / "config.json")


def test_in_a_users_model_its_own_padding_is_masked_and_all_of_it_is_saved(tmp_path):
    encoder = tiny_encoder(unigram())
    ids = keras.Input((None,), dtype="int32")
    model = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(encoder(ids)))
    alone = np.mean(encoder(np.array(encoder.tokenizer.encode("good"))), axis=1)
    padded = np.array(encoder.tokenizer.encode(["good", "the food is bad"], pad=True))
    assert_allclose(model(padded)[:1], alone, atol=1e-5)
    assert list(attention_weights(model, padded)) == ["encoder/stack/block_0"]

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_array_equal(loaded(padded), model(padded))
    assert loaded.get_layer("encoder").tokenizer.encode("good") == [[0, 4, 2]]


def test_too_many_ids_and_a_lone_row_are_refused():
    with pytest.raises(ValueError, match="max_length=24"):
        tiny_encoder()(np.full((1, 25), 5))
    with pytest.raises(ValueError, match=r"one \(batch, steps\) array"):
        tiny_encoder()(np.array([2, 5, 3]))


def test_a_long_text_is_cut_to_the_encoders_positions():
    encoder = tiny_encoder()
    with pytest.warns(UserWarning, match="1 of 2 texts are cut to 24 tokens; the longest has 32"):
        ids = np.array(encoder.tokenizer.encode(["good " * 30, "bad"], pad=True))
    assert ids[0].tolist() == [2, *[5] * 22, 3]
    with pytest.raises(ValueError, match="has 24 positions"):
        encoder.tokenizer.encode("good", max_length=25)


def test_a_pair_gets_its_token_types_unless_the_file_is_from_before():
    encoder = tiny_encoder()
    ids, types = np.array(encoder.tokenizer.encode([("good", "bad")])), np.array([[0, 0, 0, 1, 1]])
    assert not np.allclose(encoder(ids, types), encoder(ids, 0 * types), atol=1e-2)
    assert_array_equal(encoder(ids), encoder(ids, types))
    config = encoder.get_config()
    del config["infers_types"]
    older = type(encoder).from_config(config)
    assert_array_equal(older(ids), older(ids, 0 * types))


def spelled(folder, text):
    tokenizer = read_pretrained_tokenizer(folder)
    return " ".join(tokenizer.vocabulary[n] for n in tokenizer.encode(text)[0][1:-1])


def test_settings_override_tokenizer_json(tmp_path):
    described = {
        "model": {"vocab": {piece: n for n, piece in enumerate(BERT_PIECES)}},
        "added_tokens": [{"id": 0, "content": "[PAD]", "special": True}],
        "normalizer": {"type": "BertNormalizer", "lowercase": True, "strip_accents": None},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
    }
    for settings, expected in [
        ({}, "the cafe 好 好"),
        ({"do_lower_case": False}, "[UNK] [UNK] 好 好"),
        ({"strip_accents": False, "tokenize_chinese_chars": False}, "the [UNK] [UNK]"),
    ]:
        write_files(tmp_path, {"tokenizer.json": described, "tokenizer_config.json": settings})
        assert spelled(tmp_path, "The café 好好") == expected


def test_added_tokens_are_taken_whole_and_a_cased_vocabulary_keeps_its_case(tmp_path):
    write_checkpoint(tmp_path)
    added, special = {"<E1>": 69, "Covid-19": 70}, {"additional_special_tokens": ["<E1>"]}
    write_files(tmp_path, {"added_tokens.json": added, "special_tokens_map.json": special})
    assert spelled(tmp_path, "Bad<E1>COVID-19s") == "bad <E1> Covid-19 s"

    (tmp_path / "added_tokens.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join([*BERT_PIECES, "Good", "Café"]), "utf-8")
    assert spelled(tmp_path, "Good good Café") == "Good good Café"
