"""Compare pretrained encoders with `transformers` on PyTorch, for the manual.

`parity` counts the texts whose ids differ, and finds the largest difference between states.
`ready` finds the largest difference of three checkpoints' answers, in Python and in an export.
`requests` times MiniLM's export, from strings to vectors, also beside ONNX Runtime.
`speed` times MiniLM from the strings of BANKING77's test file to probabilities.

Run it on an idle machine: python benchmarks/encoders.py [NAME ...]
It needs the `oracles` and `onnx` extras, and downloads the models and the published corpora.
Exports run under the C++ loader of TensorFlow Serving, in another process, on Linux.
"""

import argparse
import operator
import runpy
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from workloads.timing import all_close, race, seconds_of

from keras_attn import TextClassifier, export, load_corpus, load_pretrained

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = (
    MINILM,
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ONNX_MINILM = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
ODD_TEXTS = [
    "A gorgeous, witty film.",
    "",
    "How many people live in Berlin? " * 100,
    "饭很好，速度太慢！ Отличный фильм. فيلم رائع 😀",
    "Berlin had 3,520,031 inhabitants. [SEP] Café [MASK] [PAD]",
]
Loader = runpy.run_path(str(Path(__file__).parents[1] / "tests/helpers/c_loader.py"))["Loader"]
WHOLE = ("banking77", "trec", "waimai", "semeval14", "goemotions", "sick")
TEST_ONLY = ("polarity", "multi30k", "tatoeba")
BATCH_SIZES = (32, 64, 128, 256)


def distinct_texts(name: str) -> list[str]:
    """Both texts of a pair count, and both languages of a translation."""
    corpus = load_corpus(name)
    splits = (corpus.train, corpus.valid, corpus.test) if name in WHOLE else (corpus.test,)
    rows = [row for split in splits for row in split.inputs]
    rows += corpus.test.outputs if name in ("multi30k", "tatoeba") else []
    return list(dict.fromkeys(x for row in rows for x in ([row] if isinstance(row, str) else row)))


def peer(name: str) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(name, attn_implementation="sdpa")
    return AutoTokenizer.from_pretrained(name), model.eval().requires_grad_(False)


def parity() -> Iterator[list[str]]:
    corpora = [distinct_texts(name) for name in (*WHOLE, *TEST_ONLY)]
    texts, few = ([x for corpus in corpora for x in corpus[:count]] for count in (None, 3))
    yield ["model", "texts", "with other ids", "largest difference of states"]
    for name in MODELS:
        encoder, (tokenizer, model) = load_pretrained(name), peer(name)
        theirs = tokenizer(texts, verbose=False)["input_ids"]
        differing = sum(map(operator.ne, encoder.tokenizer.encode(texts), theirs))
        batch = tokenizer(few, padding=True, truncation=True, max_length=64, return_tensors="pt")
        errors = encoder(batch["input_ids"].numpy()) - model(**batch).last_hidden_state.numpy()
        largest = np.abs(errors)[batch["attention_mask"].numpy() > 0].max()
        yield [name, f"{len(texts):,}", str(differing), f"{largest:.0e}"]


def sentence_peer() -> Callable[[list[str]], np.ndarray]:
    """MiniLM's sentence-transformers modules, on `transformers`."""
    import torch

    tokenizer, model = peer(MINILM)
    model.pooler = None  # Nothing here reads it.

    @torch.inference_mode()
    def embed(texts: list[str]) -> np.ndarray:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        return unit_sum(model(**batch).last_hidden_state.numpy(), batch["attention_mask"].numpy())

    return embed


def unit_sum(states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    total = (mask[:, None].astype("float32") @ states)[:, 0]
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def classifier_peer(name: str, *columns: list[str]) -> np.ndarray:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(name).eval().requires_grad_(False)
    options = {"padding": True, "truncation": True, "return_tensors": "pt"}
    logits = model(**AutoTokenizer.from_pretrained(name)(*columns, **options)).logits
    return (logits.softmax(-1) if logits.shape[1] > 1 else logits.sigmoid()).numpy()


def ready() -> Iterator[list[str]]:
    warnings.filterwarnings("ignore", ".* are cut to")
    texts, seconds = ODD_TEXTS, [*ODD_TEXTS[2:], *ODD_TEXTS[2::-2]]
    yield ["model", "in Python", "exported, together", "exported, one by one"]
    for name in (SENTIMENT, RERANKER, MINILM):
        request = {"text": texts, **({"text_pair": seconds} if name == RERANKER else {})}
        if name == MINILM:
            model: Any = load_pretrained(name)
            key, own, expected = "embedding", model.embed(texts), sentence_peer()(texts)
        else:
            model = TextClassifier.from_pretrained(name)
            rows = list(zip(texts, seconds, strict=True)) if model.pairs else texts
            key, own = "probabilities", model.probabilities(rows)
            expected = classifier_peer(name, *request.values())
        with tempfile.TemporaryDirectory() as folder, Loader() as loader:
            ask = partial(loader.run, export(model, folder))
            singles = [{k: x[n : n + 1] for k, x in request.items()} for n in range(len(texts))]
            found = (own, ask(**request)[key], np.concatenate([ask(**x)[key] for x in singles]))
        yield [name, *(f"{np.abs(x - expected).max():.0e}" for x in found)]


def onnx_peer() -> Callable[[list[str]], np.ndarray]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    session = onnxruntime.InferenceSession(hf_hub_download(*ONNX_MINILM))

    def embed(texts: list[str]) -> np.ndarray:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="np")
        return unit_sum(session.run(None, dict(batch))[0], batch["attention_mask"])

    return embed


def requests() -> Iterator[list[str]]:
    texts = load_corpus("banking77").test.inputs[::48][:64]
    with tempfile.TemporaryDirectory() as folder, Loader() as loader:
        ask = partial(loader.run, export(load_pretrained(MINILM), folder))
        ways = {"`transformers`": sentence_peer(), "ONNX Runtime": onnx_peer()}
        ways["our export"] = lambda batch: ask(text=batch)["embedding"]

        def send(embed: Callable, batches: list[list[str]]) -> list[np.ndarray]:
            return list(map(embed, batches))

        yield ["texts in a request", *ways, "speed-up over `transformers`"]
        for size in (1, 32):
            batches = [texts[start : start + size] for start in range(0, len(texts), size)]
            timed = race(
                {name: partial(send, way, batches) for name, way in ways.items()}, all_close
            )
            times = [x.median / len(batches) for x in timed.values()]
            yield [str(size), *(f"{1e3 * x:.1f} ms" for x in times), f"{times[0] / times[2]:.2f}×"]


def on_pytorch(head: list[np.ndarray]) -> Callable[[list[str], int], np.ndarray]:
    """What a new `TextClassifier` computes: a softmax on the mean state of a text's own tokens."""
    import torch

    tokenizer, model = peer(MINILM)
    model.pooler = None  # Nothing here reads it.
    kernel, bias = map(torch.tensor, head)

    @torch.inference_mode()
    def probabilities(texts: list[str], batch_size: int) -> np.ndarray:
        rows = [torch.tensor(ids) for ids in tokenizer(texts)["input_ids"]]
        order = np.argsort([len(ids) for ids in rows])
        found = np.empty((len(rows), len(bias)), "float32")
        for start in range(0, len(rows), batch_size):
            numbers = order[start : start + batch_size]
            ids = torch.nn.utils.rnn.pad_sequence([rows[n] for n in numbers], batch_first=True)
            states = model(ids, attention_mask=ids != tokenizer.pad_token_id).last_hidden_state
            own = (ids != 0) & (ids != tokenizer.cls_token_id) & (ids != tokenizer.sep_token_id)
            mean = (own[:, None].float() @ states)[:, 0] / own.sum(1, keepdim=True)
            found[numbers] = torch.softmax(mean @ kernel + bias, -1).numpy()
        return found

    return probabilities


def speed() -> Iterator[list[str]]:
    texts, labels = load_corpus("banking77").test
    model = TextClassifier.for_corpus(texts, labels, encoder=MINILM)
    theirs = on_pytorch(model.head.get_weights())
    theirs(texts[:64], 64)  # The first call reads the weights from disk.
    middle = sorted(texts, key=len)[1024:2048]  # Its batches are as tight as the whole file's.
    size = min(BATCH_SIZES, key=lambda size: seconds_of(partial(theirs, middle, size))[0])

    def check(found: dict[str, np.ndarray]) -> None:
        np.testing.assert_allclose(found["ours"], found["PyTorch"], atol=1e-5)

    ways = {"PyTorch": partial(theirs, texts, size), "ours": partial(model.probabilities, texts)}
    peers, ours = race(dict(ways), check, fewest_rounds=3).values()
    yield ["texts", f"PyTorch, at its best batch size of {size}", "ours", "speed-up"]
    times = (f"{x.median:.2f} s ({x.first:.1f} s)" for x in (peers, ours))
    yield [f"{len(texts):,}", *times, f"{peers.median / ours.median:.2f}×"]


TABLES = {"parity": parity, "ready": ready, "requests": requests, "speed": speed}
NAMES = tuple(TABLES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no table named {unknown[0]}. Choose from {', '.join(NAMES)}")
    for name in names:
        for number, row in enumerate(TABLES[name]()):
            rule = "\n" + "|---" * len(row) + "|" if number == 0 else ""
            print(f"| {' | '.join(row)} |{rule}", flush=True)
        print()


if __name__ == "__main__":
    main()
