"""Splitting documents into sentences, inside the graph."""

from typing import Any

# A Western stop ends a sentence only before a space, which leaves 3.14 and example.com whole.
_WESTERN_END = r"""([.!?…]["'”’»)\]]*)[ \t]+"""
_CHINESE_END = r"([。！？][。！？”’」』）]*)"
_ABBREVIATION = r"\b(Mr|Mrs|Ms|Dr|Prof|St|vs|e\.g|i\.e)\.\x00"


def squeeze_spaces(text: Any) -> Any:
    """Turn each run of white space into one space, and strip the ends."""
    import tensorflow as tf

    return tf.strings.strip(tf.strings.regex_replace(text, r"[\s\p{Z}]+", " "))


def split_sentences(documents: Any) -> Any:
    """`(batch,)` strings to ragged `(batch, sentences)`, at line breaks and sentence ends."""
    import tensorflow as tf

    marked = documents
    for pattern, replacement in (
        (r"\x00", " "),  # NUL marks the ends below.
        (_WESTERN_END, "\\1\x00"),
        (_ABBREVIATION, r"\1. "),
        (_CHINESE_END, "\\1\x00"),
        (r"[\r\n]+", "\x00"),
    ):
        marked = tf.strings.regex_replace(marked, pattern, replacement)
    sentences = tf.strings.split(marked, "\x00")
    sentences = sentences.with_flat_values(squeeze_spaces(sentences.flat_values))
    return tf.ragged.boolean_mask(sentences, tf.strings.length(sentences) > 0)


def wrap_sentences(ids: Any, max_words: int) -> Any:
    """Break each sentence of ragged `(batch, sentences, words)` ids that is over `max_words`."""
    import tensorflow as tf

    sentences = ids.values
    starts = tf.ragged.range(sentences.row_starts(), sentences.row_limits(), max_words)
    pieces = tf.RaggedTensor.from_row_starts(sentences.values, starts.values, validate=False)
    splits = tf.gather(starts.row_splits, ids.row_splits)
    return tf.RaggedTensor.from_row_splits(pieces, splits, validate=False)
