"""A SentencePiece tokenizer: trained by `sentencepiece`, run in the graph by tensorflow-text."""

import base64
import functools
import hashlib
import io
import math
import random
from typing import Any

import keras

from keras_attn.text.framing import Frame
from keras_attn.text.inputs import as_strings

PAD, UNKNOWN, START, END = range(4)

RESERVED = 4 + 256  # The ids above, and one for each byte.

_MARKERS = {UNKNOWN: b" <unknown> ", START: b" <start> ", END: b" <end> "}
_LARGEST_DEFAULT = 32_000
_COVERAGE = 0.9999  # Rarer characters are spelled in bytes.
_SAMPLE_CHARACTERS = 10_000_000  # More text costs time and memory, and changes little.
_LINE_CHARACTERS = 1_000  # SentencePiece skips longer lines than 4,192 bytes.


@keras.saving.register_keras_serializable(package="keras_attn")
class Tokenizer:
    """Text to ids and back, in any script. Make one with `Tokenizer.train`.

    Text is brought to Unicode's composed form (NFC) and otherwise comes back as it went in: a
    character that training never saw is spelled in bytes. The one exception is `▁`, which is
    SentencePiece's sign for a space.

    `encode` and `decode` work on lists. `tokenize` and `detokenize` work on tensors, also inside a
    graph. Ids 0 to 3 are padding, unknown, start and end.

    Args:
        model: A serialised SentencePiece model whose ids 0 to 3 are pad, unknown, start and end.
        lowercase: Whether to lower-case text first.

    Example:
        >>> tokenizer = keras_attn.Tokenizer.train(["the cat sat", "the dog sat"])
        >>> tokenizer.decode(tokenizer.encode(["the 猫 sat"]))
        ['the 猫 sat']
    """

    frame = Frame(between=(END,))

    def __init__(self, model: bytes, *, lowercase: bool = False) -> None:
        import sentencepiece

        if not isinstance(model, bytes):
            raise ValueError(
                "`model` must be the bytes of a SentencePiece model. To learn one from texts, "
                f"call `Tokenizer.train(texts)`. Received: a {type(model).__name__}"
            )
        processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        special = (processor.pad_id(), processor.unk_id(), processor.bos_id(), processor.eos_id())
        if special != (PAD, UNKNOWN, START, END):
            raise ValueError(
                "`model` must be trained with pad_id=0, unk_id=1, bos_id=2 and eos_id=3. "
                f"Received: a model with {special}"
            )
        self.model = model
        self.lowercase = lowercase
        self.vocab_size: int = processor.vocab_size()

    @classmethod
    def train(
        cls,
        texts: Any,
        *,
        vocab_size: int | None = None,
        lowercase: bool = False,
        merge_factor: float = 2.0,
    ) -> "Tokenizer":
        """Learn byte-pair pieces. The same texts always give the same tokenizer.

        From more than ten million characters, it learns from a fixed sample of that size.

        Args:
            texts: A list, array, column or dataset of strings.
            vocab_size: The most ids to use. By default there is one for each byte and character,
                and those that `merge_factor` adds.
            lowercase: Whether to ignore case, which helps a classifier on a small corpus.
            merge_factor: The number of longer pieces is this times the square root of the number of
                characters in `texts`.
        """
        tensorflow_text()
        import sentencepiece

        lines = training_lines(as_strings(texts), lowercase)
        alphabet = _alphabet_size(lines)
        if vocab_size is None:
            merges = round(merge_factor * math.sqrt(sum(map(len, lines))))
            vocab_size = RESERVED + alphabet + min(max(merges, 100), _LARGEST_DEFAULT)
        elif vocab_size < RESERVED + alphabet:
            raise ValueError(
                f"`vocab_size` must be at least {RESERVED + alphabet}: {RESERVED} ids are for "
                f"bytes and markers, and {alphabet} for the characters of these texts. "
                f"Received: vocab_size={vocab_size}"
            )
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=_COVERAGE,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,  # With it, decoding would drop a text's leading space.
            pad_id=PAD,
            unk_id=UNKNOWN,
            bos_id=START,
            eos_id=END,
            minloglevel=2,
        )
        return cls(model.getvalue(), lowercase=lowercase)

    def tokenize(self, text: Any) -> Any:
        """A string tensor to ragged int32 ids with one more axis. Works inside a graph."""
        return self.resource.tokenize(_normalize(text, self.lowercase))

    def plain_ids(self, text: Any) -> Any:
        """The ids of a text without markers. Here `tokenize` adds none."""
        return self.tokenize(text)

    def spell(self, number: int) -> bytes:
        """The bytes that an id stands for."""
        return _spelling(self.model)[number]

    def names(self, ids: Any) -> Any:
        """The piece of each id, with a byte as `<0xE4>`. Works inside a graph."""
        return self.resource.id_to_string(ids)

    def detokenize(self, ids: Any) -> Any:
        """`(batch, steps)` ids, dense or ragged, to strings, less padding, start and end."""
        import tensorflow as tf

        return tf.strings.regex_replace(self.resource.detokenize(ids), "^ ", "", False)

    def encode(self, texts: Any) -> list[list[int]]:
        """The ids of each text."""
        return self.tokenize(as_tensor(as_strings(texts))).to_list()

    def decode(self, ids: list[list[int]]) -> list[str]:
        """The text of each list of ids."""
        import tensorflow as tf

        return as_strings(self.detokenize(tf.ragged.constant(ids, "int32", ragged_rank=1)))

    def get_config(self) -> dict[str, Any]:
        return {"model": base64.b64encode(self.model).decode(), "lowercase": self.lowercase}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Tokenizer":
        return cls(base64.b64decode(config["model"]), lowercase=config["lowercase"])

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "resource"}

    @functools.cached_property
    def resource(self) -> Any:
        """The state of its ops, which an export must hold."""
        import tensorflow as tf

        with tf.init_scope():  # It must outlive the graph that first asks for it.
            return sentencepiece_ops(self.model)


def sentencepiece_ops(model: bytes) -> Any:
    """tensorflow-text's tokenizer for a serialised model. Call it outside any graph."""
    made = tensorflow_text().SentencepieceTokenizer(model)
    from tensorflow_text.python.ops.sentencepiece_tokenizer import gen_sentencepiece_tokenizer

    # In tensorflow-text 2.20, a resource with no name dies at `set_random_seed` or `clear_session`.
    made._model_resource._resource_handle = gen_sentencepiece_tokenizer.sentencepiece_op(
        model=model, shared_name=hashlib.sha256(model).hexdigest()
    )
    return made


@functools.lru_cache(maxsize=4)
def _spelling(model: bytes) -> list[bytes]:
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    def spell(number: int) -> bytes:
        piece = processor.id_to_piece(number)
        if processor.is_byte(number):
            return bytes.fromhex(piece[3:5])  # As in "<0xE4>".
        return _MARKERS.get(number) or piece.replace("▁", " ").encode()

    return [spell(number) for number in range(processor.vocab_size())]


def text_pieces(tokenizer: Tokenizer) -> list[str]:
    """The text of each id after the reserved ones."""
    return [piece.decode() for piece in _spelling(tokenizer.model)[RESERVED:]]


def as_tensor(texts: list[Any]) -> Any:
    """Strings or pairs as a tensor. A lone surrogate, which UTF-8 cannot hold, becomes `?`."""
    import tensorflow as tf

    if texts and isinstance(texts[0], tuple):
        return tf.reshape(as_tensor([text for pair in texts for text in pair]), (-1, 2))
    return tf.constant([text.encode(errors="replace") for text in texts], tf.string)


def tensorflow_text() -> Any:
    try:
        import tensorflow_text as library
    except ImportError as error:
        raise ImportError(
            "The tokenizer and the text models need TensorFlow and tensorflow-text: "
            "`pip install tensorflow-text`. It has wheels only for Linux and for Macs with Apple "
            "silicon. The layers work without it."
        ) from error
    return library


def _normalize(text: Any, lowercase: bool) -> Any:
    import tensorflow as tf

    if lowercase:
        text = tf.strings.lower(text, encoding="utf-8")
    text = tensorflow_text().normalize_utf8(text, "NFC")
    # With a space before it, the first word gets the same pieces as anywhere else.
    return tf.where(text == "", text, " " + text)


def training_lines(texts: list[str], lowercase: bool) -> list[str]:
    """A fixed sample of the texts, normalised, in lines that SentencePiece will not skip."""
    lines = [
        line[start : start + _LINE_CHARACTERS]
        for text in texts
        for line in text.split("\n")
        if line.strip()
        for start in range(0, len(line), _LINE_CHARACTERS)
    ]
    if not lines:
        raise ValueError("`texts` holds no text to learn from: it is empty, or all blank.")
    characters = sum(map(len, lines))
    if characters > _SAMPLE_CHARACTERS:
        lines = random.Random(0).sample(lines, len(lines) * _SAMPLE_CHARACTERS // characters)
    return as_strings(_normalize(as_tensor(lines), lowercase))


def _alphabet_size(lines: list[str]) -> int:
    """At least as many characters as SentencePiece will give a piece of their own."""
    return len({" ", *"".join(lines)})
