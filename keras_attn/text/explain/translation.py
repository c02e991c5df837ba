"""Explaining a translator."""

from typing import Any

import numpy as np

from keras_attn.explain.explanation import Explanation
from keras_attn.explain.rollout import self_attention_view, unpadded
from keras_attn.explain.views import EMPTY, Card, Matrices
from keras_attn.explain.weights import outputs_and_weights
from keras_attn.explain.words import Word, join_pieces, word_matrix
from keras_attn.ops.tensors import Tensor
from keras_attn.text.explain.protocol import Translates, TranslatorMaps
from keras_attn.text.inputs import as_strings
from keras_attn.text.tokenizer import PAD, START


def explain_batch(
    model: Translates, options: tuple, texts: list[str], batch: Any
) -> list[Explanation]:
    """An explanation of the search's winner, for each row of one encoded batch."""
    chosen, so_far = map(np.asarray, for_replay(model.search(batch, *options).ids))
    source = np.asarray(batch)
    maps = model.attention_maps(outputs_and_weights(model, (source, so_far))[1])

    explained = []
    for row, translation in enumerate(as_strings(model.tokenizer.detokenize(chosen))):
        words = [
            join_pieces(model.tokenizer, x[row][x[row] != PAD]) for x in (source, chosen, so_far)
        ]
        views = _views(maps, row, *words)
        alignment = views[0]
        explained.append(
            Explanation(
                translation,
                alignment.columns,
                alignment.weights.mean(axis=(0, 1)),
                Card(translation, texts[row], views) if texts[row] else Card("", EMPTY, []),
                target_tokens=alignment.rows,
            )
        )
    return explained


def for_replay(ids: Tensor) -> tuple[Tensor, Tensor]:
    """The winners' ids cut to the longest, and the target so far at each of their steps.

    One full pass over the second attends as the steps of the search did.
    """
    import tensorflow as tf

    chosen = ids[:, : tf.reduce_max(tf.math.count_nonzero(ids, axis=1, dtype=tf.int32))]
    shifted = tf.pad(chosen[:, :-1], [[0, 0], [1, 0]], constant_values=START)
    return chosen, tf.where(chosen == PAD, PAD, shifted)


def _views(
    maps: TranslatorMaps, row: int, source: list[Word], target: list[Word], so_far: list[Word]
) -> list[Matrices]:
    keys, queries = (sum(word.pieces for word in words) for words in (source, target))
    weights = word_matrix(unpadded(maps.alignment, row, queries, keys), target, source)
    rows, columns = ([word.text for word in words] for words in (target, source))
    views = [Matrices("Alignment", rows, columns, weights)]
    for title, layers, size, words in (
        ("Encoder self-attention", maps.encoder, keys, source),
        ("Decoder self-attention", maps.decoder, queries, so_far),
    ):
        if layers:
            stack = unpadded(layers, row, size, size)
            views.append(self_attention_view(title, stack, words))
    return views
