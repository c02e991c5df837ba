"""Explaining a translator."""

import dataclasses
from typing import Any

import numpy as np

from keras_attn.explain.cards import Given, explain_pass
from keras_attn.explain.explanation import Explanation
from keras_attn.explain.naming import by_step
from keras_attn.explain.views import EMPTY, Card
from keras_attn.explain.weights import read
from keras_attn.explain.words import join_pieces
from keras_attn.ops.tensors import Tensor
from keras_attn.text.inputs import as_strings
from keras_attn.text.tokenizer import PAD, START


def explain_batch(model: Any, options: tuple, texts: list[str], batch: Any) -> list[Explanation]:
    """An explanation of the search's winner, for each row of one encoded batch."""
    found = batch, *for_replay(model.search(batch, *options).ids)
    # One more step of padding, since a layer with a single query is drawn as a pooling.
    source, chosen, so_far = ids = [np.pad(x, [(0, 0), (0, 1)], constant_values=PAD) for x in found]
    names = [[by_step(join_pieces(model.tokenizer, row[row != PAD])) for row in x] for x in ids]
    given = Given(tokens=names[0], query_tokens=names[1], decoder_tokens=names[2])
    explained = explain_pass(read(model, (source, so_far)), given)
    return list(map(_translated, explained, texts, as_strings(model.tokenizer.detokenize(chosen))))


def _translated(item: Explanation, text: str, translation: str) -> Explanation:
    alignment: Any = item._card.views[0]
    return dataclasses.replace(
        item,
        prediction=translation,
        tokens=alignment.columns,
        target_tokens=alignment.rows,
        weights=alignment.weights.mean(axis=(0, 1)),
        _card=Card(translation, text, item._card.views) if text else Card("", EMPTY, []),
    )


def for_replay(ids: Tensor) -> tuple[Tensor, Tensor]:
    """The winners' ids cut to the longest, and the target so far at each of their steps.

    One full pass over the second attends as the steps of the search did.
    """
    import tensorflow as tf

    chosen = ids[:, : tf.reduce_max(tf.math.count_nonzero(ids, axis=1, dtype=tf.int32))]
    shifted = tf.pad(chosen[:, :-1], [[0, 0], [1, 0]], constant_values=START)
    return chosen, tf.where(chosen == PAD, PAD, shifted)
