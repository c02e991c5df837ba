"""Naming the steps of an input, and joining a tokenizer's pieces into the words that one reads."""

import codecs
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff00-\uffef\U00020000-\U0003ffff]"
)
"""A character of a script that is written without spaces."""

_JOINER = "\u200d"


class Word(NamedTuple):
    """A word, the number of pieces that spell it, and whether a space stands before it."""

    text: str
    pieces: int = 1
    spaced: bool = True
    marked: bool = False  # Underlined, as an aspect's words are.

    @property
    def label(self) -> str:
        """A line break is a token to many tokenizers, and would be drawn as a blank."""
        return self.text.replace("\n", "↵")


PADDING = Word("<pad>")  # Told by identity from a token of the caller's that is spelt the same.


class Steps(NamedTuple):
    """The steps shown on one axis: their places in the batch, and their words or numbers."""

    places: np.ndarray
    words: list[Word]
    named: bool

    @classmethod
    def of(cls, shown: np.ndarray, names: list[list[Word]] | None, row: int) -> Self:
        places, words = np.flatnonzero(shown), list[Word]()
        for name in (names[row][x] if names else Word(str(x)) for x in places):
            if name.pieces or not words:
                words.append(name if name.pieces == 1 else name._replace(pieces=1))
            else:
                words[-1] = words[-1]._replace(pieces=words[-1].pieces + 1)
        return cls(places, words, bool(names))

    def labels(self, noun: str = "") -> list[str]:
        return [x.text if self.named else f"{noun} {x.text}".lstrip() for x in self.words]


def placed(tokens: Any, real: np.ndarray, others: Iterable[np.ndarray] = ()) -> Any:
    """A name for each step of each row of the mask `real`, or None if the tokens do not fit.

    A row's words name all its steps, or its real ones. Where a layer has lost the mask, one of the
    `others` may tell which those are. A word of several pieces is followed by words of none.
    """
    masks, found = [np.ones_like(real), real, *(x for x in others if x.shape == real.shape)], []
    for row, words in enumerate(tokens or ()):
        names = [x for word in words for x in (word, *[Word("", 0)] * (word.pieces - 1))]
        if (mask := next((x[row] for x in masks if x[row].sum() == len(names)), None)) is None:
            return None
        names.reverse()
        found.append([names.pop() if is_named else PADDING for is_named in mask])
    return found or None


def token_rows(argument: str, tokens: Any) -> list[list[Word]] | None:
    """A caller's tokens. A document's may come in a list for each sentence."""
    rows = [] if tokens is None else _as_strings(tokens)
    if isinstance(rows, str) or any(isinstance(row, str) for row in rows):
        raise ValueError(
            f"`{argument}` must hold a list of tokens for each row of the batch. For one row, "
            f"pass `[{argument}]`, and split a text into its tokens. Received: {tokens!r:.80}"
        )
    return None if tokens is None else [list(map(Word, keras.tree.flatten(row))) for row in rows]


def spelt(speller: Any, ids: np.ndarray) -> list[list[Word]]:
    if hasattr(speller, "spell"):
        return [join_pieces(speller, x[x != getattr(speller, "pad_id", 0)].tolist()) for x in ids]
    vocabulary = as_names(speller.get_vocabulary())
    return [[Word(vocabulary[n]) for n in row.flat if vocabulary[n]] for row in ids]


def as_names(values: Any) -> list[str]:
    """Titles, labels or the names of channels, from any container or a lone string."""
    return keras.tree.flatten(_as_strings(values))


def _as_strings(x: Any) -> Any:
    x = ops.convert_to_numpy(x) if ops.is_tensor(x) else x
    if isinstance(x, bytes):
        return x.decode(errors="replace")
    if isinstance(x, str) or not hasattr(x, "__iter__") or getattr(x, "ndim", 1) == 0:
        return str(x)
    return [_as_strings(item) for item in x]


def join_pieces(tokenizer: Any, ids: Iterable[int], original: str = "") -> list[Word]:
    """The words that unpadded `ids` spell, by the tokenizer's `spell`. Each id belongs to one.

    Punctuation at either end of a word is a word of its own, and so is each piece of a script
    without spaces. Case and spacing are those of `original`, where it holds the word.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")  # A cut may fall inside a character.
    pieces = [decoder.decode(tokenizer.spell(number)) for number in ids]
    units = _units(pieces)
    cuts = [n for n in range(1, len(units)) if _breaks(units[n - 1], units[n])]
    words = [word for run in _parts(units, cuts) for word in _words_of(run)]
    return _as_written(words, original) or [Word("", len(pieces), False)] * bool(pieces)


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
    return np.cumsum([0, *(word.pieces for word in words)])[:-1]


def as_text(words: Iterable[Word]) -> str:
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


def _breaks(before: Word, after: Word) -> bool:
    """At a space, and around each piece of a script that has none; but not inside one sign."""
    signs = before.text[-1] + after.text[0]
    is_one = unicodedata.category(signs[1]).startswith("M") or _JOINER in signs
    return after.spaced or (not is_one and bool(UNSPACED.search(signs)))


def _words_of(run: list[Word]) -> Iterator[Word]:
    """Split off the punctuation at both ends, which leaves `don't` and `3.14` whole."""
    kinds = ({unicodedata.category(sign)[0] for sign in unit.text} for unit in run)
    inner = [index for index, kind in enumerate(kinds) if kind != {"P"}] or [0, len(run) - 1]
    for part in filter(None, _parts(run, [inner[0], inner[-1] + 1])):
        yield Word("".join(x.text for x in part), sum(x.pieces for x in part), part[0].spaced)


def _parts(units: list[Word], cuts: list[int]) -> Iterator[list[Word]]:
    return (units[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(units)]))


def _as_written(words: list[Word], original: str) -> list[Word]:
    """Undo the tokenizer's loss of case and accents, and the spaces that it adds."""
    original = unicodedata.normalize("NFC", original.encode(errors="replace").decode())
    folded, position, written = _folded(original), 0, []
    for word in words:
        wanted = _folded(unicodedata.normalize("NFC", word.text))
        if (start := folded.find(wanted, position)) >= 0:
            position, spaced = start + len(wanted), original[start - 1 : start].isspace()
            word = Word(original[start:position], word.pieces, spaced)
        written.append(word)
    return written


def _folded(text: str) -> str:
    """`text` without case, accents or wide forms, at the same length."""
    return "".join(unicodedata.normalize("NFKD", sign)[0].casefold()[0] for sign in text)
