"""From an encoder's states to one vector, as a sentence-transformers checkpoint says."""

import base64
import dataclasses
from pathlib import Path

import keras
import numpy as np
from keras import ops

from keras_attn.data.hugging_face import damaged, read_json, read_tensors
from keras_attn.ops.tensors import Tensor

FILES = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
_WEIGHTS = "model.safetensors"
_ACTIVATIONS = {"Identity": "linear", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}
_POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens"]
# Each pooling's flag in older configs, in the order in which several are joined.
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclasses.dataclass(eq=False, repr=False)
class SentenceModules:
    """It is all config, so that an encoder has the same weights with it and without."""

    max_length: int
    prompt: str = ""
    lowercase: bool = False
    pooling: list[str] = dataclasses.field(default_factory=lambda: ["mean"])  # They are joined.
    # What follows: `{}` to normalise, or a dense layer with its float32 in base 64.
    steps: list[dict[str, str]] = dataclasses.field(default_factory=list)
    unsupported: str = ""  # What the checkpoint has that cannot be followed.

    def __call__(self, states: Tensor, mask: Tensor) -> Tensor:
        """Right-padded `(batch, steps, width)` states, which are zero at padding, to vectors."""
        states = ops.cast(states, "float32")
        counts = ops.sum(ops.cast(mask, "float32"), axis=1, keepdims=True)
        poolings = {
            "cls": lambda: states[:, 0],
            "max": lambda: ops.max(ops.where(mask[..., None], states, -np.inf), axis=1),
            "mean": lambda: ops.sum(states, axis=1) / counts,
            "mean_sqrt_len_tokens": lambda: ops.sum(states, axis=1) / ops.sqrt(counts),
        }
        x = ops.concatenate([poolings[name]() for name in self.pooling], axis=-1)
        for step in self.steps:
            if not step:
                x = x / ops.maximum(ops.sqrt(ops.sum(x * x, axis=-1, keepdims=True)), 1e-12)
                continue
            kernel, bias = (np.frombuffer(base64.b64decode(step[k]), "<f4") for k in ("w", "b"))
            x = ops.matmul(x, kernel.reshape(len(bias), -1).T) + bias
            x = keras.activations.get(step["activation"])(x)
        return x


def module_files(folder: Path) -> list[str]:
    paths = [x.get("path") for x in read_json(folder / FILES[0], []) if isinstance(x, dict)]
    return [f"{path}/{name}" for path in paths if path for name in ("config.json", _WEIGHTS)]


def read_modules(folder: Path, positions: int, usual_length: int) -> SentenceModules | None:
    """None if the checkpoint has none. `usual_length` is its tokenizer's limit."""
    if not (listed := read_json(folder / FILES[0], [])):
        return None
    options, general = (read_json(folder / name, {}) for name in FILES[1:])
    length = min(options.get("max_seq_length") or usual_length, positions)
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
    modules = SentenceModules(length, prompt, options.get("do_lower_case", False), pooling=[])
    try:
        problems = (_add(modules, x["type"].rpartition(".")[2], folder / x["path"]) for x in listed)
        modules.unsupported = next(filter(None, problems), "")
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(folder / FILES[0], error) from None
    if general.get("truncate_dim") or not modules.pooling:
        modules.unsupported = modules.unsupported or "a `truncate_dim`, or no pooling"
    return modules


def _add(modules: SentenceModules, kind: str, folder: Path) -> str:
    """Take in one module. Returns what cannot be followed in it, or ""."""
    if kind in ("Pooling", "Dense") and not (folder / "config.json").is_file():
        return f"no {folder.name}/config.json"
    if kind == "Pooling":
        config = read_json(folder / "config.json")
        flagged = [name for name, flag in _FLAGS.items() if config.get(f"pooling_mode_{flag}")]
        modules.pooling = keras.tree.flatten(config.get("pooling_mode") or flagged)
        if modules.prompt and not config.get("include_prompt", True):
            return "a prompt that its pooling leaves out"
        return next((f"the pooling {x}" for x in modules.pooling if x not in _POOLINGS), "")
    if kind == "Dense":
        activation = read_json(folder / "config.json")["activation_function"].rpartition(".")[2]
        if activation not in _ACTIVATIONS or not (folder / _WEIGHTS).is_file():
            return f"a Dense module with {activation}, or without {_WEIGHTS}"
        found = read_tensors(folder / _WEIGHTS)
        kernel = found["linear.weight"]
        arrays = {"w": kernel, "b": found.get("linear.bias", np.zeros(len(kernel)))}
        step = {k: base64.b64encode(x.astype("<f4").tobytes()).decode() for k, x in arrays.items()}
        modules.steps.append({**step, "activation": _ACTIVATIONS[activation]})
    elif kind == "Normalize":
        modules.steps.append({})
    elif kind not in ("Transformer", "Dropout"):
        return f"the module {kind}"
    return ""
