"""Beam search inside the graph. It knows a model only as a step function."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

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


Advance: TypeAlias = Callable[[Tensor, Tensor, Any, Tensor], tuple[Tensor, Any]]
"""`(last ids, parents, state, index)` to `(batch * beams, vocabulary)` logits and the new state.

The first two are `(batch, beams)`: each hypothesis's newest token, and the beam that it grew from.
"""

_GROUP = 64  # Of tokens, for `_top_tokens`.
_IMPOSSIBLE = float("-inf")


class _Beams(NamedTuple):
    """The open hypotheses. A slot whose log probability is -inf is empty."""

    ids: Tensor  # (batch, beams, steps)
    last: Tensor  # (batch, beams)
    parents: Tensor  # (batch, beams)
    log_probabilities: Tensor  # (batch, beams)


def beam_search(
    step: Callable[[Tensor, Any, Any, Tensor], tuple[Tensor, Any]],
    memory: Any,
    state: Any,
    limits: Tensor,
    *,
    beam_size: int,
    length_penalty: float,
) -> Hypotheses:
    """`search_beams` for a model that takes each hypothesis as a row of its own.

    Args:
        step: `(last ids, memory, state, index)` to `(logits, new state)`.
        memory: A nest of batch-first tensors that no step changes.
        state: A nest of batch-first tensors that follows each hypothesis.
    """
    import tensorflow as tf

    advance, state = as_rows(step, memory, state, beam_size)
    return search_beams(advance, state, limits, tf.reduce_max(limits), beam_size, length_penalty)


def as_rows(step: Callable, memory: Any, state: Any, beam_size: int) -> tuple[Advance, Any]:
    """An `Advance` and its first state, from the arguments of `beam_search`."""
    import tensorflow as tf

    memory, state = tf.nest.map_structure(lambda x: tf.repeat(x, beam_size, 0), (memory, state))

    def advance(last: Tensor, parents: Tensor, state: Any, index: Tensor) -> tuple[Tensor, Any]:
        rows = tf.reshape(parents + beam_size * tf.range(tf.shape(last)[0])[:, None], [-1])
        state = tf.nest.map_structure(lambda x: tf.gather(x, rows), state)
        return step(tf.reshape(last, [-1]), memory, state, index)

    return advance, state


def search_beams(
    advance: Advance,
    state: Any,
    limits: Tensor,
    steps: int | Tensor,
    beam_size: int,
    length_penalty: float,
) -> Hypotheses:
    """Keep the `beam_size` likeliest continuations at each step; those that end leave the beam.

    A beam of 1 is greedy search. A row is finished once no open hypothesis can beat its best
    ended one, so its result does not depend on the other rows.

    Args:
        state: The first state of `advance`. A size that is unknown when tracing may change.
        limits: `(batch,)`: the most tokens for each row. The last can only be the end token.
        steps: At least the highest limit. XLA needs it to follow from shapes alone.
        length_penalty: α, 0 or more.
    """
    import tensorflow as tf

    def penalty(length: Tensor) -> Tensor:
        return ((5.0 + tf.cast(length, tf.float32)) / 6.0) ** length_penalty

    def can_improve(index: Tensor, beams: _Beams, state: Any, best: Hypotheses) -> Tensor:
        # Log probabilities only fall, so the longest length gives the highest possible score.
        ceiling = tf.reduce_max(beams.log_probabilities, axis=1) / penalty(limits)
        return tf.reduce_any(ceiling > best.scores)

    def take_step(index: Tensor, beams: _Beams, state: Any, best: Hypotheses) -> tuple:
        logits, state = advance(beams.last, beams.parents, state, index)
        beams = _extend(beams, logits, index, must_end=index + 1 >= limits)
        ended = beams.last == END
        scores = tf.where(ended, beams.log_probabilities / penalty(index + 1), _IMPOSSIBLE)
        still_open = tf.where(ended, _IMPOSSIBLE, beams.log_probabilities)
        best = _better(best, beams.ids, scores)
        return index + 1, beams._replace(log_probabilities=still_open), state, best

    def keeping_shapes(*before: Any) -> Any:
        after = take_step(*before)
        return tf.nest.map_structure(lambda x, old: tf.ensure_shape(x, old.shape), after, before)

    batch = tf.shape(limits)[0]
    first = _Beams(
        tf.fill([batch, beam_size, steps], PAD),
        tf.fill([batch, beam_size], START),
        tf.zeros([batch, beam_size], tf.int32),
        tf.one_hot(tf.zeros([batch], tf.int32), beam_size, 0.0, _IMPOSSIBLE),
    )
    nothing = Hypotheses(tf.fill([batch, steps], PAD), tf.fill([batch], _IMPOSSIBLE))
    start = (tf.constant(0), first, state, nothing)
    body = take_step if tf.executing_eagerly() else keeping_shapes
    return tf.while_loop(can_improve, body, start)[3]


def _extend(beams: _Beams, logits: Tensor, index: Tensor, must_end: Tensor) -> _Beams:
    """The likeliest one-token continuations of each row's hypotheses."""
    import tensorflow as tf

    batch, beam_size = tf.shape(beams.last)[0], beams.last.shape[1]
    logits = tf.cast(logits, tf.float32)
    # Enough for each beam to fill the next one, even if the markers before the end token lead.
    top, tokens = _top_tokens(logits, beam_size + END)
    highest = tf.reduce_max(top, 1, keepdims=True)  # A slice would make XLA sort for `top_k`.
    log_total = highest + tf.math.log(tf.reduce_sum(tf.exp(logits - highest), 1, keepdims=True))
    count = tokens.shape[1]
    top, tokens, end = (
        tf.reshape(x, [batch, beam_size, x.shape[1]])
        for x in (top - log_total, tokens, logits[:, END : END + 1] - log_total)
    )
    must_end = must_end[:, None, None]
    only_end = tf.where(tf.range(count) == 0, end, _IMPOSSIBLE)
    totals = tf.where(must_end, only_end, tf.where(tokens >= END, top, _IMPOSSIBLE))
    totals = tf.reshape(totals + beams.log_probabilities[..., None], [batch, beam_size * count])
    tokens = tf.reshape(tf.where(must_end, END, tokens), [batch, beam_size * count])

    log_probabilities, choices = tf.math.top_k(totals, beam_size)
    parents, last = choices // count, tf.gather(tokens, choices, batch_dims=1)
    ids = tf.gather(beams.ids, parents, batch_dims=1)
    ids = tf.where(tf.range(tf.shape(ids)[2]) == index, last[..., None], ids)
    return _Beams(ids, last, parents, log_probabilities)


def _top_tokens(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`top_k`, faster: the best tokens lie in the groups that have the highest maxima."""
    import tensorflow as tf

    size = logits.shape[1]
    groups = -(-size // _GROUP)
    if groups <= count:
        return tf.math.top_k(logits, min(count, size))
    if missing := groups * _GROUP - size:
        logits = tf.concat([logits, tf.fill([tf.shape(logits)[0], missing], _IMPOSSIBLE)], 1)
    grouped = tf.reshape(logits, [-1, groups, _GROUP])
    best_groups = tf.math.top_k(tf.reduce_max(grouped, axis=2), count).indices
    shortlist = tf.reshape(tf.gather(grouped, best_groups, batch_dims=1), [-1, count * _GROUP])
    top, places = tf.math.top_k(shortlist, count)
    tokens = tf.gather(best_groups, places // _GROUP, batch_dims=1) * _GROUP + places % _GROUP
    return top, tf.minimum(tokens, size - 1)


def _better(best: Hypotheses, ids: Tensor, scores: Tensor) -> Hypotheses:
    """For each row, the better of `best` and the top of `(batch, beams)` new scores."""
    import tensorflow as tf

    top_ids = tf.gather(ids, tf.argmax(scores, axis=1), batch_dims=1)
    top_scores = tf.reduce_max(scores, axis=1)
    wins = top_scores > best.scores
    return Hypotheses(
        tf.where(wins[:, None], top_ids, best.ids), tf.where(wins, top_scores, best.scores)
    )
