"""Joining a tokenizer's pieces into the words that a reader sees."""

import codecs
import itertools
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff00-\uffef\U00020000-\U0003ffff]"
)
"""A character of a script that is written without spaces."""

_SPECIAL = re.compile(
    r"\[(CLS|SEP|PAD|BOS|EOS|START|END)]|<(/?s|pad|bos|eos|start|end)>|<\|\w+\|>", re.I
)
_JOINER = "\u200d"


class Word(NamedTuple):
    """A word, the number of pieces that spell it, and whether a space stands before it.

    A `marked` word is underlined, as an aspect's are.
    """

    text: str
    pieces: int
    spaced: bool
    marked: bool = False

    @property
    def is_special(self) -> bool:
        """Whether it is spelt as a marker is, such as `[CLS]` or `</s>`."""
        return bool(_SPECIAL.fullmatch(self.text))

    @property
    def label(self) -> str:
        """A line break is a token to many tokenizers, and would be drawn as a blank."""
        return self.text.replace("\n", "↵")


def join_pieces(tokenizer: Any, ids: Iterable[int], original: str = "") -> list[Word]:
    """The words that unpadded `ids` spell, by the tokenizer's `spell`. Each id belongs to one.

    Punctuation at either end of a word is a word of its own, and so is each piece of a script
    without spaces. Case and spacing are those of `original`, where it holds the word.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")  # A cut may fall inside a character.
    pieces = [decoder.decode(tokenizer.spell(number)) for number in ids]
    words = [_merged(part) for run in _runs(_units(pieces)) for part in _without_punctuation(run)]
    return _as_written(words, original) or [Word("", len(pieces), False)] * bool(pieces)


def as_words(tokens: Iterable[str]) -> list[Word]:
    """A caller's own tokens."""
    return [Word(token, pieces=1, spaced=True) for token in tokens]


def sum_by_word(weights: np.ndarray, words: list[Word]) -> np.ndarray:
    """`(..., pieces)` to `(..., words)`."""
    if len(words) == weights.shape[-1]:
        return weights
    return np.add.reduceat(weights, first_pieces(words), axis=-1)


def word_matrix(weights: np.ndarray, queries: list[Word], keys: list[Word]) -> np.ndarray:
    """`(..., pieces, pieces)` to words: keys are summed, and queries averaged to keep that sum."""
    by_query = sum_by_word(sum_by_word(weights, keys).swapaxes(-1, -2), queries)
    return (by_query / np.array([word.pieces for word in queries], "float32")).swapaxes(-1, -2)


def first_pieces(words: list[Word]) -> np.ndarray:
    """The index of each word's first piece."""
    return np.cumsum([0, *(word.pieces for word in words)])[:-1]


def as_text(words: Iterable[Word]) -> str:
    """The words as running text."""
    return "".join(" " * word.spaced + word.text for word in words).strip()


def _units(pieces: list[str]) -> list[Word]:
    """The pieces that show something. A space or a part of a character goes with the next one."""
    units: list[Word] = []
    text, count = "", 0
    for piece in pieces:
        text, count = text + piece, count + 1
        if text.strip():
            units.append(Word(text.strip(), count, text[0].isspace()))
            text, count = " " * text[-1].isspace(), 0
    if units:
        units[-1] = units[-1]._replace(pieces=units[-1].pieces + count)
    return units


def _runs(units: list[Word]) -> list[list[Word]]:
    """Break at spaces, and around each piece of a script that has none."""
    runs: list[list[Word]] = []
    for unit in units:
        if not runs or unit.spaced or _breaks(runs[-1][-1].text[-1], unit.text[0]):
            runs.append([])
        runs[-1].append(unit)
    return runs


def _breaks(before: str, after: str) -> bool:
    if unicodedata.category(after).startswith("M") or _JOINER in (before, after):
        return False  # The two are drawn as one sign.
    return bool(UNSPACED.search(before + after))


def _without_punctuation(run: list[Word]) -> list[list[Word]]:
    """Split off the punctuation at both ends, which leaves `don't` and `3.14` whole."""

    def is_punctuation(unit: Word) -> bool:
        return all(unicodedata.category(sign).startswith("P") for sign in unit.text)

    inner = [index for index, unit in enumerate(run) if not is_punctuation(unit)]
    bounds = [0, inner[0], inner[-1] + 1, len(run)] if inner else [0, len(run)]
    return [run[start:stop] for start, stop in itertools.pairwise(bounds) if start < stop]


def _merged(units: list[Word]) -> Word:
    text = "".join(unit.text for unit in units)
    return Word(text, sum(unit.pieces for unit in units), units[0].spaced)


def _as_written(words: list[Word], original: str) -> list[Word]:
    """Undo the tokenizer's loss of case and accents, and the spaces that it adds."""
    original = unicodedata.normalize("NFC", original.encode(errors="replace").decode())
    folded, position, written = _folded(original), 0, []
    for word in words:
        wanted = _folded(unicodedata.normalize("NFC", word.text))
        start = folded.find(wanted, position)
        if start >= 0:
            position = start + len(wanted)
            word = Word(
                original[start:position], word.pieces, original[start - 1 : start].isspace()
            )
        written.append(word)
    return written


def _folded(text: str) -> str:
    """`text` without case, accents or wide forms, at the same length."""
    return "".join(unicodedata.normalize("NFKD", sign)[0].casefold()[0] for sign in text)
