"""XLM-RoBERTa's SentencePiece tokenizer, inside the graph."""

import base64
import dataclasses
from typing import Any

import keras

from keras_attn.text.pretrained_tokenizer import PretrainedTokenizer
from keras_attn.text.tokenizer import sentencepiece_ops

# "x xx" and "xx x" tie. On this grid float32 sums are exact, so the tie is broken by order, as in
# `transformers`, and not by rounding.
_GRID = 2.0**-13


@keras.saving.register_keras_serializable(package="keras_attn")
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class UnigramTokenizer(PretrainedTokenizer):
    """Splits each word into the pieces whose scores have the highest sum.

    Attributes:
        scores: The log probability of each piece.
        character_map: SentencePiece's compiled normalisation, in base 64. It may be empty.
    """

    scores: list[float]
    character_map: str = ""

    def plain_ids(self, text: Any) -> Any:
        import tensorflow as tf

        words = tf.strings.split(tf.strings.regex_replace(text, r"[\t\n\r\pZ]", " "))
        pieces = self.resource.tokenize(words.values)
        splits = tf.gather(pieces.row_splits, words.row_splits)
        return tf.RaggedTensor.from_row_splits(pieces.values, splits, validate=False)

    def names(self, ids: Any) -> Any:
        return self.resource.id_to_string(self.undisguised(ids))

    def _make_resource(self) -> Any:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        model, kinds = ModelProto(), ModelProto.SentencePiece
        special = {**dict.fromkeys(self.markers, kinds.CONTROL), self.unknown: kinds.UNKNOWN}
        for piece, score in zip(self.vocabulary, self.scores, strict=True):
            kind = special.get(piece, kinds.NORMAL)
            model.pieces.add(piece=piece, score=round(score / _GRID) * _GRID, type=kind)
        model.normalizer_spec.precompiled_charsmap = base64.b64decode(self.character_map)
        return sentencepiece_ops(model.SerializeToString())

    def _reordered(self, order: list[int]) -> dict[str, Any]:
        return {**super()._reordered(order), "scores": [self.scores[number] for number in order]}

    def _spell(self, piece: str) -> str:
        return piece.replace("▁", " ")
