"""`load_pretrained`: from a Hugging Face checkpoint to a `PretrainedEncoder`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from keras_attn.data import hugging_face as hub
from keras_attn.layers.weights.names import assign_weights, named_weights
from keras_attn.text.pretrained import sentence_modules, tokenizer_files
from keras_attn.text.pretrained.encoder import PretrainedEncoder
from keras_attn.text.pretrained.families import FAMILIES, Family, head_name, why_no_classifier

_CONFIG, _WEIGHTS, _SHARDS = "config.json", "model.safetensors", "model-*-of-*.safetensors"
# What a config may leave out. The rest has the encoder's own defaults, or is refused.
_DEFAULTS = {"type_vocab_size": 2, "max_position_embeddings": 512}
_OPTIONAL = ("activation", "epsilon", "dropout", "attention_dropout")
# Keys of a config that change what a model computes, each with the one value that we follow.
_REQUIRED = {"position_embedding_type": "absolute", "is_decoder": False}
_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"}
_ACTIVATIONS |= dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], "gelu_tanh")


def load_pretrained(
    model: str | os.PathLike[str], *, dtype: Any = None, revision: str | None = None
) -> PretrainedEncoder:
    """A BERT, DistilBERT or XLM-RoBERTa encoder with its tokenizer.

    It gives each token's state, and its `embed` gives sentence vectors. For a checkpoint's labels,
    see `TextClassifier.from_pretrained`. Only JSON, a vocabulary and safetensors are read.

    Args:
        model: A name on Hugging Face, which is downloaded once, or a folder.
        dtype: A Keras dtype policy, such as "mixed_bfloat16". By default the global one.
        revision: The commit, tag or branch of a named model. By default its latest.
    """
    return load_checkpoint(model, dtype, revision, classifier=False)


def load_checkpoint(model: Any, dtype: Any, revision: Any, classifier: bool) -> PretrainedEncoder:
    """`load_pretrained`. With `classifier`, a checkpoint that has no such head is refused."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ValueError(f"`model` must be a Hugging Face name or folder. Received: {model!r:.80}")
    if os.path.isfile(source := os.path.expanduser(model)):
        raise ValueError(
            f"{source} is a file. Give the folder that holds {_CONFIG} and {_WEIGHTS}. A .keras "
            "file opens with `keras.saving.load_model`."
        )
    hub.need_libraries("safetensors")
    # The small files come first, so that a model that we refuse is not downloaded.
    small = [_CONFIG, *tokenizer_files.FILES, *sentence_modules.FILES]
    folder = hub.model_folder(source, small, revision)
    config, family, options = _read_config(folder / _CONFIG)
    if classifier and (why := why_no_classifier(config)):
        raise ValueError(
            f"{source} is no classifier of texts: {why}. To train a new head on its encoder, call "
            "`TextClassifier.for_corpus(texts, labels, encoder=...)`."
        )
    tokenizer, ids = tokenizer_files.read_pretrained_tokenizer(folder), options["vocab_size"]
    if tokenizer.vocab_size > ids:
        sizes = f"its tokenizer has {tokenizer.vocab_size:,} ids, but its embedding only {ids:,}"
        raise ValueError(f"{folder}: {sizes}. Take all the files from one model.")
    if options.get("num_types", 0) <= tokenizer.second_type:
        tokenizer.second_type = 0
    large = [_WEIGHTS, _SHARDS, *sentence_modules.module_files(folder)]
    folder = hub.model_folder(source, [*small, *large], revision)
    found = _read_weights(folder, family)
    skipped = config.get("pad_token_id", 1) + 1 if family.skips_positions else 0
    options["max_length"] -= skipped
    encoder = PretrainedEncoder(tokenizer, **options, dtype=dtype)
    limit = tokenizer_files.read_settings(folder).get("model_max_length") or np.inf
    length = int(min(limit, encoder.max_length))
    try:
        weights = {name: family.weight(name, found) for name in named_weights(encoder)}
        weights["positions/table"] = weights["positions/table"][skipped:]
        assign_weights(encoder, weights)
        encoder.head = family.read_head(config, found, length) if head_name(config) else None
        if classifier and not (encoder.head and encoder.head.weights):
            raise KeyError(" or ".join(family.head[::2]))
    except (KeyError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        unfit = f"{folder}: the weights do not fit {_CONFIG} ({problem})"
        raise ValueError(f"{unfit}. Take all the files from one model.") from None
    encoder.sentences = sentence_modules.read_modules(folder, encoder.max_length, length)
    return encoder


def _read_config(path: Path) -> tuple[dict[str, Any], Family, dict[str, Any]]:
    """The config, its family, and the encoder's options."""
    if not path.is_file():
        cure = "Give a Hugging Face model's name, or a folder that `save_pretrained` wrote."
        raise FileNotFoundError(f"{path.parent}: there is no {_CONFIG}. {cure}")
    config = {**_DEFAULTS, **hub.read_json(path)}

    def one_of(key: str, wanted: Any, default: Any = None) -> Any:
        if (value := config.get(key) or default) not in list(wanted):
            raise ValueError(
                f"{path}: {key} is {value!r:.200}, which cannot be loaded. Take a model whose "
                f"{key} is {' or '.join(map(repr, wanted))}."
            )
        return value

    family = FAMILIES[one_of("model_type", FAMILIES)]
    if config.get("auto_map"):
        raise ValueError(
            f"{path}: auto_map says that this model has code of its own, which is never run here. "
            "Take a model that needs no `trust_remote_code`."
        )
    for key, value in _REQUIRED.items():
        one_of(key, [value], value)
    keys = family.options()
    if lacking := [x for ours, x in keys.items() if x not in config and ours not in _OPTIONAL]:
        raise hub.damaged(path, f"it lacks {lacking[0]!r}")
    options = {ours: config[key] for ours, key in keys.items() if key in config}
    options["activation"] = _ACTIVATIONS[one_of(keys["activation"], _ACTIVATIONS, "gelu")]
    return config, family, options


def _read_weights(folder: Path, family: Family) -> dict[str, np.ndarray]:
    if not (paths := [*folder.glob(_WEIGHTS)] or sorted(folder.glob(_SHARDS))):
        raise FileNotFoundError(
            f"{folder}: there is no {_WEIGHTS}. Only safetensors are read, since a pickle can run "
            "code. If you trust the model, convert it with `save_pretrained` in `transformers`."
        )
    # The first BERTs have TensorFlow's names for the weights of a norm.
    return {
        name.replace(".gamma", ".weight").replace(".beta", ".bias").removeprefix(family.prefix): x
        for path in paths
        for name, x in hub.read_tensors(path).items()
    }
