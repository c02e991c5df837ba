import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attn.explain.attribution import METHODS, NoAttention, evaluate, questions, scores_of
from keras_attn.explain.render.page import tag
from keras_attn.layers.core import checks

RANDOM_DRAWS = 5


class Effect(NamedTuple):
    """How far the output moves when the top parts are deleted, and when they alone are put back."""

    deletion: float
    insertion: float


class Faithfulness(dict[str, Effect]):
    """An `Effect` for each method, the best deletion first, and for "random". It is a table."""

    caption = ""

    def __repr__(self) -> str:
        lines = (f"{name:<22}{first:>10}{second:>11}" for name, first, second in self._cells())
        return "\n".join([*lines, self.caption])

    def _repr_html_(self) -> str:
        head, *body = self._cells()
        rows = (tag("tr", *(tag("th" if x is head else "td", y) for y in x)) for x in [head, *body])
        return tag("table", *rows) + tag("p", self.caption)

    def _cells(self) -> list[tuple[str, ...]]:
        rows = ((name, *(f"{x:.3f}" for x in effect)) for name, effect in self.items())
        return [("method", *Effect._fields), *rows]


def faithfulness(
    model: Any,
    inputs: Any,
    aspects: Any = None,
    *,
    share: float = 0.2,
    target: Any = None,
    baseline: Any = None,
    methods: Iterable[str] | None = None,
    seed: int = 0,
) -> Any:
    """Test each method of `attribute` on a model, by removing what it scores highest.

    Args:
        model, inputs, target, baseline: As in `attribute`. What is removed becomes the baseline.
        aspects: For the texts of an `AspectClassifier`. An aspect's own words are never deleted.
        share: The share of each row's ids or numbers to remove, rounded to at least one.
        methods: By default, all that apply to the model.
        seed: Seeds the random choices.

    Returns:
        A dict that prints as a table, from each method and "random" to its `deletion` and
        `insertion`: how far the output moves, on average, when the top parts are removed, and when
        they alone are put back. Given strings, one of this library's classifiers deletes whole
        words, and gives the mean fall in the likeliest label's probability by `attention`, at
        `random` and by `gradient` times input, and the number of `texts` that had a word to delete.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.set_weights([np.array([[3.0], [1.0]]), np.zeros(1)])
        >>> keras_attn.faithfulness(model, np.ones((1, 2)), baseline=0)["occlusion"]
        Effect(deletion=3.0, insertion=3.0)
    """
    share = checks.positive("share", checks.non_negative("share", share, below=1))
    has_ids = any("int" in str(getattr(x, "dtype", "")) for x in keras.tree.flatten(inputs))
    if hasattr(model, "faithfulness") and not has_ids:
        return model.faithfulness(inputs, aspects, share=share, seed=checks.seed(seed))
    if aspects is not None:
        raise ValueError("`aspects` is for an `AspectClassifier`. Pass several inputs in a list.")
    wanted = [checks.option("methods", x, METHODS) for x in methods or METHODS]
    random = np.random.default_rng(checks.seed(seed))
    found: dict[str, list[np.ndarray]] = {}
    for gated, chosen in questions(model, inputs, target, baseline, "occlusion"):
        output = functools.partial(evaluate, gated, chosen, np.arange(len(gated)))
        whole, none = output(lambda _: 1), output(lambda _: 0)
        signs = np.where(whole < none, -1, 1)  # Below the baseline's, what lowered it explains it.
        signed, free = chosen._replace(signs=signs), gated.free
        for name in [*wanted, *["random"] * RANDOM_DRAWS]:
            try:
                scores = 0 * free if name == "random" else scores_of(gated, signed, name)
            except NoAttention:
                if methods:
                    raise
                continue
            top = highest(scores, free, share, ties=random.random(free.shape))
            moves = whole - output((~top).__getitem__), output(top.__getitem__) - none
            found.setdefault(name, []).append((signs * moves).T)
    effects = {name: Effect(*np.concatenate(x).mean(axis=0).tolist()) for name, x in found.items()}
    table = Faithfulness(sorted(effects.items(), key=lambda x: (x[0] == "random", -x[1].deletion)))
    table.caption = (
        f"The mean change in the output when the top {share:.0%} of each input is deleted, or is "
        "alone put back. Higher is better."
    )
    return table


def highest(scores: np.ndarray, free: np.ndarray, share: float, ties: np.ndarray) -> np.ndarray:
    """True at that share of each row's free scores."""
    ranks = np.lexsort((ties, -scores, ~free)).argsort(axis=1)
    return free & (ranks < np.maximum(np.round(share * free.sum(axis=1, keepdims=True)), 1))
