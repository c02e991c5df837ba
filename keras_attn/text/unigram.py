import base64
import dataclasses
from typing import Any

import keras

from keras_attn.text.graphs import sentencepiece_messages, tf
from keras_attn.text.pretrained_tokenizer import PretrainedTokenizer, by_word
from keras_attn.text.tokenizer import sentencepiece_ops

# "x xx" and "xx x" tie. On this grid float32 sums are exact, so the tie is broken by order, as in
# `transformers`, and not by rounding.
_GRID = 2.0**-13


@keras.saving.register_keras_serializable(package="keras_attn")
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class UnigramTokenizer(PretrainedTokenizer):
    """XLM-RoBERTa's SentencePiece: each word gets the pieces whose scores have the highest sum."""

    scores: list[float]  # The log probability of each piece.
    character_map: str = ""  # SentencePiece's compiled normalisation, in base 64.

    def plain_ids(self, text: Any) -> Any:
        return by_word(tf.strings.regex_replace(text, r"[\t\n\r\pZ]", " "), self.resource.tokenize)

    def names(self, ids: Any) -> Any:
        return self.resource.id_to_string(self.undisguised(ids))

    def _make_resource(self) -> Any:
        model = sentencepiece_messages.ModelProto()
        kinds = {**dict.fromkeys(self.markers, "CONTROL"), self.unknown: "UNKNOWN"}
        for piece, score in zip(self.vocabulary, self.scores, strict=True):
            kind = kinds.get(piece, "NORMAL")
            model.pieces.add(piece=piece, score=round(score / _GRID) * _GRID, type=kind)
        model.normalizer_spec.precompiled_charsmap = base64.b64decode(self.character_map)
        return sentencepiece_ops(model.SerializeToString())
