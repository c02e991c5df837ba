import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_attn.data import hugging_face as hub
from keras_attn.layers.weights.names import assign_weights, named_weights
from keras_attn.text.pretrained import sentence_modules, tokenizer_files
from keras_attn.text.pretrained.encoder import PretrainedEncoder

_CONFIG, _WEIGHTS, _SHARDS = "config.json", "model.safetensors", "model-*-of-*.safetensors"
# What a config may leave out. The rest has the encoder's own defaults, or is refused.
_DEFAULTS = {"type_vocab_size": 2, "max_position_embeddings": 512}
_OPTIONAL = ("activation", "epsilon", "dropout", "attention_dropout")
# Keys of a config that change what a model computes, each with the one value that we follow.
_REQUIRED = {"position_embedding_type": "absolute", "is_decoder": False}
_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"}
_ACTIVATIONS |= dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], "gelu_tanh")
# For each argument of `PretrainedEncoder`, its key in the config of a BERT and of a DistilBERT.
_OPTIONS = {
    "vocab_size": ("vocab_size", "vocab_size"),
    "width": ("hidden_size", "dim"),
    "num_layers": ("num_hidden_layers", "n_layers"),
    "num_heads": ("num_attention_heads", "n_heads"),
    "ff_dim": ("intermediate_size", "hidden_dim"),
    "max_length": ("max_position_embeddings", "max_position_embeddings"),
    "num_types": ("type_vocab_size", ""),
    "activation": ("hidden_act", "activation"),
    "epsilon": ("layer_norm_eps", ""),
    "dropout": ("hidden_dropout_prob", "dropout"),
    "attention_dropout": ("attention_probs_dropout_prob", "attention_dropout"),
}
# For each part of a block, its modules in BERT and DistilBERT. Several are joined side by side.
_PARTS = {
    "self_attention/qkv": (
        "attention.self.query attention.self.key attention.self.value",
        "attention.q_lin attention.k_lin attention.v_lin",
    ),
    "self_attention/output": ("attention.output.dense", "attention.out_lin"),
    "self_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "feed_forward/hidden": ("intermediate.dense", "ffn.lin1"),
    "feed_forward/output": ("output.dense", "ffn.lin2"),
    "feed_forward_norm": ("output.LayerNorm", "output_layer_norm"),
}
_TABLES = {"embedding": "word", "positions": "position", "types": "token_type"}


@dataclasses.dataclass(frozen=True, eq=False)
class Head:
    """Two dense layers on the first token's state. A head of another kind has only a name."""

    name: str  # The checkpoint's class in `transformers`.
    labels: list[str] = dataclasses.field(default_factory=list)
    multi_label: bool = False
    max_length: int = 0  # The most tokens that its tokenizer keeps.
    activation: str = ""  # That of the first layer.
    weights: tuple[np.ndarray, ...] = ()  # The kernel and the bias of each layer.


class Family(NamedTuple):
    column: int  # In the tables above.
    prefix: str  # What stands before every weight's name when the checkpoint also has a head.
    blocks: str
    head: tuple[str, str, str]  # Its two modules, and the activation between them.
    skips_positions: bool = False  # Positions count from just after the padding's id.

    def options(self) -> dict[str, str]:
        return {ours: keys[self.column] for ours, keys in _OPTIONS.items() if keys[self.column]}

    def weight(self, name: str, found: dict[str, np.ndarray]) -> np.ndarray:
        """The value of one of `named_weights`, such as "stack/block_0/self_norm/gamma"."""
        layer, *path = name.split("/", 2)
        kind = "weight" if name.endswith(("kernel", "gamma")) else "bias"
        if layer in _TABLES:
            return found[f"embeddings.{_TABLES[layer]}_embeddings.weight"]
        if layer == "norm":
            return found[f"embeddings.LayerNorm.{kind}"]
        part = next(x for x in _PARTS if path[1].startswith((f"{x}/", f"{x}_kernel", f"{x}_bias")))
        block, modules = path[0].replace("block_", self.blocks), _PARTS[part][self.column].split()
        # PyTorch's kernels are (outputs, inputs).
        return np.concatenate([found[f"{block}.{module}.{kind}"] for module in modules]).T

    def read_head(self, config: dict, found: dict[str, Any], max_length: int) -> Head:
        keys = [f"{module}.{kind}" for module in self.head[::2] for kind in ("weight", "bias")]
        if _why_no_classifier(config) or not found.keys() >= set(keys):
            return Head(_head_name(config))
        weights, names = tuple(found[x].T.astype("float32") for x in keys), config.get("id2label")
        labels = [str((names or {}).get(str(n), f"LABEL_{n}")) for n in range(len(weights[-1]))]
        several = len(labels) == 1 or config.get("problem_type") == "multi_label_classification"
        return Head(_head_name(config), labels, several, max_length, self.head[1], weights)


FAMILIES = {
    "bert": Family(0, "bert.", "encoder.layer.", ("pooler.dense", "tanh", "classifier")),
    "distilbert": Family(
        1, "distilbert.", "transformer.layer.", ("pre_classifier", "relu", "classifier")
    ),
    "xlm-roberta": Family(
        0, "roberta.", "encoder.layer.", ("classifier.dense", "tanh", "classifier.out_proj"), True
    ),
}


def load_pretrained(
    model: str | os.PathLike[str], *, dtype: Any = None, revision: str | None = None
) -> PretrainedEncoder:
    """A BERT, DistilBERT or XLM-RoBERTa encoder from Hugging Face, with its tokenizer.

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
    if classifier and (why := _why_no_classifier(config)):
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
        encoder.head = family.read_head(config, found, length) if _head_name(config) else None
        if classifier and not (encoder.head and encoder.head.weights):
            raise KeyError(" or ".join(family.head[::2]))
    except (KeyError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        unfit = f"{folder}: the weights do not fit {_CONFIG} ({problem})"
        raise ValueError(f"{unfit}. Take all the files from one model.") from None
    encoder.sentences = sentence_modules.read_modules(folder, encoder.max_length, length)
    return encoder


def _read_config(path: Path) -> tuple[dict[str, Any], Family, dict[str, Any]]:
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


def _head_name(config: dict[str, Any]) -> str:
    """The checkpoint's class, or "" if that has no head for a task."""
    name = (config.get("architectures") or [""])[0]
    return "" if name.endswith(("Model", "ForMaskedLM", "ForPreTraining")) else name


def _why_no_classifier(config: dict[str, Any]) -> str:
    if not (name := _head_name(config)):
        return "it has no head for a task"
    if not name.endswith("ForSequenceClassification"):
        return f"its head is that of a {name}, and only ForSequenceClassification is supported"
    if config.get("problem_type") == "regression" and len(config.get("id2label", "..")) > 1:
        return "its head is for the regression of several numbers"
    return ""
