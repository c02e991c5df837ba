"""Whether each method's highest scores are on what a model's output rests on."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attn.explain.attribution import METHODS, check_baseline, evaluate, outputs_of, scores_of
from keras_attn.explain.batches import batches, with_strings
from keras_attn.explain.gated import Gated
from keras_attn.explain.relevance import NoAttention
from keras_attn.explain.render.markup import tag
from keras_attn.explain.targets import Target, target_of
from keras_attn.layers.core import checks

_RANDOM_DRAWS = 5


class Effect(NamedTuple):
    """Means over the rows, in the output's units. Higher is more faithful.

    Attributes:
        deletion: How far the output moves towards the baseline's without the top-scoring parts.
        insertion: How far it moves from the baseline's when they alone are put back.
    """

    deletion: float
    insertion: float


class Faithfulness(dict[str, Effect]):
    """An `Effect` for each method, the best deletion first, and for "random". It is a table."""

    caption = ""

    def __repr__(self) -> str:
        lines = (f"{name:<22}{first:>10}{second:>11}" for name, first, second in self._cells())
        return "\n".join([*lines, self.caption])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        head, *body = self._cells()
        rows = (tag("tr", *(tag("td", x) for x in row)) for row in body)
        table = tag("table", tag("tr", *(tag("th", x) for x in head)), *rows)
        return table + tag("p", self.caption)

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
        `insertion`. Given strings, one of this library's classifiers deletes whole words instead,
        and the result is the mean fall in the likeliest label's probability by `attention`, at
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
    wanted = [checks.option("methods", x, (*METHODS,)) for x in methods or METHODS]
    random = np.random.default_rng(checks.seed(seed))
    found: dict[str, list[np.ndarray]] = {}
    for batch in batches(with_strings(model, inputs), None):
        gated = Gated.of(model, batch, baseline)
        check_baseline(gated, "occlusion")
        chosen = target_of(outputs_of(gated), target)
        free = np.concatenate([x.free.reshape(len(gated), -1) for x in gated.inputs], axis=1)
        whole, none = (_output(gated, chosen, np.full(free.shape, x)) for x in (True, False))
        # An output below the baseline's is explained by what lowered it.
        chosen = chosen._replace(signs=np.where(whole < none, -1, 1))
        for name in [*wanted, *["random"] * _RANDOM_DRAWS]:
            try:
                scores = [0 * free] if name == "random" else scores_of(gated, chosen, name)
            except NoAttention:
                if methods:
                    raise
                continue
            top = _top(
                np.concatenate([x.reshape(len(x), -1) for x in scores], 1), free, share, random
            )
            deletion = whole * chosen.signs - _output(gated, chosen, ~top)
            insertion = _output(gated, chosen, top) - none * chosen.signs
            found.setdefault(name, []).append(np.stack([deletion, insertion], axis=1))
    effects = {name: Effect(*np.concatenate(x).mean(axis=0).tolist()) for name, x in found.items()}
    table = Faithfulness(sorted(effects.items(), key=lambda x: (x[0] == "random", -x[1].deletion)))
    table.caption = (
        f"The mean change in the output when the top {share:.0%} of each input is deleted, or is "
        "alone put back. Higher is better."
    )
    return table


def _top(scores: np.ndarray, free: np.ndarray, share: float, random: Any) -> np.ndarray:
    """True at each row's highest scores. Ties fall at random."""
    ranks = np.lexsort((random.random(scores.shape), -scores, ~free)).argsort(axis=1)
    return ranks < np.maximum(np.round(share * free.sum(axis=1, keepdims=True)), 1)


def _output(gated: Gated, target: Target, kept: np.ndarray) -> np.ndarray:
    """`kept` has a row's inputs in one line."""
    shapes = [x.values.shape for x in gated.inputs]
    parts = np.split(kept, np.cumsum([np.prod(x[1:], dtype=int) for x in shapes])[:-1], axis=1)
    gates = [x.reshape(shape) for x, shape in zip(parts, shapes, strict=True)]
    return evaluate(gated, target, np.arange(len(gated)), lambda at: [x[at] for x in gates])[0]
