"""`load_pretrained` against `transformers`: MiniLM, and tiny random models of each family.

The two larger checkpoints are compared too if they are in Hugging Face's cache.
"""

import io
import os
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from numpy.testing import assert_allclose
from tiny_encoders import BERT_PIECES
from torch_weights import randomised

from keras_attn import attention_weights, load_corpus, load_pretrained

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LARGER = ["distilbert/distilbert-base-uncased", MULTILINGUAL]
# This row piles accents on its letters. SentencePiece joins an "s" and the cedilla among them,
# and `tokenizers` leaves the two apart.
ROWS_WITH_OTHER_IDS = {(MULTILINGUAL, "goemotions"): [4498]}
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


def cached(need, name):
    path = need("huggingface_hub").try_to_load_from_cache(name, "model.safetensors")
    return Path(path).parent if isinstance(path, str) else None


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
        found = ours(ids, types.numpy() if rows is PAIRS and ours.num_types > 1 else None).numpy()
        assert_allclose(found[real], expected.last_hidden_state.detach()[real], atol=1e-4, rtol=0)
        if rows is TEXTS:
            heads = np.array(list(attention_weights(ours, ids).values())).swapaxes(2, 3)
            wanted = np.array([layer.detach().numpy() for layer in expected.attentions])
            assert_allclose(heads[:, real], wanted.swapaxes(2, 3)[:, real], atol=1e-4)
        elif ours.num_types > 1:
            made = ours.tokenizer.token_types(ids).numpy() * real
            assert made[:-1].tolist() == types[:-1].tolist()  # The last holds a typed [SEP].
    return ours.tokenizer, tokenizer


@pytest.mark.parametrize("name", [MINILM, *LARGER])
def test_a_published_checkpoint_has_the_same_ids_and_states(need, absent, name):
    if not (folder := cached(need, name)):
        (absent if name == MINILM else pytest.skip)(f"{name} is not downloaded: load it once")
    ours, theirs = compare(need, folder)
    data = Path(os.environ.get("KERAS_ATTN_DATA", "absent"))
    for corpus in ("banking77", "waimai", "goemotions", "multi30k"):
        if (data / corpus).is_dir():
            rows = load_corpus(corpus).test
            texts = rows.outputs if corpus == "multi30k" else rows.inputs
            both = zip(ours.encode(texts), theirs(texts)["input_ids"], strict=True)
            other = [row for row, (found, wanted) in enumerate(both) if found != wanted]
            assert other == ROWS_WITH_OTHER_IDS.get((name, corpus), []), corpus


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
    sizes = {"vocab_size": len(tokenizer) + 3, "max_position_embeddings": 32}
    bert = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, **sizes}
    if family == "distilbert":
        config = transformers.DistilBertConfig(dim=12, n_layers=2, n_heads=3, hidden_dim=7, **sizes)
    elif family == "xlm-roberta":
        options = {"type_vocab_size": 1, "layer_norm_eps": 0.01}
        config = transformers.XLMRobertaConfig(**bert, intermediate_size=7, **options)
    else:
        config = transformers.BertConfig(**bert, intermediate_size=7, hidden_act="gelu_new")
    # With a head, so that the encoder's names have their prefix.
    randomised(transformers.AutoModelForMaskedLM.from_config(config)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    compare(need, tmp_path)
