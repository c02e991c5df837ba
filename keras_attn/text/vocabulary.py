"""Pretrained vectors, and a tokenizer that knows their words. It is a `Tokenizer` as any other."""

import functools
import math
import os
import re
import tempfile
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_attn.data.vectors import read_embedding, read_vector_file
from keras_attn.explain.words import UNSPACED
from keras_attn.text.graphs import sentencepiece, sentencepiece_messages
from keras_attn.text.tokenizer import RESERVED, Tokenizer, trained_model, training_lines

VectorSource = str | os.PathLike[str] | Mapping[str, Any]

_COMMON_WORDS = 100_000  # Of a file, which lists the commonest first.
_LONGEST_PIECE = 64
_MODEL_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*(?<!\.txt|\.vec|\.bin|\.zip)(?<!\.gz)")


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    matrix: np.ndarray  # Each id's vector, centred and of length 1, or zeros if it has none.
    trained: int  # The ids that the training texts use are all below this.


def pretrained_vocabulary(texts: list[str], source: VectorSource) -> Vocabulary:
    """Join the pieces that have vectors with those that `texts` need besides."""
    lines = [" ".join(_spaced(line).split()) for line in training_lines(texts, lowercase=True)]
    vectors = _folded(_read(source, lines))
    own = [" ", *(f" {x}" if _is_sign(x) else x for x in sorted(set("".join(lines)) - {" "}))]
    # Subwords spell any word. Whole words leave gaps, for pieces learnt from the texts to fill.
    if not any(piece.isascii() and piece.isalpha() for piece in vectors):
        own += Tokenizer.train(lines).text_pieces()
    # The likeliest spelling wins: Zipf's law for the pieces with vectors, and the rest last.
    scores = {piece: -math.log(10 * rank) for rank, piece in enumerate(vectors, 1)}
    scores |= {piece: -20.0 for piece in own if piece not in scores}

    processor = sentencepiece.SentencePieceProcessor(model_proto=_unigram_model(scores))
    ids = {number for line in lines for number in processor.encode(line)}
    used = {piece for number, piece in enumerate(scores, RESERVED) if number in ids}
    if not any(piece in vectors and piece.strip().isalnum() for piece in used):
        raise ValueError(
            "`vectors` knows no word of the training texts. Take vectors of the texts' language."
        )
    scores = {piece: scores[piece] for piece in sorted(scores, key=lambda piece: piece not in used)}
    tokenizer = Tokenizer(_unigram_model(scores), lowercase=True)
    return Vocabulary(tokenizer, _matrix(list(scores), vectors), RESERVED + len(used))


def _read(source: VectorSource, lines: list[str]) -> dict[str, Any]:
    """Vectors by piece. A piece that starts a word starts with a space."""
    if isinstance(source, Mapping):
        return _checked_pieces(source)
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ValueError(
            "`vectors` must be a file of word vectors, the name or folder of a Hugging Face "
            f"model, or a dict from words to vectors. Received: {source!r:.60}"
        )
    if (path := Path(source).expanduser()).is_dir():
        return read_embedding(path)
    if isinstance(source, str) and _MODEL_NAME.fullmatch(source) and not path.exists():
        return read_embedding(source)
    words = {word for line in lines for word in line.split()}
    runs = (word for word in words if UNSPACED.match(word))
    words |= {run[i : i + n] for run in runs for i in range(len(run)) for n in range(1, 5)}
    found = read_vector_file(path, lambda word, rank: rank < _COMMON_WORDS or _fold(word) in words)
    return {f" {word}": vector for word, vector in found.items()}


def _checked_pieces(vectors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for word, vector in vectors.items():
        array = arrays[f" {word}"] = np.asarray(vector)
        is_row = array.ndim == 1 and array.shape == next(iter(arrays.values())).shape
        if not (isinstance(word, str) and is_row and array.size and array.dtype.kind in "fiu"):
            raise ValueError(
                "`vectors` must map strings to rows of numbers, all of one length. "
                f"Received: {word!r}, with {array.dtype} values of shape {array.shape}"
            )
    return arrays


def _folded(vectors: dict[str, Any]) -> dict[str, Any]:
    """The pieces as the tokenizer will meet them. Of several that become one, lower case wins."""
    folded: dict[str, Any] = {}
    exact: dict[str, Any] = {}
    for written, vector in vectors.items():
        word = _fold(written.removeprefix(" "))
        if (_is_sign(word) or _spaced(word).split() == [word]) and len(word) <= _LONGEST_PIECE:
            starts_word = _is_sign(word) or (written[0] == " " and not UNSPACED.match(word))
            folded.setdefault(piece := " " * starts_word + word, vector)
            if written.endswith(word):
                exact.setdefault(piece, vector)
    return folded | exact


def _fold(word: str) -> str:
    return unicodedata.normalize("NFC", word.lower())


def _is_sign(word: str) -> bool:
    return len(word) == 1 and _spaced(word) == f" {word} "


def _spaced(text: str) -> str:
    return text.translate(_spacing())


@functools.cache
def _spacing() -> dict[int, str]:
    """Makes each mark and symbol a word of its own, and every kind of space a plain one."""
    characters = list(map(chr, range(0x20000)))
    signs = {ord(sign): f" {sign} " for sign in characters if unicodedata.category(sign)[0] in "PS"}
    del signs[0xFFFD]  # SentencePiece's stand-in for bytes that are not text.
    return signs | dict.fromkeys(map(ord, ["\0", "▁", *filter(str.isspace, characters)]), " ")


def _matrix(pieces: list[str], vectors: dict[str, Any]) -> np.ndarray:
    rows = [row for row, piece in enumerate(pieces) if piece in vectors]
    known = np.array([vectors[pieces[row]] for row in rows], "float32")
    if not (finite := np.isfinite(known).all(axis=1)).all():
        wrong = pieces[rows[finite.argmin()]].strip()
        raise ValueError(f"`vectors` has NaN or infinity for {wrong!r}. Leave that word out.")
    known -= known.mean(axis=0)
    known /= np.maximum(np.linalg.norm(known, axis=1, keepdims=True), 1e-12)
    matrix = np.zeros((RESERVED + len(pieces), known.shape[1]), "float16")
    matrix[RESERVED:][rows] = known
    return matrix


def _unigram_model(scores: Mapping[str, float]) -> bytes:
    """A SentencePiece model of these pieces, in this order after the reserved ids."""
    spec = {"model_type": "UNIGRAM", "byte_fallback": True}
    model = sentencepiece_messages.ModelProto(trainer_spec=spec, normalizer_spec=_normalizer())
    for marker in ("<pad>", "<unk>", "<s>", "</s>"):
        model.pieces.add(piece=marker, type="UNKNOWN" if marker == "<unk>" else "CONTROL")
    for byte in range(256):
        model.pieces.add(piece=f"<0x{byte:02X}>", type="BYTE")
    for piece, score in scores.items():
        model.pieces.add(piece=piece.replace(" ", "▁"), score=score)
    return model.SerializeToString()


@functools.cache
def _normalizer() -> Any:
    """`_spaced` as SentencePiece's compiled rules, which before 0.2.2 only a trainer gives back."""
    changes = {code: text for code, text in _spacing().items() if chr(code) not in "\0 "}
    rules = (f"{code:X}\t{' '.join(f'{ord(x):X}' for x in to)}\n" for code, to in changes.items())
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rules.tsv")).write_text("".join(rules))
        trained = trained_model(["a"], model_type="char", normalization_rule_tsv=str(path))
    spec = sentencepiece_messages.ModelProto.FromString(trained).normalizer_spec
    spec.ClearField("normalization_rule_tsv")
    spec.add_dummy_prefix = spec.escape_whitespaces = spec.remove_extra_whitespaces = True
    return spec
