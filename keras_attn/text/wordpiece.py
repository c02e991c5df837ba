"""BERT's tokenizer, inside the graph."""

import dataclasses
from typing import Any

import keras

from keras_attn.text.pretrained_tokenizer import PretrainedTokenizer, split_out
from keras_attn.text.tokenizer import tensorflow_text

_INVISIBLE = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\p{Cf}\p{Co}\x{fffd}]"
_SPACE = r"[\t-\r\x85\pZ]"
_PUNCTUATION = r"[[:punct:]\pP]"
_CHINESE = (
    r"[\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}\x{20000}-\x{2a6df}"
    r"\x{2a700}-\x{2b81f}\x{2b920}-\x{2ceaf}\x{2f800}-\x{2fa1f}]"
)


@keras.saving.register_keras_serializable(package="keras_attn")
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class WordPieceTokenizer(PretrainedTokenizer):
    """Splits at spaces and punctuation, then takes the longest known piece again and again.

    Attributes:
        clean: Drop control characters.
        split_chinese: Each Chinese character is a word.
        prefix: What marks a piece that goes on with a word.
        longest_word: A word of more characters is unknown.
        added_words: Pieces that are taken whole wherever they stand in the normalised text.
    """

    lowercase: bool = True
    strip_accents: bool = True
    clean: bool = True
    split_chinese: bool = True
    prefix: str = "##"
    longest_word: int = 100
    added_words: list[str] = dataclasses.field(default_factory=list)

    def plain_ids(self, text: Any) -> Any:
        import tensorflow as tf

        if not self.added_words:
            return self._split(self._normalized(text))
        with tf.init_scope():
            written = self._normalized(tf.constant(self.added_words)).numpy()
        numbers = {piece: number for number, piece in enumerate(self.vocabulary)}
        added = {
            x.decode(): numbers[y] for x, y in zip(written, self.added_words, strict=True) if x
        }
        return split_out(self._normalized(text), added, self._split)

    def _split(self, text: Any) -> Any:
        import tensorflow as tf

        words = tf.strings.split(tf.strings.regex_replace(text, _PUNCTUATION, r" \0 "))
        too_long = tf.strings.length(words.values, "UTF8_CHAR") > self.longest_word
        splitter = tensorflow_text().WordpieceTokenizer(
            self.resource,
            suffix_indicator=self.prefix,
            max_bytes_per_word=4 * self.longest_word,
            token_out_type=tf.int32,
            unknown_token=self.unknown,
        )
        pieces = splitter.tokenize(tf.where(too_long, self.unknown, words.values))
        splits = tf.gather(pieces.row_splits, words.row_splits)
        return tf.RaggedTensor.from_row_splits(pieces.values, splits, validate=False)

    def _normalized(self, text: Any) -> Any:
        import tensorflow as tf

        replace = tf.strings.regex_replace
        if self.clean:
            text = replace(text, _INVISIBLE, "")
        if self.split_chinese:
            text = replace(text, _CHINESE, r" \0 ")
        if self.strip_accents:
            text = replace(tensorflow_text().normalize_utf8(text, "NFD"), r"\p{Mn}", "")
        if self.lowercase:  # The original knows no final sigma.
            text = tf.strings.lower(replace(text, "Σ", "σ"), encoding="utf-8")
        return replace(text, _SPACE, " ")

    def _fields(self) -> dict[str, Any]:
        # A checkpoint resumes only with the config that it was saved with.
        return {key: x for key, x in super()._fields().items() if x or key != "added_words"}

    def _make_resource(self) -> Any:
        import tensorflow as tf

        numbers = {piece: number for number, piece in enumerate(self.vocabulary)}
        entries = tf.lookup.KeyValueTensorInitializer(
            list(numbers), list(numbers.values()), tf.string, tf.int64
        )
        return tf.lookup.StaticHashTable(entries, -1)

    def _spell(self, piece: str) -> str:
        return piece.removeprefix(self.prefix) if piece.startswith(self.prefix) else f" {piece}"
