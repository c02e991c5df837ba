import dataclasses
from typing import Any

import keras

from keras_attn.text.graphs import tf, tf_text
from keras_attn.text.pretrained_tokenizer import PretrainedTokenizer, by_word, split_out

_INVISIBLE = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\p{Cf}\p{Co}\x{fffd}]"
_CHINESE = (
    r"[\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}\x{20000}-\x{2a6df}"
    r"\x{2a700}-\x{2b81f}\x{2b920}-\x{2ceaf}\x{2f800}-\x{2fa1f}]"
)


@keras.saving.register_keras_serializable(package="keras_attn")
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class WordPieceTokenizer(PretrainedTokenizer):
    """As BERT, it splits at spaces and punctuation, then keeps taking the longest known piece."""

    lowercase: bool = True
    strip_accents: bool = True
    clean: bool = True  # Drop control characters.
    split_chinese: bool = True  # Each Chinese character is a word.
    prefix: str = "##"  # What marks a piece that goes on with a word.
    longest_word: int = 100  # A word of more characters is unknown.
    added_words: list[str] = dataclasses.field(default_factory=list)  # Taken whole, anywhere.

    def plain_ids(self, text: Any) -> Any:
        if not self.added_words:
            return self._split(self._normalized(text))
        with tf.init_scope():
            written = self._normalized(tf.constant(self.added_words)).numpy()
        ids = {piece: number for number, piece in enumerate(self.vocabulary)}
        added = {x.decode(): ids[y] for x, y in zip(written, self.added_words, strict=True) if x}
        return split_out(self._normalized(text), added, self._split)

    def _split(self, text: Any) -> Any:
        return by_word(tf.strings.regex_replace(text, r"[[:punct:]\pP]", r" \0 "), self._pieces)

    def _pieces(self, words: Any) -> Any:
        splitter = tf_text.WordpieceTokenizer(
            self.resource,
            suffix_indicator=self.prefix,
            max_bytes_per_word=4 * self.longest_word,
            token_out_type=tf.int32,
            unknown_token=self.unknown,
        )
        too_long = tf.strings.length(words, "UTF8_CHAR") > self.longest_word
        return splitter.tokenize(tf.where(too_long, self.unknown, words))

    def _normalized(self, text: Any) -> Any:
        replace = tf.strings.regex_replace
        if self.clean:
            text = replace(text, _INVISIBLE, "")
        if self.split_chinese:
            text = replace(text, _CHINESE, r" \0 ")
        if self.strip_accents:
            text = replace(tf_text.normalize_utf8(text, "NFD"), r"\p{Mn}", "")
        if self.lowercase:  # The original knows no final sigma.
            text = tf.strings.lower(replace(text, "Σ", "σ"), encoding="utf-8")
        return replace(text, r"[\t-\r\x85\pZ]", " ")

    def _make_resource(self) -> Any:
        numbers = {piece: number for number, piece in enumerate(self.vocabulary)}
        entries = (list(numbers), list(numbers.values()), tf.string, tf.int64)
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*entries), -1)

    def _spell(self, piece: str) -> str:
        return piece.removeprefix(self.prefix) if piece.startswith(self.prefix) else f" {piece}"
