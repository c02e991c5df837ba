"""The head that a checkpoint was fine-tuned with."""

import dataclasses
from typing import Any

import numpy as np

from keras_attn.text.pretrained.families import Family

_PRETRAINING = ("Model", "ForMaskedLM", "ForPreTraining")


@dataclasses.dataclass(frozen=True, eq=False)
class Head:
    """Two dense layers on the first token's state.

    Attributes:
        name: The checkpoint's class in `transformers`.
        labels: In the order of the logits. Empty for a head of another kind, which has only a name.
        multi_label: Each logit has a sigmoid of its own.
        max_length: The most tokens that its tokenizer keeps.
        activation: That of the first layer.
        weights: The kernel and the bias of each layer.
    """

    name: str
    labels: list[str] = dataclasses.field(default_factory=list)
    multi_label: bool = False
    max_length: int = 0
    activation: str = ""
    weights: tuple[np.ndarray, ...] = ()


def head_name(config: dict[str, Any]) -> str:
    """The checkpoint's class, or "" if that has no head for a task."""
    name = (config.get("architectures") or [""])[0]
    return "" if name.endswith(_PRETRAINING) else name


def refusal(config: dict[str, Any]) -> str:
    """Why the checkpoint is no classifier of texts, or "" if it is one."""
    if not (name := head_name(config)):
        return "it has no head for a task"
    if not name.endswith("ForSequenceClassification"):
        return f"its head is that of a {name}, and only ForSequenceClassification is supported"
    if config.get("problem_type") == "regression" and len(config.get("id2label", "..")) > 1:
        return "its head is for the regression of several numbers"
    return ""


def read_head(config: dict, family: Family, found: dict[str, Any], max_length: int) -> Head | None:
    """The head among a checkpoint's weights, if it has one."""
    if not (name := head_name(config)):
        return None
    first, activation, last = family.head
    keys = [f"{module}.{kind}" for module in (first, last) for kind in ("weight", "bias")]
    if refusal(config) or not found.keys() >= set(keys):
        return Head(name)
    weights = tuple(found[key].T.astype("float32") for key in keys)
    names = config.get("id2label", {})
    labels = [str(names.get(str(n), f"LABEL_{n}")) for n in range(len(weights[-1]))]
    several = len(labels) == 1 or config.get("problem_type") == "multi_label_classification"
    return Head(name, labels, several, max_length, activation, weights)
