"""Beam search inside the graph. It knows a model only as a step function."""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_attn.ops.tensors import Tensor
from keras_attn.text.tokenizer import END, PAD, START


class Hypotheses(NamedTuple):
    """The best hypothesis of each row.

    Attributes:
        ids: `(batch, steps)`: its tokens, the end token, then padding.
        scores: `(batch,)`: its log probability over `((5 + length) / 6)^α`, where the length
            counts the end token (Wu et al. 2016, equation 14).
    """

    ids: Tensor
    scores: Tensor


class _Beams(NamedTuple):
    """The open hypotheses. A slot whose log probability is -inf is empty."""

    ids: Tensor  # (batch, beams, steps)
    last: Tensor  # (batch, beams)
    log_probabilities: Tensor  # (batch, beams)
    state: Any  # A nest of (batch * beams, ...).


def beam_search(
    step: Callable[[Tensor, Any, Any, Tensor], tuple[Tensor, Any]],
    memory: Any,
    state: Any,
    limits: Tensor,
    *,
    beam_size: int,
    length_penalty: float,
) -> Hypotheses:
    """Keep the `beam_size` likeliest continuations at each step; those that end leave the beam.

    A beam of 1 is greedy search. A row is finished once no open hypothesis can beat its best
    ended one, so its result does not depend on the other rows.

    Args:
        step: `(last ids, memory, state, index)` to `(logits, new state)`.
        memory: A nest of batch-first tensors that no step changes.
        state: A nest of batch-first tensors that follows each hypothesis.
        limits: `(batch,)`: the most tokens for each row. The last can only be the end token.
        beam_size: The number of open hypotheses for each row.
        length_penalty: α, 0 or more.
    """
    import tensorflow as tf

    batch, steps = tf.shape(limits)[0], tf.reduce_max(limits)
    impossible = float("-inf")

    def for_each_beam(nest: Any) -> Any:
        return tf.nest.map_structure(lambda x: tf.repeat(x, beam_size, axis=0), nest)

    def penalty(length: Tensor) -> Tensor:
        return ((5.0 + tf.cast(length, tf.float32)) / 6.0) ** length_penalty

    def can_improve(index: Tensor, beams: _Beams, best: Hypotheses) -> Tensor:
        # Log probabilities only fall, so the longest length gives the highest possible score.
        ceiling = tf.reduce_max(beams.log_probabilities, axis=1) / penalty(limits)
        return tf.reduce_any(ceiling > best.scores)

    def advance(index: Tensor, beams: _Beams, best: Hypotheses) -> tuple:
        logits, state = step(tf.reshape(beams.last, [-1]), memory, beams.state, index)
        beams = _extend(beams._replace(state=state), logits, index, must_end=index + 1 >= limits)
        ended = beams.last == END
        scores = tf.where(ended, beams.log_probabilities / penalty(index + 1), impossible)
        still_open = tf.where(ended, impossible, beams.log_probabilities)
        best = _better(best, beams.ids, scores)
        return index + 1, beams._replace(log_probabilities=still_open), best

    memory = for_each_beam(memory)
    first_slot_only = tf.one_hot(tf.zeros([batch], tf.int32), beam_size, 0.0, impossible)
    start = (
        tf.constant(0),
        _Beams(
            tf.fill([batch, beam_size, steps], PAD),
            tf.fill([batch, beam_size], START),
            first_slot_only,
            for_each_beam(state),
        ),
        Hypotheses(tf.fill([batch, steps], PAD), tf.fill([batch], impossible)),
    )

    def keeping_shapes(*before: Any) -> Any:
        after = advance(*before)
        return tf.nest.map_structure(lambda x, old: tf.ensure_shape(x, old.shape), after, before)

    return tf.while_loop(can_improve, keeping_shapes, start)[2]


def _extend(beams: _Beams, logits: Tensor, index: Tensor, must_end: Tensor) -> _Beams:
    """The likeliest one-token continuations of each row's hypotheses."""
    import tensorflow as tf

    batch, beam_size, size = tf.shape(beams.last)[0], beams.last.shape[1], logits.shape[-1]
    vocabulary = tf.range(size)
    allowed = tf.where(must_end[:, None], vocabulary == END, vocabulary >= END)
    next_token = tf.reshape(tf.nn.log_softmax(tf.cast(logits, tf.float32)), [-1, beam_size, size])
    totals = (
        next_token
        + beams.log_probabilities[..., None]
        + tf.where(allowed, 0.0, float("-inf"))[:, None]
    )
    log_probabilities, choices = tf.math.top_k(tf.reshape(totals, [batch, -1]), beam_size)
    parents, last = choices // size, choices % size

    ids = tf.gather(beams.ids, parents, batch_dims=1)
    ids = tf.where(tf.range(tf.shape(ids)[2]) == index, last[..., None], ids)
    rows = tf.reshape(parents + beam_size * tf.range(batch)[:, None], [-1])
    state = tf.nest.map_structure(lambda x: tf.gather(x, rows), beams.state)
    return _Beams(ids, last, log_probabilities, state)


def _better(best: Hypotheses, ids: Tensor, scores: Tensor) -> Hypotheses:
    """For each row, the better of `best` and the top of `(batch, beams)` new scores."""
    import tensorflow as tf

    top_ids = tf.gather(ids, tf.argmax(scores, axis=1), batch_dims=1)
    top_scores = tf.reduce_max(scores, axis=1)
    wins = top_scores > best.scores
    return Hypotheses(
        tf.where(wins[:, None], top_ids, best.ids), tf.where(wins, top_scores, best.scores)
    )
