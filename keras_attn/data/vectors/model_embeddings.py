"""The embedding matrix of a Hugging Face model, read without the model's own framework."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from keras_attn.data.hugging_face import (
    model_folder,
    need_libraries,
    read_json,
    read_tensors,
    read_tokenizer,
)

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
    need_libraries("huggingface_hub", "safetensors", "tokenizers")
    folder = model_folder(model, [_TOKENIZER, _WEIGHTS, _INDEX])
    pieces, matrix = _pieces(_existing(folder / _TOKENIZER)), _matrix(model, folder)
    if matrix.ndim != 2 or max(pieces) >= len(matrix):
        raise ValueError(
            f"{model}: its tokenizer has {max(pieces) + 1:,} ids, but its embedding has the shape "
            f"{matrix.shape}. Take both files from one model."
        )
    return {piece: matrix[number] for number, piece in sorted(pieces.items())}


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path.parent}: this folder has no {path.name}. Give a Hugging Face model with "
            f"{_TOKENIZER} and {_WEIGHTS}, or a file of word vectors."
        )
    return path


def _pieces(path: Path) -> dict[int, str]:
    tokenizer = read_tokenizer(path)
    markers = {token["id"] for token in read_json(path)["added_tokens"]}
    ids = {token: n for token, n in tokenizer.get_vocab().items() if n not in markers}
    # Decoders drop the space before the first token, so a plain one goes first.
    first = ids[max(ids, key=lambda token: token.isascii() and token.isalpha())]
    start = len(tokenizer.decode([first]))
    pieces = {
        number: tokenizer.decode([first, number])[start:]
        for token, number in ids.items()
        if not _BYTE.fullmatch(token)
    }
    if not any(piece.startswith(" ") for piece in pieces.values()):
        raise ValueError(f"{path}: no token is marked as the start of a word. Take another model.")
    return {number: piece for number, piece in pieces.items() if "\ufffd" not in piece}


def _matrix(model: str | Path, folder: Path) -> np.ndarray:
    path = folder / _WEIGHTS
    if not path.exists() and (folder / _INDEX).exists():
        shards = read_json(folder / _INDEX).get("weight_map", {})
        shard = shards[_matrix_name(folder / _INDEX, shards)]
        path = model_folder(model, [shard]) / shard
    (matrix,) = read_tensors(_existing(path), lambda names: [_matrix_name(path, names)]).values()
    return matrix


def _matrix_name(path: Path, names: Iterable[str]) -> str:
    if found := list(filter(_MATRIX.search, names)):
        return min(found, key=len)
    raise ValueError(f"{path}: no weight has the name of a token embedding. Take a model of text.")
