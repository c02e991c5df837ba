"""Beam search inside the graph. It knows a model only as a step function."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from keras_attn.layers.core import checks
from keras_attn.ops.tensors import Tensor
from keras_attn.text.graphs import tf
from keras_attn.text.tokenizer import END, PAD, START


class Hypotheses(NamedTuple):
    """The best of each row; or its best few, along a new axis after the batch."""

    ids: Tensor
    scores: Tensor


class SearchOptions(NamedTuple):
    """Those of `Translator.translate`."""

    beam_size: Any = None
    length_penalty: Any = None
    max_length: int | None = None
    no_repeat_ngram: int | None = None
    n_best: int | None = None

    def checked(self) -> "SearchOptions":
        penalty = checks.non_negative("length_penalty", self.length_penalty)
        optional = map(checks.optional_size, self._fields[2:], self[2:])
        return SearchOptions(checks.size("beam_size", self.beam_size), penalty, *optional)

    def with_spares(self) -> "SearchOptions":
        """Spare hypotheses take the place of those that spell the same text."""
        beam_size = max(self.beam_size, self.n_best or 1)
        return self._replace(beam_size=beam_size, n_best=self.n_best and 2 * self.n_best - 1)


# `(last ids, parents, state, index)` to `(batch * beams, vocabulary)` logits and the new state. The
# first two are `(batch, beams)`: each hypothesis's newest token, and the beam that it grew from.
Advance: TypeAlias = Callable[[Tensor, Tensor, Any, Tensor], tuple[Tensor, Any]]
_GROUP = 64  # Of tokens, for `_top_tokens`.
_IMPOSSIBLE = float("-inf")
NOT_FOUND = -(2.0**100)  # A score that JSON can carry.


class _Beams(NamedTuple):
    ids: Tensor  # Of the open hypotheses: (batch, beams, steps). The others are (batch, beams).
    last: Tensor
    parents: Tensor
    log_probabilities: Tensor  # A slot with -inf is empty.


def beam_search(
    step: Callable[[Tensor, Any, Any, Tensor], tuple[Tensor, Any]],
    memory: Any,
    state: Any,
    limits: Tensor,
    *,
    beam_size: int,
    length_penalty: float,
    no_repeat_ngram: int | None = None,
    n_best: int | None = None,
) -> Hypotheses:
    """Beam search over a step function of your own. It needs TensorFlow, and works in a graph.

    Id 0 pads, id 2 opens each hypothesis and id 3 ends it, as with a `Tokenizer`.

    Args:
        step: `(last ids, memory, state, index)` to `(logits, new state)`, for all hypotheses.
        memory: A nest of batch-first tensors that no step changes.
        state: A nest of batch-first tensors that follows each hypothesis.
        limits: `(batch,)`: the most tokens for each row, counting the end token.
        beam_size: The number of open hypotheses. 1 is greedy search.
        length_penalty: α in `((5 + length) / 6)^α`, by which log probabilities are divided.
        no_repeat_ngram: No run of this many tokens may come twice in a hypothesis.
        n_best: Return so many for each row, the best first, along a new axis after the batch. One
            that was not found scores -inf.

    Returns:
        `(batch, steps)` `ids`, padded after their end token, and their `(batch,)` `scores`.

    Example:
        >>> table = 9 * np.eye(5, dtype="float32")[[3, 3, 4, 3, 3]]  # 4 follows 2, and 3 follows 4.
        >>> def step(ids, memory, state, index):
        ...     return keras.ops.take(table, ids, axis=0), state
        >>> found = keras_attn.beam_search(step, (), (), [3], beam_size=2, length_penalty=0.6)
        >>> found.ids.numpy().tolist()
        [[4, 3, 0]]
    """
    options = SearchOptions(beam_size, length_penalty, None, no_repeat_ngram, n_best).checked()
    limits = tf.cast(limits, tf.int32)
    advance, state = as_rows(step, memory, state, beam_size)
    return search_beams(advance, state, limits, tf.reduce_max(limits), options)


def as_rows(step: Callable, memory: Any, state: Any, beam_size: int) -> tuple[Advance, Any]:
    memory, state = tf.nest.map_structure(lambda x: tf.repeat(x, beam_size, 0), (memory, state))

    def advance(last: Tensor, parents: Tensor, state: Any, index: Tensor) -> tuple[Tensor, Any]:
        rows = tf.reshape(parents + beam_size * tf.range(tf.shape(last)[0])[:, None], [-1])
        state = tf.nest.map_structure(lambda x: tf.gather(x, rows), state)
        return step(tf.reshape(last, [-1]), memory, state, index)

    return advance, state


def search_beams(
    advance: Advance, state: Any, limits: Tensor, steps: int | Tensor, options: SearchOptions
) -> Hypotheses:
    """Keep the likeliest continuations until none that is open can beat the best that has ended.

    `steps` is at least the highest of the `limits`. XLA needs it to follow from shapes alone.
    """
    beam_size, length_penalty, _, no_repeat_ngram, n_best = options

    def penalty(length: Tensor) -> Tensor:  # Wu et al. 2016, equation 14.
        return ((5.0 + tf.cast(length, tf.float32)) / 6.0) ** length_penalty

    def can_improve(index: Tensor, beams: _Beams, state: Any, best: Hypotheses) -> Tensor:
        # Log probabilities only fall, so the longest length gives the highest possible score.
        ceiling = tf.reduce_max(beams.log_probabilities, axis=1) / penalty(limits)
        return tf.reduce_any(ceiling > best.scores[:, -1])

    def take_step(index: Tensor, beams: _Beams, state: Any, best: Hypotheses) -> tuple:
        logits, state = advance(beams.last, beams.parents, state, index)
        beams = _extend(beams, logits, index, index + 1 >= limits, no_repeat_ngram)
        ended = beams.last == END
        scores = tf.where(ended, beams.log_probabilities / penalty(index + 1), _IMPOSSIBLE)
        still_open = tf.where(ended, _IMPOSSIBLE, beams.log_probabilities)
        # Ties go to those that ended earlier.
        scores, places = tf.math.top_k(tf.concat([best.scores, scores], axis=1), kept)
        ids = tf.gather(tf.concat([best.ids, beams.ids], axis=1), places, batch_dims=1)
        best = Hypotheses(ids, scores)
        return index + 1, beams._replace(log_probabilities=still_open), state, best

    def keeping_shapes(*before: Any) -> Any:
        after = take_step(*before)
        return tf.nest.map_structure(lambda x, old: tf.ensure_shape(x, old.shape), after, before)

    batch, kept = tf.shape(limits)[0], n_best or 1
    first = _Beams(
        tf.fill([batch, beam_size, steps], PAD),
        tf.fill([batch, beam_size], START),
        tf.zeros([batch, beam_size], tf.int32),
        tf.one_hot(tf.zeros([batch], tf.int32), beam_size, 0.0, _IMPOSSIBLE),
    )
    nothing = Hypotheses(tf.fill([batch, kept, steps], PAD), tf.fill([batch, kept], _IMPOSSIBLE))
    body = take_step if tf.executing_eagerly() else keeping_shapes
    best = tf.while_loop(can_improve, body, (tf.constant(0), first, state, nothing))[3]
    return best if n_best else Hypotheses(best.ids[:, 0], best.scores[:, 0])


def _extend(beams: _Beams, logits: Tensor, index: Tensor, must_end: Tensor, ngram: Any) -> _Beams:
    """The likeliest one-token continuations of each row's hypotheses."""
    batch, beam_size = tf.shape(beams.last)[0], beams.last.shape[1]
    logits = tf.cast(logits, tf.float32)
    allowed = _without_repeats(logits, beams.ids, index, ngram) if ngram else logits
    # Enough for each beam to fill the next one, even if the markers before the end token lead.
    top, tokens = _top_tokens(allowed, beam_size + END)
    # A slice would make XLA sort for `top_k`.
    highest = tf.reduce_max(logits if ngram else top, 1, keepdims=True)
    log_total = highest + tf.math.log(tf.reduce_sum(tf.exp(logits - highest), 1, keepdims=True))
    count, must_end = tokens.shape[1], must_end[:, None, None]
    top, tokens, end = (
        tf.reshape(x, [batch, beam_size, x.shape[1]])
        for x in (top - log_total, tokens, logits[:, END : END + 1] - log_total)
    )
    only_end = tf.where(tf.range(count) == 0, end, _IMPOSSIBLE)
    totals = tf.where(must_end, only_end, tf.where(tokens >= END, top, _IMPOSSIBLE))
    totals = tf.reshape(totals + beams.log_probabilities[..., None], [batch, beam_size * count])
    tokens = tf.reshape(tf.where(must_end, END, tokens), [batch, beam_size * count])

    log_probabilities, choices = tf.math.top_k(totals, beam_size)
    parents, last = choices // count, tf.gather(tokens, choices, batch_dims=1)
    ids = tf.gather(beams.ids, parents, batch_dims=1)
    ids = tf.where(tf.range(tf.shape(ids)[2]) == index, last[..., None], ids)
    return _Beams(ids, last, parents, log_probabilities)


def _without_repeats(logits: Tensor, ids: Tensor, index: Tensor, size: int) -> Tensor:
    """Forbid each token that has already followed a hypothesis's last `size - 1` tokens."""
    steps = tf.shape(ids)[2]
    ids = tf.reshape(ids, [-1, steps])
    repeats = (ids > END) & (tf.range(steps) >= size - 1)
    for back in range(1, size):
        earlier = tf.pad(ids, [[0, 0], [back, 0]])[:, :steps]
        repeats &= earlier == tf.gather(ids, tf.maximum(index - back, 0), axis=1)[:, None]
    rows = tf.broadcast_to(tf.range(tf.shape(ids)[0])[:, None], tf.shape(ids))
    places = tf.stack([rows, ids], axis=-1)
    return tf.tensor_scatter_nd_add(logits, places, tf.where(repeats, _IMPOSSIBLE, 0.0))


def _top_tokens(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`top_k`, faster: the best tokens lie in the groups that have the highest maxima."""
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


def distinct(texts: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first `count` different texts of each row, and their scores. Then "" and `NOT_FOUND`."""
    order = tf.range(tf.shape(scores)[1])
    repeats = (texts[:, :, None] == texts[:, None, :]) & (order[:, None] > order)
    unwanted = tf.reduce_any(repeats, axis=2) | (scores == _IMPOSSIBLE)
    scores, places = tf.math.top_k(tf.where(unwanted, NOT_FOUND, scores), count)
    return tf.gather(tf.where(unwanted, "", texts), places, batch_dims=1), scores
