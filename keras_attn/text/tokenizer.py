"""A SentencePiece tokenizer: trained by `sentencepiece`, run in the graph by tensorflow-text."""

import base64
import functools
import hashlib
import io
import math
import random
from collections.abc import Callable
from typing import Any

import keras

from keras_attn.text.framing import Frame
from keras_attn.text.graphs import sentencepiece, tf, tf_text
from keras_attn.text.inputs import as_strings

PAD, UNKNOWN, START, END = range(4)
RESERVED = 4 + 256  # The ids above, and one for each byte.

_SPECIAL_IDS = {"pad_id": PAD, "unk_id": UNKNOWN, "bos_id": START, "eos_id": END}
_MARKERS = {UNKNOWN: b" <unknown> ", START: b" <start> ", END: b" <end> "}
_LARGEST_DEFAULT = 32_000
_SAMPLE_CHARACTERS = 10_000_000  # More text costs time and memory, and changes little.
_LINE_CHARACTERS = 1_000  # SentencePiece skips longer lines than 4,192 bytes.
_TRAINING = {
    "model_type": "bpe",
    "hard_vocab_limit": False,
    "character_coverage": 0.9999,  # Rarer characters are spelled in bytes.
    "byte_fallback": True,
    "split_digits": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "add_dummy_prefix": False,  # With it, decoding would drop a text's leading space.
}


class GraphTokenizer:
    """Its `resource` is the state of its ops, which an export must hold and a pickle cannot."""

    _make_resource: Callable

    @functools.cached_property
    def resource(self) -> Any:
        with tf.init_scope():  # It must outlive the graph that first asks for it.
            return self._make_resource()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "resource"}


@keras.saving.register_keras_serializable(package="keras_attn")
class Tokenizer(GraphTokenizer):
    """Text to ids and back, in any script. Make one with `Tokenizer.train`.

    Text comes back as it went in, but in Unicode's composed form (NFC) and with a space for `▁`.
    `encode` and `decode` work on lists. `tokenize` and `detokenize` work on tensors, also inside a
    graph. A character that training never saw is spelled in bytes.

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
        if not isinstance(model, bytes):
            raise ValueError(
                "`model` must be the bytes of a SentencePiece model. To learn one from texts, "
                f"call `Tokenizer.train(texts)`. Received: a {type(model).__name__}"
            )
        processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        if (special := {name: getattr(processor, name)() for name in _SPECIAL_IDS}) != _SPECIAL_IDS:
            raise ValueError(f"`model` must be trained with {_SPECIAL_IDS}. Received: {special}")
        self.model, self.lowercase = model, lowercase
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
        """Learn byte-pair pieces, from a fixed sample of at most ten million characters.

        The same texts always give the same tokenizer.

        Args:
            texts: A list, array, column or dataset of strings.
            vocab_size: The most ids. By default one for each byte, character and longer piece.
            lowercase: Whether to ignore case, which helps a classifier on a small corpus.
            merge_factor: The default number of longer pieces is this times `√(characters)`.
        """
        lines = training_lines(as_strings(texts), lowercase)
        fewest = RESERVED + len({" ", *"".join(lines)})
        if vocab_size is None:
            merges = round(merge_factor * math.sqrt(sum(map(len, lines))))
            vocab_size = fewest + min(max(merges, 100), _LARGEST_DEFAULT)
        elif vocab_size < fewest:
            raise ValueError(
                f"`vocab_size` must be at least {fewest}: {RESERVED} ids are for bytes and "
                f"markers, and the rest for the characters of these texts. Received: {vocab_size=}"
            )
        model = trained_model(lines, vocab_size=vocab_size, **_TRAINING, **_SPECIAL_IDS)
        return cls(model, lowercase=lowercase)

    def tokenize(self, text: Any) -> Any:
        """A string tensor to ragged int32 ids with one more axis. Works inside a graph."""
        return self.resource.tokenize(_normalize(text, self.lowercase))

    def detokenize(self, ids: Any) -> Any:
        """`(batch, steps)` ids, dense or ragged, to strings, less padding, start and end."""
        return tf.strings.regex_replace(self.resource.detokenize(ids), "^ ", "", False)

    def encode(self, texts: Any) -> list[list[int]]:
        """The ids of each text."""
        return self.tokenize(as_tensor(as_strings(texts))).to_list()

    def decode(self, ids: list[list[int]]) -> list[str]:
        """The text of each list of ids."""
        return as_strings(self.detokenize(tf.ragged.constant(ids, "int32", ragged_rank=1)))

    def spell(self, number: int) -> bytes:
        return _spelling(self.model)[number]

    def text_pieces(self) -> list[str]:
        return [piece.decode() for piece in _spelling(self.model)[RESERVED:]]

    def names(self, ids: Any) -> Any:
        """The piece of each id, with a byte as `<0xE4>`. Works inside a graph."""
        return self.resource.id_to_string(ids)

    def get_config(self) -> dict[str, Any]:
        return {"model": base64.b64encode(self.model).decode(), "lowercase": self.lowercase}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Tokenizer":
        return cls(base64.b64decode(config["model"]), lowercase=config["lowercase"])

    def _make_resource(self) -> Any:
        return sentencepiece_ops(self.model)


def trained_model(lines: list[str], **options: Any) -> bytes:
    model, train = io.BytesIO(), sentencepiece.SentencePieceTrainer.train
    train(sentence_iterator=iter(lines), model_writer=model, minloglevel=2, **options)
    return model.getvalue()


def sentencepiece_ops(model: bytes) -> Any:
    made = tf_text.SentencepieceTokenizer(model)
    from tensorflow_text.python.ops.sentencepiece_tokenizer import gen_sentencepiece_tokenizer

    # In tensorflow-text 2.20, a resource with no name dies at `set_random_seed` or `clear_session`.
    made._model_resource._resource_handle = gen_sentencepiece_tokenizer.sentencepiece_op(
        model=model, shared_name=hashlib.sha256(model).hexdigest()
    )
    return made


@functools.lru_cache(maxsize=4)
def _spelling(model: bytes) -> list[bytes]:
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return [
        bytes.fromhex(piece[3:5])  # As in "<0xE4>".
        if processor.is_byte(number)
        else _MARKERS.get(number) or piece.replace("▁", " ").encode()
        for number, piece in enumerate(map(processor.id_to_piece, range(processor.vocab_size())))
    ]


def as_tensor(texts: list[Any]) -> Any:
    """Strings or pairs as a tensor. A lone surrogate, which UTF-8 cannot hold, becomes `?`."""
    if texts and isinstance(texts[0], tuple):
        return tf.reshape(as_tensor([text for pair in texts for text in pair]), (-1, 2))
    return tf.constant([text.encode(errors="replace") for text in texts], tf.string)


def _normalize(text: Any, lowercase: bool) -> Any:
    text = tf_text.normalize_utf8(tf.strings.lower(text, "utf-8") if lowercase else text, "NFC")
    # With a space before it, the first word gets the same pieces as anywhere else.
    return tf.where(text == "", text, " " + text)


def training_lines(texts: list[str], lowercase: bool) -> list[str]:
    """A fixed sample of the texts, normalised, in lines that SentencePiece will not skip."""
    whole, size = (line for text in texts for line in text.split("\n")), _LINE_CHARACTERS
    lines = [x[at : at + size] for x in whole if x.strip() for at in range(0, len(x), size)]
    if not lines:
        raise ValueError("`texts` holds no text to learn from: it is empty, or all blank.")
    if (characters := sum(map(len, lines))) > _SAMPLE_CHARACTERS:
        lines = random.Random(0).sample(lines, len(lines) * _SAMPLE_CHARACTERS // characters)
    return as_strings(_normalize(as_tensor(lines), lowercase))


def squeeze_spaces(text: Any) -> Any:
    return tf.strings.strip(tf.strings.regex_replace(text, r"[\s\p{Z}]+", " "))


def own_tokenizer(tokenizer: Any) -> Tokenizer:
    if not isinstance(tokenizer, Tokenizer):
        raise ValueError(
            "`tokenizer` must be a `keras_attn.Tokenizer`, as from `Tokenizer.train(texts)`. "
            f"Received: a {type(tokenizer).__name__}"
        )
    return tokenizer
