"""The files of a Hugging Face model, with any version of its libraries."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_attn.data.reading.files import need


def need_libraries(*libraries: str) -> None:
    for library in libraries:
        need(library, "pretrained", "Reading a Hugging Face model")


def model_folder(model: str | Path, files: list[str], revision: str | None = None) -> Path:
    """Return `model` if it is a folder, or else download those of `files` that it has."""
    if Path(model).is_dir():
        if revision is not None:
            raise ValueError(f"{model} is a folder, which has no revisions. Leave out `revision`.")
        return Path(model)
    need_libraries("huggingface_hub")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(model), revision=revision, allow_patterns=files))
    except Exception as error:  # Each HTTP library that it has used raises errors of its own.
        problem = "there is no such file or folder, and the download from Hugging Face failed"
        cure = "Check the name and any revision, the network and the space on disk, then try again."
        raise OSError(f"{model}: {problem} ({' '.join(str(error).split())}). {cure}") from error


def read_tokenizer(path: Path) -> Any:
    """Return the tokenizer in a `tokenizer.json`, ready to encode and decode."""
    from tokenizers import Tokenizer

    try:
        tokenizer: Any = Tokenizer.from_file(str(path))
        # From version 1, only a compiled tokenizer has those methods.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises nothing narrower.
        raise damaged(path, error) from None


def read_json(path: Path, default: Any = None) -> Any:
    """Return the object in one of a model's JSON files. With a `default`, it may be absent."""
    if default is not None and not path.is_file():
        return default
    try:
        return type({} if default is None else default)(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise damaged(path, error) from None


def read_tensors(path: Path, choose: Callable[[list[str]], list[str]] = list) -> dict[str, Any]:
    """Return the arrays in a safetensors file, or those whose names `choose` takes."""
    import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in choose(file.keys())}
    except SafetensorError as error:
        raise damaged(path, error) from None


def damaged(path: Path, error: Exception | str) -> ValueError:
    return ValueError(f"{path}: this file is damaged ({error}). Delete it and download it again.")
