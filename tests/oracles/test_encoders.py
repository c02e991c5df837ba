"""`load_pretrained` against `transformers`: MiniLM, and tiny random models of each family.

benchmarks/encoders.py compares larger checkpoints, and the texts of whole corpora.
"""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from numpy.testing import assert_allclose
from scipy.special import logit
from tiny_encoders import BERT_PIECES, write_files
from torch_weights import randomised

from keras_attn import TextClassifier, attention_weights, load_pretrained
from keras_attn.text.pretrained.tokenizer_files import read_pretrained_tokenizer
from keras_attn.text.tokenizer import as_tensor

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Where's my card?!  The CAFÉ is naïve...",
    "",
    "饭很好，速度太慢慢慢！好好好",
    "so good 😀👨‍👩‍👧 ❤️ ｆｕｌｌ ﬁve 한국어",
    "ΟΔΟΣ İstanbul Straße e\u0301\tend\u00a0of\nline ",
    "a [MASK] and [SEP] or </s> <b>$5</b>",
]
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
del PAIRS[-2]  # To `transformers`, an empty second text may be no second text.


def cached(need, absent, name):
    path = need("huggingface_hub").try_to_load_from_cache(name, "model.safetensors")
    return Path(path).parent if isinstance(path, str) else absent(f"{name} is not downloaded")


def compare(need, folder):
    """Ids, states and every head's weights, for texts and for pairs that are cut."""
    transformers = need("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager").eval()
    ours = load_pretrained(folder)
    assert ours.tokenizer.encode(TEXTS) == tokenizer(TEXTS)["input_ids"]
    for rows, columns in ((TEXTS, [TEXTS]), (PAIRS, map(list, zip(*PAIRS, strict=True)))):
        options = {"truncation": True, "max_length": 30, "return_tensors": "pt"}
        batch = tokenizer(*columns, padding=True, return_token_type_ids=True, **options)
        ids = np.array(ours.tokenizer.encode(rows, max_length=30, pad=True))
        assert ids.tolist() == batch["input_ids"].tolist()
        types = batch.pop("token_type_ids")
        batch |= {"token_type_ids": types} if ours.num_types > 1 else {}
        expected, real = theirs(**batch, output_attentions=True), ids != tokenizer.pad_token_id
        found = ours(ids, types.numpy() * (ours.num_types > 1)).numpy()
        assert_allclose(found[real], expected.last_hidden_state.detach()[real], atol=1e-4, rtol=0)
        # The last row holds a written [SEP], which its ids cannot tell from the end of a text.
        assert_allclose(ours(ids[:-1]), found[:-1], atol=1e-5)
        if rows is TEXTS:
            heads = np.array(list(attention_weights(ours, ids[:-1]).values())).swapaxes(2, 3)
            wanted = np.array([layer.detach().numpy()[:-1] for layer in expected.attentions])
            assert_allclose(heads[:, real[:-1]], wanted.swapaxes(2, 3)[:, real[:-1]], atol=1e-4)


def test_a_published_checkpoint_has_the_same_ids_and_states(need, absent):
    compare(need, cached(need, absent, MINILM))


def their_logits(need, folder, rows):
    transformers = need("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    columns = map(list, zip(*rows, strict=True)) if rows is PAIRS else [rows]
    options = {"truncation": True, "max_length": 30, "return_tensors": "pt"}
    return model(**tokenizer(*columns, padding=True, **options)).logits.detach()


def our_probabilities(folder, rows):
    model = TextClassifier.from_pretrained(folder, max_length=30)
    return model(model.tokenize(as_tensor(rows))[0].to_tensor())


def test_a_published_reranker_has_the_same_scores(need, absent):
    folder = cached(need, absent, RERANKER)
    found = logit(np.asarray(our_probabilities(folder, PAIRS), "float64"))
    assert_allclose(found, their_logits(need, folder, PAIRS), atol=1e-3)


def sentencepiece_tokenizer(transformers, folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS[:3], *TEXTS[4:]] * 3),
        model_writer=model,
        vocab_size=90,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    (folder / "sentencepiece.bpe.model").write_bytes(model.getvalue())
    return transformers.XLMRobertaTokenizer.from_pretrained(folder)


def wordpiece_tokenizer(transformers, folder, **options):
    (folder / "vocab.txt").write_text("\n".join([*BERT_PIECES, "É", "CAF", "##É"]), "utf-8")
    return transformers.BertTokenizer.from_pretrained(folder, **options)


@pytest.mark.parametrize("family", ["cased bert", "distilbert", "xlm-roberta", "multilingual bert"])
def test_a_tiny_random_model_of_each_family(need, tmp_path, family):
    transformers = need("transformers")
    if family in ("xlm-roberta", "multilingual bert"):
        tokenizer = sentencepiece_tokenizer(transformers, tmp_path)
    else:
        tokenizer = wordpiece_tokenizer(
            transformers, tmp_path, do_lower_case=family != "cased bert"
        )
    sizes = {"vocab_size": len(tokenizer) + 3, "max_position_embeddings": 48}
    bert = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, **sizes}
    if family == "distilbert":
        config = transformers.DistilBertConfig(dim=12, n_layers=2, n_heads=3, hidden_dim=7, **sizes)
    elif family == "xlm-roberta":
        options = {"type_vocab_size": 1, "layer_norm_eps": 0.01}
        config = transformers.XLMRobertaConfig(**bert, intermediate_size=7, **options)
    else:
        config = transformers.BertConfig(**bert, intermediate_size=7, hidden_act="gelu_new")
    config.num_labels = 3
    kind = transformers.AutoModelForSequenceClassification
    randomised(kind.from_config(config)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    compare(need, tmp_path)
    rows = TEXTS if family == "distilbert" else PAIRS
    expected = their_logits(need, tmp_path, rows).softmax(-1)
    assert_allclose(our_probabilities(tmp_path, rows), expected, atol=1e-4)


def test_added_tokens_and_settings_that_override_tokenizer_json(need, tmp_path):
    transformers = need("transformers")
    tokenizer = wordpiece_tokenizer(transformers, tmp_path)
    tokenizer.add_tokens(["Naïve", "card?!", "很好"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<b>"]})
    tokenizer.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_bytes())
    for change in ({}, {"do_lower_case": False}, {"tokenize_chinese_chars": False}):
        write_files(tmp_path, {"tokenizer_config.json": settings | change})
        expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS)["input_ids"]
        assert read_pretrained_tokenizer(tmp_path).encode(TEXTS) == expected, change
