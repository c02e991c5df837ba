"""Pretrained word vectors: a text file, or the embedding of a Hugging Face model."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from keras_attn.data import hugging_face
from keras_attn.data.reading.files import excerpt, find_encoding, open_bytes, refusal, some, warn

# Only spaces and tabs part the fields: published files have words that are other kinds of space.
_FIELD = re.compile(r"[^ \t]+")
_is_number = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|-?inf", re.IGNORECASE).fullmatch
_FORM = "Each line must be a word and its numbers, not binary. Unpack it if it is an archive."
_TOKENIZER, _WEIGHTS, _INDEX = "tokenizer.json", "model.safetensors", "model.safetensors.index.json"
# What BERT, GPT-2, Llama, T5, GPT-NeoX, ModernBERT and the static models call the matrix.
_MATRIX = re.compile(
    r"(^|\.)(word_embeddings|wte|embed_tokens|shared|embed_in|tok_embeddings)\.weight$"
    r"|^(embeddings|embedding\.weight)$"
)


def read_vector_file(path: Path, wanted: Callable[[str, int], bool]) -> dict[str, np.ndarray]:
    """Return the vector of each word for which `wanted(word, rank)` holds, in the file's order.

    Only those lines are parsed, so a GloVe or fastText file of gigabytes takes little memory.
    """
    vectors, damaged = dict[str, np.ndarray](), []
    promised, width, count, foreign = 0, 0, 0, 0
    for number, line in _lines(path):
        if not (count or width) and re.fullmatch(r"[ \t]*[0-9]+[ \t]+[0-9]+", line):
            promised, width = map(int, line.split())
            continue
        word, width = next(_FIELD.finditer(line))[0], width or len(_FIELD.findall(line)) - 1
        if "\ufffd" in word:
            damaged.append(number)
        elif word not in vectors and wanted(word, count):
            vectors |= _entry(path, number, line, width)
        count, foreign = count + 1, foreign + (not word.isascii())
    if not count or (vectors and all(map(_is_number, vectors))):
        raise refusal(path, None, f"there are no {'words' if count else 'vectors'} in it. {_FORM}")
    if len(damaged) > foreign / 2:
        raise refusal(path, damaged[0], f"this is not UTF-8. Save it as UTF-8. {_FORM}")
    if damaged:  # word2vec cuts long words at a byte, even inside a character.
        warn(path, f"left out {len(damaged):,} words that are not UTF-8 (line {some(damaged)}).")
    if count < promised:
        problem = f"its first line promises {promised:,} words, but it has {count:,}."
        warn(path, f"{problem} Unless you shortened it, download it again.")
    return vectors


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_bytes(path) as file:
        encoding, _ = find_encoding(file.read(4), "utf-8")  # To detect one would load gigabytes.
        file.seek(0)
        with io.TextIOWrapper(file, encoding, "replace") as lines:
            texts = (line.replace("\0", "").rstrip(" \t\n\x1a") for line in lines)
            yield from ((number, text) for number, text in enumerate(texts, start=1) if text)


def _entry(path: Path, number: int, line: str, width: int) -> dict[str, np.ndarray]:
    """A line's word and vector; or none if the word is or holds a space, as a few of GloVe's do."""
    word, *numbers = filter(None, line.replace("\t", " ").split(" "))
    is_space = len(numbers) == width - 1 and line[0] == " " and _is_number(word)
    if is_space or (len(numbers) > width and not _is_number(numbers[-width - 1])):
        return {}
    if not width or len(numbers) != width:
        expected = f", where {width:,} were expected" if width else ""
        problem = f"{excerpt(word)} has {len(numbers):,} numbers{expected}."
        raise refusal(path, number, f"{problem} {_FORM}")
    try:
        vector = np.array(numbers, "float32")
    except ValueError:
        wrong = next(x for x in numbers if not _is_number(x))
        raise refusal(path, number, f"{excerpt(wrong)} is not a number. {_FORM}") from None
    if not np.isfinite(vector).all():
        raise refusal(path, number, f"{excerpt(word)} has NaN or infinity. Delete this line.")
    return {word: vector}


def read_embedding(model: str | Path) -> dict[str, np.ndarray]:
    """Return the vector of each piece of a model, given by its name or as a folder.

    A piece that starts a word starts with a space. Markers and parts of characters are left out.
    """
    hugging_face.need_libraries("safetensors", "tokenizers")
    folder = hugging_face.model_folder(model, [_TOKENIZER, _WEIGHTS, _INDEX])
    pieces, path = _pieces(_existing(folder / _TOKENIZER)), folder / _WEIGHTS
    if not path.exists() and (folder / _INDEX).exists():
        shards = hugging_face.read_json(folder / _INDEX).get("weight_map", {})
        shard = shards[_matrix_name(folder / _INDEX, shards)]
        path = hugging_face.model_folder(model, [shard]) / shard
    tensors = hugging_face.read_tensors(_existing(path), lambda names: [_matrix_name(path, names)])
    (matrix,) = tensors.values()
    if matrix.ndim != 2 or max(pieces) >= len(matrix):
        problem = f"its tokenizer has {max(pieces) + 1:,} ids, but its embedding is {matrix.shape}."
        raise ValueError(f"{model}: {problem} Take both files from one model.")
    return {piece: matrix[number] for number, piece in sorted(pieces.items())}


def _existing(path: Path) -> Path:
    if not path.is_file():
        cure = f"Give a Hugging Face model with {_TOKENIZER} and {_WEIGHTS}, or a file of vectors."
        raise FileNotFoundError(f"{path.parent}: this folder has no {path.name}. {cure}")
    return path


def _pieces(path: Path) -> dict[int, str]:
    tokenizer = hugging_face.read_tokenizer(path)
    markers = {token["id"] for token in hugging_face.read_json(path)["added_tokens"]}
    ids = {token: n for token, n in tokenizer.get_vocab().items() if n not in markers}
    # Decoders drop the space before the first token, so a plain one goes first.
    first = ids[max(ids, key=lambda token: token.isascii() and token.isalpha())]
    start = len(tokenizer.decode([first]))
    whole = (n for token, n in ids.items() if not re.fullmatch("<0x[0-9A-F]{2}>", token))
    pieces = {number: tokenizer.decode([first, number])[start:] for number in whole}
    if not any(piece.startswith(" ") for piece in pieces.values()):
        raise ValueError(f"{path}: no token is marked as the start of a word. Take another model.")
    return {number: piece for number, piece in pieces.items() if "\ufffd" not in piece}


def _matrix_name(path: Path, names: Iterable[str]) -> str:
    if found := list(filter(_MATRIX.search, names)):
        return min(found, key=len)
    raise ValueError(f"{path}: no weight has the name of a token embedding. Take a model of text.")
