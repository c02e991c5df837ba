"""Cleaning and splitting strings inside the graph, where no row may raise."""

from keras_attn.data.splits import ASPECT_MARK
from keras_attn.ops.tensors import Tensor
from keras_attn.text.graphs import tf, tf_text

# Each of these is a list of patterns, with what replaces them.
_SENTENCE_ENDS = (
    (r"\x00", " "),  # NUL marks the ends below.
    # A Western stop ends a sentence only before a space, which leaves 3.14 and example.com whole.
    (r"""([.!?…]["'”’»)\]]*)[ \t]+""", "\\1\x00"),
    (r"\b(Mr|Mrs|Ms|Dr|Prof|St|vs|e\.g|i\.e)\.\x00", r"\1. "),
    (r"([。！？][。！？”’」』）]*)", "\\1\x00"),
    (r"[\r\n]+", "\x00"),
)
_AS_READ_FROM_A_FILE = ((r"\r\n?", "\n"), ("\xa0", " "), (r"^[\s\p{Z}]+|[\s\p{Z}]+$", ""))
_CUT = b"\xff"  # Never part of valid UTF-8.
_NOT_A_WORD = r"[^\pL\pN_]"


def valid_start(text: Tensor, limit: int) -> Tensor:
    """The first `limit` bytes of each string, with U+FFFD for whatever is not UTF-8."""
    text = tf.strings.unicode_transcode(tf.strings.substr(text, 0, limit), "UTF-8", "UTF-8")
    # Normalising sorts a run of marks in quadratic time. Unicode's stream-safe text allows 30.
    return tf.strings.regex_replace(text, r"(\pM{30})\pM+", r"\1")


def squeeze_spaces(text: Tensor) -> Tensor:
    return tf.strings.strip(tf.strings.regex_replace(text, r"[\s\p{Z}]+", " "))


def split_sentences(documents: Tensor) -> Tensor:
    """`(batch,)` strings to ragged `(batch, sentences)`, at line breaks and sentence ends."""
    sentences = tf.strings.split(_replaced(documents, _SENTENCE_ENDS), "\x00")
    sentences = sentences.with_flat_values(squeeze_spaces(sentences.flat_values))
    return tf.ragged.boolean_mask(sentences, tf.strings.length(sentences) > 0)


def wrap_sentences(ids: Tensor, max_words: int) -> Tensor:
    """Break each sentence of ragged `(batch, sentences, words)` ids that is over `max_words`."""
    starts = tf.ragged.range(ids.values.row_starts(), ids.values.row_limits(), max_words)
    pieces = tf.RaggedTensor.from_row_starts(ids.flat_values, starts.values, validate=False)
    splits = tf.gather(starts.row_splits, ids.row_splits)
    return tf.RaggedTensor.from_row_splits(pieces, splits, validate=False)


def split_at_aspects(text: Tensor, aspect: Tensor) -> tuple[Tensor, Tensor]:
    """`split_at_aspect` for each row, and whether it found the aspect. If not, that is put last."""

    def split(text: Tensor, aspect: Tensor, *cleaned: Tensor) -> tuple[Tensor, Tensor]:
        pieces = tf.strings.split(text, ASPECT_MARK)
        after = tf.strings.reduce_join(tf.concat([pieces[1:2], aspect + pieces[2:]], 0))
        at_mark = tf.stack([pieces[0], aspect, after])
        parts = tf.cond(tf.size(pieces) > 1, lambda: at_mark, lambda: _around_mention(*cleaned))
        found = tf.size(parts) == 3
        return tf.cond(found, lambda: parts, lambda: tf.stack([text, aspect, ""])), found

    cleaned = (_replaced(x, _AS_READ_FROM_A_FILE) for x in (text, aspect))
    rows = (text, aspect, *(tf_text.normalize_utf8(x, "NFC") for x in cleaned))
    outputs = (tf.TensorSpec([3], tf.string), tf.TensorSpec([], tf.bool))
    return tf.map_fn(lambda row: split(*row), rows, fn_output_signature=outputs)


def _around_mention(text: Tensor, aspect: Tensor) -> Tensor:
    """The text in three parts, or in one if it lacks the aspect. A whole word comes first."""
    literal = tf.strings.regex_replace(aspect, r"[[:punct:]]", r"\\\0")

    def cut(left: str, right: str) -> Tensor:
        pattern = tf.strings.join([f"(?i)({left})(", literal, f")({right})"])
        rewrite = tf.constant(_CUT.join([rb"\1", rb"\2", rb"\3"]))
        marked = tf.strings.regex_replace(text, pattern, rewrite, replace_global=False)
        return tf.strings.split(tf.where(aspect == "", text, marked), _CUT)

    as_word = cut(f"^|{_NOT_A_WORD}", f"$|{_NOT_A_WORD}")
    return tf.cond(tf.size(as_word) == 3, lambda: as_word, lambda: cut("", ""))


def _replaced(text: Tensor, rules: tuple[tuple[str, str], ...]) -> Tensor:
    for pattern, replacement in rules:
        text = tf.strings.regex_replace(text, pattern, replacement)
    return text
