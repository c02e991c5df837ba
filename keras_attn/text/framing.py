"""The markers around a text or a pair of texts, and the cutting of texts that are too long."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_attn.text.graphs import tf


class Frame(NamedTuple):
    """The ids of a tokenizer's markers: `opening, first, closing`, or with `between, second`."""

    opening: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()

    def size(self, texts: int) -> int:
        return len(self.opening) + len(self.between) * (texts - 1) + len(self.closing)

    def check_room(self, max_length: int, texts: int) -> None:
        if max_length < (least := self.size(texts) + texts):
            raise ValueError(
                f"`max_length` counts the markers too, so it must be at least {least}. "
                f"Received: {max_length=}"
            )

    def around(self, texts: list[Any], max_length: int | None = None) -> tuple[Any, Any]:
        """Ragged ids of one text or two, joined and cut to `max_length`; and the uncut lengths."""
        lengths = sum(ids.row_lengths() for ids in texts) + self.size(len(texts))
        if max_length is not None:
            texts = _cut(texts, max_length - self.size(len(texts)))

        def markers(ids: tuple[int, ...]) -> list[Any]:
            return [tf.tile(tf.constant([ids]), [texts[0].nrows(), 1])] if ids else []

        second = [*markers(self.between), texts[1]] if len(texts) == 2 else []
        parts = [*markers(self.opening), texts[0], *second, *markers(self.closing)]
        return tf.concat(parts, axis=1) if parts[1:] else parts[0], lengths

    def is_marker(self, ids: Any) -> Any:
        markers = ops.convert_to_tensor([*self.opening, *self.between, *self.closing], "int32")
        return ops.any(ops.cast(ids, "int32")[..., None] == markers, axis=-1)

    def in_second(self, ids: Any) -> Any:
        """True after the marker that ends the first text of each row of dense ids."""
        ends = ops.cast(ops.equal(ids, self.between[0]), "int32")
        return ops.cumsum(ends, axis=-1) - ends > 0


def columns(text: Any) -> list[Any]:
    """The `(batch,)` strings of single texts, or both columns of `(batch, 2)` pairs."""
    return tf.unstack(text, 2, axis=1) if text.shape.rank == 2 else [text]


def warn_of_cuts(lengths: Any, limit: int, what: str = "texts", unit: str = "tokens") -> None:
    if count := int(np.sum(np.asarray(lengths) > limit)):
        warnings.warn(
            f"{count:,} of {len(lengths):,} {what} are cut to {limit:,} {unit}; the longest has "
            f"{np.max(lengths):,}. Split them, or take a model with a larger `max_length`.",
            stacklevel=3,
        )


def _cut(texts: list[Any], room: int) -> list[Any]:
    """As `transformers` cuts: 6 and 9 ids to 2 and 3. `RoundRobinTrimmer` would keep 3 and 2."""
    if len(texts) == 1:
        return [texts[0][:, :room]]
    first, second = (ids.row_lengths() for ids in texts)
    half = room // 2 + room % 2 * tf.cast(first > second, first.dtype)
    kept = tf.minimum(first, tf.maximum(room - second, half))
    return [_starts(texts[0], kept), _starts(texts[1], tf.minimum(second, room - kept))]


def _starts(ids: Any, counts: Any) -> Any:
    places = tf.ragged.range(ids.row_starts(), ids.row_starts() + counts)
    return places.with_values(tf.gather(ids.values, places.values))
