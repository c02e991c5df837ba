"""`load_pretrained`: from a Hugging Face checkpoint to a `PretrainedEncoder`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from keras_attn.data.hugging_face import (
    damaged,
    model_folder,
    need_libraries,
    read_json,
    read_tensors,
)
from keras_attn.layers.weights.names import assign_weights, named_weights
from keras_attn.text.pretrained import heads, sentence_modules, tokenizer_files
from keras_attn.text.pretrained.encoder import PretrainedEncoder
from keras_attn.text.pretrained.families import (
    ACTIVATIONS,
    FAMILIES,
    FIRST_NORM,
    REQUIRED,
    TABLES,
    Family,
)

_CONFIG, _WEIGHTS, _SHARDS = "config.json", "model.safetensors", "model-*-of-*.safetensors"
# What a config may leave out. The rest has the encoder's own defaults, or is refused.
_DEFAULTS = {"type_vocab_size": 2, "max_position_embeddings": 512}
_OPTIONAL = ("activation", "epsilon", "dropout", "attention_dropout")


def load_pretrained(
    model: str | os.PathLike[str], *, dtype: Any = None, revision: str | None = None
) -> PretrainedEncoder:
    """A BERT, DistilBERT or XLM-RoBERTa encoder with its tokenizer.

    It gives each token's state, and its `embed` gives sentence vectors. For a checkpoint's labels,
    see `TextClassifier.from_pretrained`. Only JSON, a vocabulary and safetensors are read, so a
    checkpoint can run no code.

    Args:
        model: A name on Hugging Face, which is downloaded once, or a folder.
        dtype: A Keras dtype policy, such as "mixed_bfloat16". By default the global one.
        revision: The commit, tag or branch of a named model. By default its latest.
    """
    return load_checkpoint(model, dtype, revision)


def load_checkpoint(
    model: Any, dtype: Any, revision: str | None, *, classifier: bool = False
) -> PretrainedEncoder:
    """`load_pretrained`. With `classifier`, a checkpoint that has no such head is refused."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ValueError(
            f"`model` must be a Hugging Face name or a folder. Received: {model!r:.80}"
        )
    source = os.path.expanduser(model)
    if os.path.isfile(source):
        raise ValueError(
            f"{source} is a file. Give the folder that holds {_CONFIG} and {_WEIGHTS}. A .keras "
            "file opens with `keras.saving.load_model`."
        )
    need_libraries("safetensors")
    # The small files come first, so that a model that we refuse is not downloaded.
    small = [_CONFIG, *tokenizer_files.FILES, *sentence_modules.FILES]
    folder = model_folder(source, small, revision)
    family, options, skipped = _read_config(folder / _CONFIG)
    config = read_json(folder / _CONFIG)
    if classifier and (why := heads.refusal(config)):
        raise ValueError(
            f"{source} is no classifier of texts: {why}. To train a new head on its encoder, call "
            "`TextClassifier.for_corpus(texts, labels, encoder=...)`."
        )
    tokenizer = tokenizer_files.read_pretrained_tokenizer(folder)
    if tokenizer.vocab_size > options["vocab_size"]:
        raise ValueError(
            f"{folder}: its tokenizer has {tokenizer.vocab_size:,} ids, but its embedding only "
            f"{options['vocab_size']:,}. Take all the files from one model."
        )
    if options.get("num_types", 0) <= tokenizer.second_type:
        tokenizer.second_type = 0
    large = [_WEIGHTS, _SHARDS, *sentence_modules.module_files(folder)]
    folder = model_folder(source, [*small, *large], revision)
    found = _read_weights(folder, family)
    encoder = PretrainedEncoder(tokenizer, **options, dtype=dtype)
    try:
        weights = {name: _weight(name, found, family) for name in named_weights(encoder)}
        weights["positions/table"] = weights["positions/table"][skipped:]
        assign_weights(encoder, weights)
        limit = tokenizer_files.read_settings(folder).get("model_max_length") or np.inf
        length = int(min(limit, encoder.max_length))
        encoder.head = heads.read_head(config, family, found, length)
        if classifier and not (encoder.head and encoder.head.weights):
            raise KeyError(" or ".join(family.head[::2]))
    except (KeyError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{folder}: the weights do not fit {_CONFIG} ({problem}). Take all the files from "
            "one model."
        ) from None
    encoder.sentences = sentence_modules.read_modules(folder, encoder.max_length, length)
    return encoder


def _read_config(path: Path) -> tuple[Family, dict[str, Any], int]:
    """The family, the encoder's options, and how many rows of positions are never used."""
    if not path.is_file():
        raise FileNotFoundError(
            f"{path.parent}: there is no {_CONFIG}. Give a Hugging Face model's name, or a folder "
            "that `save_pretrained` wrote."
        )
    config = {**_DEFAULTS, **read_json(path)}

    def refusal(key: str, wanted: Any) -> ValueError:
        return ValueError(
            f"{path}: {key} is {config.get(key)!r:.200}, which cannot be loaded. Take a model "
            f"whose {key} is {' or '.join(map(repr, wanted))}."
        )

    if not (family := FAMILIES.get(config.get("model_type", ""))):
        raise refusal("model_type", FAMILIES)
    if config.get("auto_map"):
        raise ValueError(
            f"{path}: auto_map says that this model has code of its own, which is never run here. "
            "Take a model that needs no `trust_remote_code`."
        )
    for key, value in REQUIRED.items():
        if (config.get(key) or value) != value:
            raise refusal(key, [value])
    try:
        keys = family.options.items()
        options = {
            ours: config[key] for ours, key in keys if key in config or ours not in _OPTIONAL
        }
    except KeyError as error:
        raise damaged(path, f"it lacks {error}") from None
    if not (activation := ACTIVATIONS.get(options.get("activation", "gelu"))):
        raise refusal(family.options["activation"], ACTIVATIONS)
    skipped = config.get("pad_token_id", 1) + 1 if family.skips_positions else 0
    options |= {"activation": activation, "max_length": options["max_length"] - skipped}
    return family, options, skipped


def _read_weights(folder: Path, family: Family) -> dict[str, np.ndarray]:
    paths = [*folder.glob(_WEIGHTS)] or sorted(folder.glob(_SHARDS))
    if not paths:
        raise FileNotFoundError(
            f"{folder}: there is no {_WEIGHTS}. Only safetensors are read, since a PyTorch pickle "
            "can run code. If you trust the model, convert it with `save_pretrained` in "
            "`transformers`."
        )
    # The first BERTs have TensorFlow's names for the weights of a norm.
    return {
        name.replace(".gamma", ".weight").replace(".beta", ".bias").removeprefix(family.prefix): x
        for path in paths
        for name, x in read_tensors(path).items()
    }


def _weight(name: str, found: dict[str, np.ndarray], family: Family) -> np.ndarray:
    """The value of one of `named_weights`, such as "stack/block_0/self_norm/gamma"."""
    if name in TABLES:
        return found[TABLES[name]]
    kind = "weight" if name.endswith(("kernel", "gamma")) else "bias"
    if name.startswith("norm/"):
        return found[f"{FIRST_NORM}.{kind}"]
    _, block, inner = name.split("/", 2)
    part = next(x for x in family.parts if inner.startswith((f"{x}/", f"{x}_kernel", f"{x}_bias")))
    start = family.block.format(block.removeprefix("block_"))
    # PyTorch's kernels are (outputs, inputs).
    return np.concatenate([found[f"{start}{x}.{kind}"] for x in family.parts[part].split()]).T
