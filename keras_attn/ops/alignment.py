"""Alignments: how scores, with hidden keys already pushed far down, become weights.

Each returns the weights and, where an estimator needs them, statistics of its sample.
"""

from collections.abc import Callable

from keras import ops

from keras_attn.ops import backend
from keras_attn.ops.noise import vary_seed
from keras_attn.ops.tensors import Tensor, dtype_of, shape_of

HIDDEN = -1e30
"""Added to a hidden key's score. Finite, because a row of -inf would make the softmax NaN."""

FAR_ENOUGH = 20.0
"""A score this far below another has 2e-9 of its weight, which float32 cannot tell from none."""


def _with_a_spare_key(scores: Tensor) -> Tensor:
    return ops.pad(scores, [(0, 0), (0, 0), (0, 0), (0, 1)], constant_values=HIDDEN)


def _choose(scores: Tensor, seed: Tensor | None) -> Tensor:
    """One-hot: a sample from `softmax(scores)`, or the best key when there is no seed."""
    if seed is not None:
        noise = ops.maximum(backend.uniform(shape_of(scores), vary_seed(seed, stream=1)), 1e-20)
        scores = scores - ops.cast(ops.log(-ops.log(noise)), dtype_of(scores))
    keys = ops.arange(shape_of(scores)[-1], dtype="int32")
    if not scores.shape[-1]:  # There may be no keys, which `argmax` refuses.
        scores = _with_a_spare_key(scores)
    # Of integers: Keras's `argmax` of floats takes an op that TFLite lacks.
    highest = ops.max(scores, -1, keepdims=True, initial=-float("inf"))  # There may be no queries.
    best = ops.argmax(ops.cast(scores >= highest, "int32"), -1)
    return ops.cast(ops.equal(keys, ops.expand_dims(best, -1)), dtype_of(scores))


def soft(scores: Tensor, seed: Tensor | None) -> tuple[Tensor, None]:
    if scores.shape[-1] in (0, 1):  # Keras warns of a softmax over one entry, which is fine here.
        return ops.exp(scores - scores), None
    if dtype_of(scores) == "float64" and scores.shape[-1] is None:
        # There may be no keys, on which TensorFlow's gradient fails in this dtype.
        return ops.softmax(_with_a_spare_key(scores))[..., :-1], None
    return ops.softmax(scores), None


def sparsemax(scores: Tensor, seed: Tensor | None) -> tuple[Tensor, None]:
    """`max(e - τ, 0)`, with the τ that makes the sum 1 (Martins and Astudillo 2016)."""
    return _above_threshold(scores, lambda count, total, _: (total - 1) / count), None


def entmax15(scores: Tensor, seed: Tensor | None) -> tuple[Tensor, None]:
    """`max(e / 2 - τ, 0)²`, with the τ that makes the sum 1 (Peters et al. 2019)."""

    def threshold(count: Tensor, total: Tensor, squares: Tensor) -> Tensor:
        spread = squares - total * total / count
        return total / count - ops.sqrt(ops.maximum(1 - spread, 1e-12) / count)

    return ops.square(_above_threshold(scores / 2, threshold)), None


def _above_threshold(scores: Tensor, threshold: Callable) -> Tensor:
    """`max(scores - τ, 0)`, where τ follows from the count, sum and sum of squares of those above.

    Sorting finds which those are. τ is then computed from them alone, which gives it its gradient.
    """
    if scores.shape[-1] == 0:
        return scores
    dtype = dtype_of(scores)
    top = ops.max(ops.stop_gradient(scores), axis=-1, keepdims=True, initial=-float("inf"))
    near = ops.maximum(scores - top, -2.0)  # τ is at least -1, and a hidden score would overflow.

    fixed = ops.stop_gradient(near)
    falling = -ops.sort(-fixed, axis=-1)
    counts = ops.cast(ops.arange(shape_of(scores)[-1], dtype="int32") + 1, dtype)
    tried = threshold(counts, ops.cumsum(falling, axis=-1), ops.cumsum(falling * falling, axis=-1))
    found = ops.max(ops.where(tried < falling, tried, -2.0), axis=-1, keepdims=True, initial=-2.0)

    above = ops.cast(fixed > found, dtype)
    count, *sums = (ops.sum(above * x, axis=-1, keepdims=True) for x in (1.0, near, near * near))
    return above * ops.relu(near - threshold(ops.maximum(count, 1.0), *sums))


ALIGNMENTS = {"softmax": soft, "sparsemax": sparsemax, "entmax15": entmax15}


def straight_through(scores: Tensor, seed: Tensor | None) -> tuple[Tensor, None]:
    """One key forward, the softmax's gradient backward."""
    probabilities, _ = soft(scores, seed)
    return _choose(scores, seed) + (probabilities - ops.stop_gradient(probabilities)), None


def reinforce(scores: Tensor, seed: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """One sampled key, and `(batch, heads, queries, 2)`: its log probability and the entropy."""
    if seed is None:
        return straight_through(scores, seed)
    choice = ops.stop_gradient(_choose(scores, seed))
    # The floor keeps a hidden key's huge logarithm out of the entropy's gradient.
    logs = ops.maximum(ops.log_softmax(scores), -80.0)
    log_chosen = ops.sum(choice * logs, axis=-1)
    entropy = -ops.sum(ops.exp(logs) * logs, axis=-1)
    return choice, ops.stack([log_chosen, entropy], axis=-1)
