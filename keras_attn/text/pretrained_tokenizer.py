import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from keras import ops

from keras_attn.text.framing import Frame, columns, warn_of_cuts
from keras_attn.text.graphs import tf, tf_text
from keras_attn.text.inputs import as_texts
from keras_attn.text.tokenizer import PAD, GraphTokenizer, as_tensor


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class PretrainedTokenizer(GraphTokenizer):
    """Text to the ids that an encoder was trained on. `load_pretrained` makes one."""

    vocabulary: list[str]
    markers: list[str]  # The pieces that spell no text, such as "[CLS]" and the two below.
    padding: str
    unknown: str
    opening: list[str]  # The markers before, between and after the texts of a row.
    between: list[str]
    closing: list[str]
    second_type: int = 0  # The token type of the second text of a pair.

    def __post_init__(self) -> None:
        self.vocab_size, self.pad_id = len(self.vocabulary), self.vocabulary.index(self.padding)
        parts = (self.opening, self.between, self.closing)
        self.frame = Frame(*(tuple(map(self.vocabulary.index, part)) for part in parts))
        self.max_length: Any = None  # Its encoder sets it.
        # Written in a text, these must neither pad nor end it, so they get ids of their own.
        self._disguises = {self.vocab_size: self.pad_id, self.vocab_size + 1: self.frame.between[0]}

    def encode(self, texts: Any, *, max_length: int | None = None, pad: bool = False) -> list[Any]:
        """The ids of each text or `(first, second)` pair, with its markers.

        Args:
            max_length: The most ids in a row. By default the encoder's limit, with a warning.
            pad: Fill each row with `pad_id` to the length of the longest.
        """
        ids, lengths = self.framed(as_tensor(as_texts(texts)), max_length)
        if self.max_length and not max_length:
            warn_of_cuts(lengths, self.max_length)
        return ids.to_tensor(self.pad_id).numpy().tolist() if pad else ids.to_list()

    def framed(self, text: Any, max_length: int | None) -> tuple[Any, Any]:
        """Strings or `(batch, 2)` pairs to ragged ids with markers, and the uncut lengths."""
        texts = [self.marked_ids(column) for column in columns(text)]
        if max_length is not None:
            self.frame.check_room(max_length, len(texts))
            self.check_positions(max_length)
        return self.frame.around(texts, max_length or self.max_length)

    def check_positions(self, max_length: int) -> None:
        if self.max_length and max_length > self.max_length:
            limit = f"This encoder has {self.max_length} positions"
            raise ValueError(f"{limit}, so `max_length` can be no more. Received: {max_length=}")

    def token_types(self, ids: Any) -> Any:
        """For a padded batch of pairs, what an encoder takes as `token_types`."""
        return ops.cast(self.frame.in_second(ids), "int32") * self.second_type

    def plain_ids(self, text: Any) -> Any:
        """`(batch,)` strings to ragged ids with no markers. A typed "[SEP]" is only text here."""
        raise NotImplementedError

    def marked_ids(self, text: Any, disguised: bool = False) -> Any:
        """`plain_ids`, but as in `transformers`, a marker that is written in a text gets its id."""
        own = {number: other for other, number in self._disguises.items()} if disguised else {}
        numbers = {marker: self.vocabulary.index(marker) for marker in self.markers}
        return split_out(text, {x: own.get(n, n) for x, n in numbers.items()}, self.plain_ids)

    def undisguised(self, ids: Any) -> Any:
        for other, number in self._disguises.items():
            ids = ops.where(ids == other, number, ids)
        return ids

    def spell(self, number: int) -> bytes:
        """The text of an id, after a space if it starts a word."""
        piece = self.vocabulary[self._disguises.get(number, number)]
        return (f" {piece} " if piece in self.markers else self._spell(piece)).encode()

    def names(self, ids: Any) -> Any:
        return tf.gather(tf.constant(self.vocabulary), self.undisguised(ids))

    def with_zero_padding(self) -> Self:
        """This tokenizer, with its padding traded for id 0, as the text models need."""
        if self.pad_id == PAD:
            return self
        order = np.asarray(self.traded(np.arange(self.vocab_size))).tolist()
        by_id = {key: x for key, x in vars(self).items() if key in ("vocabulary", "scores")}
        reordered: Any = {key: [x[number] for number in order] for key, x in by_id.items()}
        other = dataclasses.replace(self, **reordered)
        other.max_length = self.max_length
        return other

    def traded(self, ids: Any) -> Any:
        """From this tokenizer's ids to those of `with_zero_padding`, or back."""
        if self.pad_id == PAD:
            return ids
        ids = ops.cast(ids, "int32")
        return ops.where(ids == PAD, self.pad_id, ops.where(ids == self.pad_id, PAD, ids))

    def get_config(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        # A checkpoint resumes only with the config that it was saved with.
        fields = {key: x for key, x in fields.items() if x or key != "added_words"}
        # One string, since Keras would take seconds to walk a long list.
        return {"json": json.dumps(fields, ensure_ascii=False, separators=(",", ":"))}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**json.loads(config["json"]))

    def _spell(self, piece: str) -> str:
        return piece.replace("▁", " ")


def by_word(text: Any, split: Callable) -> Any:
    """Ragged ids of `(batch,)` strings, from `split` of the words between their spaces."""
    words = tf.strings.split(text)
    pieces = split(words.values)
    splits = tf.gather(pieces.row_splits, words.row_splits)
    return tf.RaggedTensor.from_row_splits(pieces.values, splits, validate=False)


def split_out(text: Any, numbers: dict[str, int], rest: Callable) -> Any:
    """Ragged ids of `(batch,)` strings: `numbers` wherever their keys stand, and `rest` between."""
    pattern = "|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))
    text = tf.strings.regex_replace(text, r"\x00", "\x01")  # `regex_split` would stop there.
    parts = tf_text.regex_split(text, pattern, pattern)
    matches = parts.values[:, None] == tf.constant(list(numbers))
    found = tf.ragged.boolean_mask(tf.broadcast_to([*numbers.values()], tf.shape(matches)), matches)
    others = rest(tf.where(tf.reduce_any(matches, axis=1), "", parts.values))
    return parts.with_values(tf.concat([found, others], axis=1)).merge_dims(1, 2)
