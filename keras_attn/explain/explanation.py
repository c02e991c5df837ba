"""What an explanation holds, and how it is saved and plotted."""

import dataclasses
import importlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_attn.atomic_files import replacing
from keras_attn.explain.render import page
from keras_attn.explain.views import Card


class _Shown:
    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, and any folders that lead to it.

        A matrix of more than 300 steps a side is drawn in blocks, whose keys are summed and whose
        queries are averaged. Beyond 120, only some steps are labelled, and the deepest colour
        starts at the median of the rows' largest weights. A large stack is reduced to about 4 MB.
        """
        path = Path(path).expanduser()
        if path.is_dir():
            raise ValueError(f"`path` is a folder. Name a file, as in {path / 'attention.html'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(page.whole(self._cards()).encode())

    def plot(self, *, heads: bool = False) -> Any:
        """A matplotlib `Figure`. With `heads`, it also has each grid of layers and heads."""
        try:
            plots = importlib.import_module("keras_attn.explain.render.plots")
        except ImportError as error:
            raise ImportError(
                "`plot` needs matplotlib: `pip install 'keras-attn[examples]'`. `save_html` works "
                "without it."
            ) from error
        return plots.draw(self._cards(), heads)

    def _repr_html_(self) -> str:
        return page.framed(self._cards())

    def _cards(self) -> list[Card]:
        items: Any = self if isinstance(self, Sequence) else [self]
        return [item._card for item in items]


@dataclasses.dataclass(frozen=True, eq=False)
class Explanation(_Shown):
    """What a model made of one input, what decided that, and where it looked.

    Attributes:
        prediction, probability: The label, labels, number or translation; the likeliest label's.
        tokens, target_tokens: The words of the input, and of a translation. Punctuation at a word's
            ends is a token of its own, and so is each piece of a script without spaces.
        weights: The last layer's `([rows], [target tokens], tokens)`, with rows for hops or heads.
            In a document, each word's weight times its sentence's.
        scores: What decided, as drawn: for each word, for each step and channel of a series, or
            for each cell of an image. Of several inputs, the first.
        sentences, sentence_weights: A document's sentences, and their weights.
        layers: The weights of each layer by name, without padding.
    """

    prediction: Any
    tokens: list[str]
    weights: np.ndarray
    _card: Card = dataclasses.field(repr=False)
    probability: float | None = None
    scores: np.ndarray | None = None
    target_tokens: list[str] | None = None
    sentences: list[str] | None = None
    sentence_weights: np.ndarray | None = None
    layers: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)


class Explanations(_Shown, Sequence[Explanation]):
    """An `Explanation` for each input, in order. A slice is again `Explanations`."""

    def __init__(self, items: Iterable[Explanation]) -> None:
        self._items = list(items)

    @property
    def predictions(self) -> list[Any]:
        return [item.prediction for item in self]

    @property
    def tokens(self) -> list[list[str]]:
        return [item.tokens for item in self]

    @property
    def weights(self) -> list[np.ndarray]:
        return [item.weights for item in self]

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return Explanations(self._items[index]) if isinstance(index, slice) else self._items[index]

    def __repr__(self) -> str:
        return f"Explanations(predictions={self.predictions})"
