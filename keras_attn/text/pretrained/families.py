"""What each family of Hugging Face encoders calls our options, our weights and its head."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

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
# For each part of a block, their modules. Several are joined side by side.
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
        if why_no_classifier(config) or not found.keys() >= set(keys):
            return Head(head_name(config))
        weights, names = tuple(found[x].T.astype("float32") for x in keys), config.get("id2label")
        labels = [str((names or {}).get(str(n), f"LABEL_{n}")) for n in range(len(weights[-1]))]
        several = len(labels) == 1 or config.get("problem_type") == "multi_label_classification"
        return Head(head_name(config), labels, several, max_length, self.head[1], weights)


FAMILIES = {
    "bert": Family(0, "bert.", "encoder.layer.", ("pooler.dense", "tanh", "classifier")),
    "distilbert": Family(
        1, "distilbert.", "transformer.layer.", ("pre_classifier", "relu", "classifier")
    ),
    "xlm-roberta": Family(
        0, "roberta.", "encoder.layer.", ("classifier.dense", "tanh", "classifier.out_proj"), True
    ),
}


def head_name(config: dict[str, Any]) -> str:
    """The checkpoint's class, or "" if that has no head for a task."""
    name = (config.get("architectures") or [""])[0]
    return "" if name.endswith(("Model", "ForMaskedLM", "ForPreTraining")) else name


def why_no_classifier(config: dict[str, Any]) -> str:
    if not (name := head_name(config)):
        return "it has no head for a task"
    if not name.endswith("ForSequenceClassification"):
        return f"its head is that of a {name}, and only ForSequenceClassification is supported"
    if config.get("problem_type") == "regression" and len(config.get("id2label", "..")) > 1:
        return "its head is for the regression of several numbers"
    return ""
