"""Pretrained vectors, and a tokenizer that knows every word they know.

The tokenizer is one more SentencePiece model, so it is saved, exported and explained as any other.
"""

import functools
import io
import math
import os
import re
import tempfile
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_attn.data.vectors.model_embeddings import read_embedding
from keras_attn.data.vectors.vector_files import read_vector_file
from keras_attn.explain.words import UNSPACED
from keras_attn.text.tokenizer import RESERVED, Tokenizer, text_pieces, training_lines

VectorSource = str | os.PathLike[str] | Mapping[str, Any]

_COMMON_WORDS = 100_000  # Of a file, which lists the commonest first.
_LONGEST_PIECE = 64
_MODEL_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*(?<!\.txt|\.vec|\.bin|\.zip)(?<!\.gz)")


class Vocabulary(NamedTuple):
    """A tokenizer and its ids' vectors.

    Attributes:
        matrix: `(ids, width)`, centred and of length 1. Zeros for an id that has no vector.
        trained: The ids that the training texts use are all below this.
    """

    tokenizer: Tokenizer
    matrix: np.ndarray
    trained: int


def pretrained_vocabulary(texts: list[str], source: VectorSource) -> Vocabulary:
    """Join the pieces that have vectors with those that `texts` need besides."""
    lines = [_spaced(line) for line in training_lines(texts, lowercase=True)]
    vectors = _folded(_read(source, lines))
    # Subwords spell any word. Whole words leave gaps, for pieces learnt from the texts to fill.
    has_subwords = any(piece.isascii() and piece.isalpha() for piece in vectors)
    own = _characters(lines) if has_subwords else _learnt_pieces(lines)
    # The likeliest spelling wins: Zipf's law for the pieces with vectors, and the rest last.
    scores = {piece: -math.log(10 * rank) for rank, piece in enumerate(vectors, 1)}
    scores |= {piece: -20.0 for piece in own if piece not in scores}

    used = _used_pieces(scores, lines)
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
        return _as_pieces(_checked(source))
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ValueError(
            "`vectors` must be a file of word vectors, the name or folder of a Hugging Face "
            f"model, or a dict from words to vectors. Received: {source!r:.60}"
        )
    path = Path(source).expanduser()
    if path.is_dir():
        return read_embedding(path)
    if isinstance(source, str) and _MODEL_NAME.fullmatch(source) and not path.exists():
        return read_embedding(source)

    words = {word for line in lines for word in line.split()}
    runs = (word for word in words if UNSPACED.match(word))
    words |= {run[i : i + n] for run in runs for i in range(len(run)) for n in range(1, 5)}
    return _as_pieces(
        read_vector_file(path, lambda word, rank: rank < _COMMON_WORDS or _fold(word) in words)
    )


def _checked(vectors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for word, vector in vectors.items():
        array = np.asarray(vector)
        first = next(iter(arrays.values()), array)
        is_row = array.ndim == 1 and array.size and array.dtype.kind in "fiu"
        if not (isinstance(word, str) and is_row and array.shape == first.shape):
            raise ValueError(
                "`vectors` must map strings to rows of numbers, all of one length. "
                f"Received: {word!r}, with {array.dtype} values of shape {array.shape}"
            )
        arrays[word] = array
    return arrays


def _as_pieces(words: Mapping[str, Any]) -> dict[str, Any]:
    return {f" {word}": vector for word, vector in words.items()}


def _folded(vectors: dict[str, Any]) -> dict[str, Any]:
    """The pieces as the tokenizer will meet them. Of several that become one, lower case wins."""
    folded: dict[str, Any] = {}
    exact = set()
    for written, vector in vectors.items():
        word = _fold(written.removeprefix(" "))
        is_sign = _is_sign(word)
        if not (is_sign or _spaced(word).split() == [word]) or len(word) > _LONGEST_PIECE:
            continue
        starts_word = is_sign or (written[0] == " " and not UNSPACED.match(word))
        piece = " " * starts_word + word
        is_exact = written.endswith(word)
        if piece not in folded or (is_exact and piece not in exact):
            folded[piece] = vector
        if is_exact:
            exact.add(piece)
    return folded


def _fold(word: str) -> str:
    return unicodedata.normalize("NFC", word.lower())


def _is_sign(word: str) -> bool:
    return len(word) == 1 and _spaced(word) == f" {word} "


@functools.cache
def _spacing() -> dict[int, str]:
    """Makes each mark and symbol a word of its own, and every kind of space a plain one."""
    characters = list(map(chr, range(0x20000)))
    signs = {ord(sign): f" {sign} " for sign in characters if unicodedata.category(sign)[0] in "PS"}
    del signs[0xFFFD]  # SentencePiece's stand-in for bytes that are not text.
    return signs | dict.fromkeys(map(ord, ["\0", "▁", *filter(str.isspace, characters)]), " ")


def _spaced(text: str) -> str:
    return text.translate(_spacing())


def _characters(lines: list[str]) -> list[str]:
    characters = sorted({character for line in lines for character in "".join(line.split())})
    return [" ", *(f" {sign}" if _is_sign(sign) else sign for sign in characters)]


def _learnt_pieces(lines: list[str]) -> list[str]:
    learnt = Tokenizer.train([" ".join(line.split()) for line in lines])
    return [*_characters(lines), *text_pieces(learnt)]


def _used_pieces(scores: dict[str, float], lines: list[str]) -> set[str]:
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_proto=_unigram_model(scores))
    pieces = list(scores)
    ids = {number for line in lines for number in processor.encode(" ".join(line.split()))}
    return {pieces[number - RESERVED] for number in ids if number >= RESERVED}


def _matrix(pieces: list[str], vectors: dict[str, Any]) -> np.ndarray:
    rows = [row for row, piece in enumerate(pieces) if piece in vectors]
    known = np.array([vectors[pieces[row]] for row in rows], "float32")
    if not np.isfinite(known).all():
        wrong = pieces[rows[np.isfinite(known).all(axis=1).argmin()]].strip()
        raise ValueError(f"`vectors` has NaN or infinity for {wrong!r}. Leave that word out.")
    known -= known.mean(axis=0)
    known /= np.maximum(np.linalg.norm(known, axis=1, keepdims=True), 1e-12)
    matrix = np.zeros((RESERVED + len(pieces), known.shape[1]), "float16")
    matrix[RESERVED:][rows] = known
    return matrix


def _unigram_model(scores: Mapping[str, float]) -> bytes:
    """A SentencePiece model of these pieces, in this order after the reserved ids."""
    from sentencepiece import sentencepiece_model_pb2

    messages: Any = sentencepiece_model_pb2  # Its classes are made when it is imported.
    model = messages.ModelProto.FromString(_normalizer())
    spec, kinds = model.trainer_spec, messages.ModelProto.SentencePiece
    spec.model_type, spec.byte_fallback = spec.UNIGRAM, True
    for marker in ("<pad>", "<unk>", "<s>", "</s>"):
        model.pieces.add(piece=marker, type=kinds.UNKNOWN if marker == "<unk>" else kinds.CONTROL)
    for byte in range(256):
        model.pieces.add(piece=f"<0x{byte:02X}>", type=kinds.BYTE)
    for piece, score in scores.items():
        model.pieces.add(piece=piece.replace(" ", "▁"), score=score)
    return model.SerializeToString()


@functools.cache
def _normalizer() -> bytes:
    """A SentencePiece model with no pieces, which does what `_spaced` does."""
    from sentencepiece import SentencePieceTrainer, sentencepiece_model_pb2

    def codes(text: str) -> str:
        return " ".join(f"{ord(character):X}" for character in text)

    changes = {code: text for code, text in _spacing().items() if chr(code) not in "\0 "}
    rules = "".join(f"{code:X}\t{codes(text)}\n" for code, text in changes.items())
    # Before 0.2.2, only a trainer gives the compiled rules back.
    trained = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rules.tsv")).write_text(rules)
        SentencePieceTrainer.train(
            sentence_iterator=iter(["a"]),
            model_writer=trained,
            model_type="char",
            normalization_rule_tsv=str(path),
            minloglevel=2,
        )
    messages: Any = sentencepiece_model_pb2
    spec = messages.ModelProto.FromString(trained.getvalue()).normalizer_spec
    spec.ClearField("normalization_rule_tsv")
    spec.add_dummy_prefix = spec.escape_whitespaces = spec.remove_extra_whitespaces = True
    return messages.ModelProto(normalizer_spec=spec).SerializeToString()
