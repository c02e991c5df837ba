"""All that `explain` knows of a text model. Every array is batch-first."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from keras_attn.text.tokenizer import Tokenizer


class Spells(Protocol):
    """A tokenizer, ours or a pretrained one."""

    def spell(self, number: int) -> bytes:
        """The text of an id, after a space if it starts a word."""


class ClassifierMaps(NamedTuple):
    """The attention of a classifier.

    Attributes:
        tokens: The weight that the decision gives each token: the shape of the ids, with or
            without an axis of rows after the batch.
        row_name: What a row is, such as "hop".
        encoder: Each layer's `(batch, heads, steps, steps)` self-attention, from the first.
    """

    tokens: np.ndarray
    row_name: str = ""
    encoder: Sequence[np.ndarray] = ()


class TranslatorMaps(NamedTuple):
    """The attention of a translator: each layer's `(batch, heads, queries, keys)`, from the first.

    Attributes:
        alignment: From the target to the source.
        encoder, decoder: Self-attention in the source, and in the target so far.
    """

    alignment: Sequence[np.ndarray]
    encoder: Sequence[np.ndarray] = ()
    decoder: Sequence[np.ndarray] = ()


@runtime_checkable
class Classifies(Protocol):
    """A Keras model that gives each text a probability for each of its `labels`."""

    tokenizer: Any
    labels: list[str]
    takes_aspects: bool

    def encode(self, *columns: Any) -> tuple[Any, np.ndarray]:
        """From texts, and aspects if it takes them: ragged inputs, and each row's tokens."""

    def ids_and_aspect(self, inputs: Any) -> tuple[Any, Any]:
        """The ids among the inputs, and what is 1 at an aspect's tokens."""

    def text_tokens(self, ids: Any) -> Any:
        """True at the ids that spell the text itself: not at padding or a tokenizer's markers."""

    def answers(self, probabilities: np.ndarray) -> list[Any]:
        """The label of each row, or the list of its labels."""

    def embed(self, ids: Any, training: bool | None) -> Any:
        """The first half of a call."""

    def from_embedded(self, inputs: Any, embedded: Any, training: bool | None) -> Any:
        """The second half."""

    def attention_maps(self, found: dict[str, Any]) -> ClassifierMaps:
        """Sort what `attention_weights` finds in the model."""


class Translates(Protocol):
    """A Keras model whose call takes `(source ids, target ids so far)`."""

    tokenizer: Tokenizer

    def search(self, source: Any, *options: Any) -> Any:
        """Something whose `ids` are each row's best translation."""

    def attention_maps(self, found: dict[str, Any]) -> TranslatorMaps:
        """Sort what `attention_weights` finds in the model."""
