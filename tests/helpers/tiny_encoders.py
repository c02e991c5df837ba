"""Tiny random encoders, in memory and as Hugging Face saves them."""

import json
import string

import keras
import numpy as np
from safetensors.numpy import save_file

from keras_attn.text.pretrained.encoder import PretrainedEncoder
from keras_attn.text.unigram import UnigramTokenizer
from keras_attn.text.wordpiece import WordPieceTokenizer

WORDS = ["good", "bad", "food", "cafe", "card", "the", "is"]
BERT_MARKERS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
BERT_PIECES = [
    *BERT_MARKERS,
    *WORDS,
    *"好,![]",
    *string.ascii_lowercase,
    *(f"##{letter}" for letter in string.ascii_lowercase),
]
SIZES = {"width": 6, "num_layers": 1, "num_heads": 2, "ff_dim": 5, "max_length": 24}


def wordpiece(**options):
    markers = {"opening": ["[CLS]"], "between": ["[SEP]"], "closing": ["[SEP]"], "second_type": 1}
    names = {"markers": BERT_MARKERS, "padding": "[PAD]", "unknown": "[UNK]"}
    return WordPieceTokenizer(vocabulary=BERT_PIECES, **names, **markers, **options)


def unigram():
    """As in XLM-RoBERTa, id 0 opens a text and id 1 pads it."""
    markers = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [*(f"▁{word}" for word in WORDS), "▁", "xx", *string.ascii_lowercase]
    return UnigramTokenizer(
        vocabulary=markers + pieces,
        scores=[0.0] * 4 + [-3.1 - number / 7 for number in range(len(pieces))],
        markers=markers,
        padding="<pad>",
        unknown="<unk>",
        opening=["<s>"],
        between=["</s>", "</s>"],
        closing=["</s>"],
    )


def tiny_encoder(tokenizer=None, **options):
    keras.utils.set_random_seed(0)
    tokenizer = tokenizer or wordpiece()
    sizes = {"vocab_size": tokenizer.vocab_size, "num_types": 1 + tokenizer.second_type}
    return PretrainedEncoder(tokenizer, **SIZES | sizes | options)


def write_checkpoint(folder, labels=(), **changes):
    """A BERT of one block with a `vocab.txt`, and a head for any `labels`. Returns its weights."""
    config = {"model_type": "bert", "vocab_size": len(BERT_PIECES), "hidden_size": 6}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 5}
    modules = dict.fromkeys(["self.query", "self.key", "self.value", "output.dense"], (6, 6))
    modules = {f"attention.{name}": shape for name, shape in modules.items()}
    modules |= {"intermediate.dense": (5, 6), "output.dense": (6, 5)}
    modules |= {"attention.output.LayerNorm": (6,), "output.LayerNorm": (6,)}
    modules = {f"encoder.layer.0.{name}": shape for name, shape in modules.items()}
    if labels:
        modules |= {"pooler.dense": (6, 6), "classifier": (len(labels), 6)}
        config["architectures"] = ["BertForSequenceClassification"]
        config["id2label"] = dict(enumerate(labels))
    shapes = {}
    for name, shape in {**modules, "embeddings.LayerNorm": (6,)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for name, rows in {"word": len(BERT_PIECES), "position": 512, "token_type": 2}.items():
        shapes[f"embeddings.{name}_embeddings.weight"] = (rows, 6)

    random = np.random.default_rng(0)
    weights = {name: random.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "vocab.txt").write_text("\n".join(BERT_PIECES) + "\n", "utf-8")
    return weights


def write_files(folder, files):
    """Write each value as JSON, or as safetensors if its name says so."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if name.endswith(".safetensors"):
            save_file(content, folder / name)
        else:
            (folder / name).write_text(json.dumps(content))


def write_sentence_modules(folder, pooling, *later, **options):
    """A sentence-transformers checkpoint with this pooling config, then the modules `later`."""
    kinds = ["Transformer", "Pooling", *later]
    modules = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    files = {"modules.json": modules, "1_Pooling/config.json": pooling}
    write_files(folder, {**files, "sentence_bert_config.json": options})
