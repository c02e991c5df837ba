"""examples/pretrained.py against `transformers`, on distilgpt2 and on a tiny random GPT-2."""

import html
import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_attn import attention_weights

SCRIPT = Path(__file__).parents[2] / "examples" / "pretrained.py"
PROMPT = "Attention lets a model look back at <b>any</b> earlier word, even 很远的"


@pytest.fixture(scope="module")
def example(need):
    for name in ("huggingface_hub", "safetensors", "tokenizers"):
        need(name)
    return runpy.run_path(str(SCRIPT))


@pytest.fixture(scope="module")
def distilgpt2(need, absent, example):
    """Its folder in the cache. Tests never download."""
    name, cached = "distilbert/distilgpt2", need("huggingface_hub").try_to_load_from_cache
    paths = [cached(name, file) for file in example["FILES"]]
    if not all(isinstance(path, str) for path in paths):
        absent(f"{name} is not downloaded: run examples/pretrained.py once")
    return Path(paths[0]).parent


@pytest.fixture(scope="module")
def tiny(need, tmp_path_factory):
    """A folder with other sizes, and keys without a prefix, as in the first GPT-2's file."""
    transformers, tokenizers = need("transformers"), need("tokenizers")
    need("torch").manual_seed(0)
    sizes = {"n_embd": 12, "n_head": 3, "n_layer": 2, "n_inner": 17, "n_positions": 16}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=29, initializer_range=0.5, **sizes, **ends)
    folder = tmp_path_factory.mktemp("tiny")
    transformers.GPT2Model(config).save_pretrained(folder)
    vocabulary = {f"w{number}": number for number in range(29)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def run(example, monkeypatch, capsys, tmp_path):
    def last_line(*flags):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *map(str, ("--out", tmp_path, *flags))])
        example["main"]()
        return capsys.readouterr().out.splitlines()[-1]

    return last_line


def oracle(need, folder):
    kind = need("transformers").GPT2LMHeadModel
    return kind.from_pretrained(folder, attn_implementation="eager", local_files_only=True).eval()


def greedy(need, theirs, ids, count):
    prompt = need("torch").tensor([ids])
    return theirs.generate(prompt, max_new_tokens=count, do_sample=False)[0].tolist()


def test_distilgpt2_has_the_same_logits_heads_and_continuation(need, example, distilgpt2):
    model, tokenizer = example["load"](str(distilgpt2))
    theirs, ids = oracle(need, distilgpt2), tokenizer.encode(PROMPT).ids
    expected = theirs(need("torch").tensor([ids]), output_attentions=True)
    assert_allclose(model(np.array([ids])), expected.logits.detach(), atol=1e-3, rtol=0)
    heads = list(attention_weights(model, np.array([ids])).values())
    assert_allclose(heads, [layer.detach().numpy() for layer in expected.attentions], atol=1e-4)
    assert [*ids[:7], *model.generate(ids[:7], 8)] == greedy(need, theirs, ids[:7], 8)


def test_the_script_continues_a_text_from_a_folder_and_writes_the_page(need, tiny, run, tmp_path):
    expected = greedy(need, oracle(need, tiny), [3, 7, 5], 13)
    text = " ".join(f"w{number}" for number in expected if number)
    flags = ("--model", tiny, "--prompt", "w3 w7 w5", "--tokens", 13)
    assert run(*flags) == text
    page = (tmp_path / "attention.html").read_text("utf-8")
    assert text in page
    drawn = json.loads(html.unescape(re.search('data-matrices="(.*?)"', page)[1]))
    assert (drawn["layers"], drawn["heads"]) == (2, 3)
    assert run(*flags, "--temperature", 5) == run(*flags, "--temperature", 5) != text


def test_the_script_says_what_is_wrong(tiny, run, capsys, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    (other / "config.json").write_text(json.dumps({"model_type": "bert"}))
    for flags, message in [
        (("--model", tiny, "--tokens", 16), "has 16 positions"),
        (("--model", tiny, "--tokens", -1), "at least 0"),
        (("--model", tmp_path), "no config.json and no model.safetensors"),
        (("--model", other), "model_type is 'bert'"),
    ]:
        with pytest.raises(SystemExit):
            run(*flags)
        assert message in capsys.readouterr().err
