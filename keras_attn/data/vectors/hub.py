"""The embedding matrix of a Hugging Face model, read without the model's own framework."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

_TOKENIZER, _WEIGHTS = "tokenizer.json", "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"
# What BERT, GPT-2, Llama, T5, GPT-NeoX, ModernBERT and the static models call the matrix.
_MATRIX = re.compile(
    r"(^|\.)(word_embeddings|wte|embed_tokens|shared|embed_in|tok_embeddings)\.weight$"
    r"|^(embeddings|embedding\.weight)$"
)
_BYTE = re.compile("<0x[0-9A-F]{2}>")


def read_embedding(model: str | Path) -> dict[str, np.ndarray]:
    """Return the vector of each piece of a model, given by its name or as a folder.

    A piece that starts a word starts with a space. Markers and parts of characters are left out.
    """
    try:
        import huggingface_hub  # noqa: F401
        import safetensors  # noqa: F401
        import tokenizers  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"Reading a Hugging Face model needs {error.name}: pip install 'keras-attn[pretrained]'"
        ) from error

    pieces = _pieces(_file(model, _TOKENIZER))
    matrix = _matrix(model)
    if matrix.ndim != 2 or max(pieces) >= len(matrix):
        raise ValueError(
            f"{model}: its tokenizer has {max(pieces) + 1:,} ids, but its embedding has the shape "
            f"{matrix.shape}. Take both files from one model."
        )
    return {piece: matrix[number] for number, piece in sorted(pieces.items())}


def _file(model: str | Path, *names: str) -> Path:
    """The first of these files that the model has."""
    from huggingface_hub import errors, hf_hub_download

    cause = None
    for name in names:
        if isinstance(model, Path):
            if (model / name).is_file():
                return model / name
            continue
        try:
            return Path(hf_hub_download(model, name))
        except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
            cause = error
    if cause is None:
        raise FileNotFoundError(
            f"{model}: this folder has no {names[0]}. Give the folder of a Hugging Face model "
            f"with {_TOKENIZER} and {_WEIGHTS}, or a file of word vectors."
        )
    raise OSError(
        f"{model}: there is no such file or folder, and Hugging Face gave no {names[0]} for a "
        f"model of this name. Check the name and the network. ({' '.join(str(cause).split())})"
    ) from cause


def _pieces(path: Path) -> dict[int, str]:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise _damaged(path, error) from None
    markers = tokenizer.get_added_tokens_decoder()

    def spell(token: str) -> str:
        # Decoders drop the space before the first token, so another goes first.
        return tokenizer.decoder.decode(["a", token])[1:] if tokenizer.decoder else f" {token}"

    pieces = {
        number: spell(token)
        for token, number in tokenizer.get_vocab().items()
        if number not in markers and not _BYTE.fullmatch(token)
    }
    if not any(piece.startswith(" ") for piece in pieces.values()):
        raise ValueError(f"{path}: no token is marked as the start of a word. Take another model.")
    return {number: piece for number, piece in pieces.items() if "\ufffd" not in piece}


def _matrix(model: str | Path) -> np.ndarray:
    import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
    from safetensors import SafetensorError, safe_open

    path = _file(model, _WEIGHTS, _INDEX)
    try:
        if path.name == _INDEX:
            shards = json.loads(path.read_bytes())["weight_map"]
            path = _file(model, shards[_matrix_name(path, shards)])
        with safe_open(path, "numpy") as weights:
            return weights.get_tensor(_matrix_name(path, weights.keys()))
    except (SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise _damaged(path, error) from None


def _matrix_name(path: Path, names: Any) -> str:
    if found := list(filter(_MATRIX.search, names)):
        return min(found, key=len)
    raise ValueError(f"{path}: no weight has the name of a token embedding. Take a model of text.")


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path}: this file is damaged ({error}). Download it again.")
