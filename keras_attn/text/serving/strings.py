"""Raw strings from a request, made safe and split inside the graph. No row can raise."""

from keras_attn.data.splits import ASPECT_MARK
from keras_attn.ops.tensors import Tensor

_CUT = b"\xff"  # Never part of valid UTF-8.
_NOT_A_WORD = r"[^\pL\pN_]"


def valid_start(text: Tensor, limit: int) -> Tensor:
    """The first `limit` bytes of each string, with U+FFFD for whatever is not UTF-8.

    A run of combining marks is cut to 30, the bound of Unicode's stream-safe text: normalisation
    sorts each run in quadratic time.
    """
    import tensorflow as tf

    text = tf.strings.unicode_transcode(tf.strings.substr(text, 0, limit), "UTF-8", "UTF-8")
    return tf.strings.regex_replace(text, r"(\pM{30})\pM+", r"\1")


def split_at_aspects(text: Tensor, aspect: Tensor) -> tuple[Tensor, Tensor]:
    """`data.aspects.split_at_aspect` for each row of valid UTF-8.

    Returns:
        `(batch, 3)` strings, and for each row whether the text holds its aspect or the mark.
        Where it does not, the aspect is put after the text.
    """
    import tensorflow as tf

    def split(row: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        pieces = tf.strings.split(row[0], ASPECT_MARK)
        parts = tf.cond(
            tf.size(pieces) > 1,
            lambda: _around_mark(pieces, row[1]),
            lambda: _around_mention(row[2], row[3]),
        )
        found = tf.size(parts) == 3
        return tf.cond(found, lambda: parts, lambda: tf.stack([row[0], row[1], ""])), found

    outputs = (tf.TensorSpec([3], tf.string), tf.TensorSpec([], tf.bool))
    rows = (text, aspect, _clean(text), _clean(aspect))
    return tf.map_fn(split, rows, fn_output_signature=outputs)


def _around_mark(pieces: Tensor, aspect: Tensor) -> Tensor:
    import tensorflow as tf

    return tf.stack([pieces[0], aspect, pieces[1] + tf.strings.reduce_join(aspect + pieces[2:])])


def _around_mention(text: Tensor, aspect: Tensor) -> Tensor:
    """The text in three parts, or in one if it lacks the aspect. A whole word comes first."""
    import tensorflow as tf

    literal = tf.strings.regex_replace(aspect, r"[[:punct:]]", r"\\\0")

    def cut(left: str, right: str) -> Tensor:
        pattern = tf.strings.join([f"(?i)({left})(", literal, f")({right})"])
        rewrite = tf.constant(_CUT.join([rb"\1", rb"\2", rb"\3"]))
        marked = tf.strings.regex_replace(text, pattern, rewrite, replace_global=False)
        return tf.strings.split(tf.where(aspect == "", text, marked), _CUT)

    as_word = cut(f"^|{_NOT_A_WORD}", f"$|{_NOT_A_WORD}")
    return tf.cond(tf.size(as_word) == 3, lambda: as_word, lambda: cut("", ""))


def _clean(text: Tensor) -> Tensor:
    """`text.reading.records.clean`, inside the graph."""
    import tensorflow as tf
    import tensorflow_text

    for pattern, replacement in ((r"\r\n?", "\n"), ("\xa0", " "), (r"^[\s\p{Z}]+|[\s\p{Z}]+$", "")):
        text = tf.strings.regex_replace(text, pattern, replacement)
    return tensorflow_text.normalize_utf8(text, "NFC")
