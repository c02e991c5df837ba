"""What leads each card: the model's answer, and the scores of what decided it."""

import itertools
import math
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attn.explain.gated import Input
from keras_attn.explain.gradients import as_floats
from keras_attn.explain.images import as_pictures, is_pictures
from keras_attn.explain.naming import Names, Steps, Subject, placed
from keras_attn.explain.overlays import mosaic
from keras_attn.explain.targets import Target, has_default, target_of
from keras_attn.explain.views import Overlay, Series, ShadedText, View
from keras_attn.explain.words import Word, as_words, sum_by_word

_MOST_CELLS = 56  # Along an image. Single pixels' scores are too speckled to read.
_MOST_FEATURES = 100


class Answer(NamedTuple):
    """What the model said of one row. The scores speak for `subject`, or raise it if a number."""

    title: str
    note: str
    prediction: Any
    probability: float | None
    subject: str
    is_class: bool


def answers(
    model: keras.Layer, outputs: Any, target: Any, labels: list[str] | None
) -> tuple[Target, list[Answer]] | None:
    """None if the output is many numbers, of which no `target` chooses one."""
    if target is None and not has_default(outputs):
        return None
    number = target_of(outputs, target).number if isinstance(target, dict) else 0
    output = as_floats(keras.tree.flatten(outputs)[number])
    values = output.reshape(len(output), -1)
    chances = _probabilities(model, values, labels) if has_default(output) else None
    width = (output.shape[1:] or (1,))[-1] if chances is None else chances.shape[1]
    if labels is not None and len(labels) != width:
        raise ValueError(f"`labels` must name each of the {width} outputs. Received: {len(labels)}")
    if chances is None:
        chosen = target_of(outputs, target)
        rows = zip(output, chosen.cells, strict=True)
        return chosen, [_number(np.atleast_1d(x), cell, labels) for x, cell in rows]

    names = labels or [f"class {n}" for n in range(width)]
    classes = target_of(
        chances, next(iter(target.values())) if isinstance(target, dict) else target
    )
    found = []
    for row, cell in zip(chances, classes.cells, strict=True):
        best, note = row.argmax(), f"probability {row.max():.2f}"
        note += f" · {names[cell]} has {row[cell]:.2f}" * int(cell != best)
        found.append(Answer(names[best], note, names[best], float(row[best]), names[cell], True))
    if values.shape[1] == 1:  # What speaks for the first of two classes lowers the one output.
        return Target(number, 0 * classes.cells, 2.0 * classes.cells - 1), found
    return classes._replace(number=number), found


def _probabilities(model: Any, values: np.ndarray, labels: list[str] | None) -> np.ndarray | None:
    """`(rows, classes)`, if the outputs are probabilities or the loss takes them for logits."""
    loss, last = getattr(model, "loss", None), model
    while getattr(last, "layers", None):
        last = last.layers[-1]
    is_sigmoid = getattr(last, "activation", None) is keras.activations.sigmoid
    is_pair = values.shape[1] == 1 and len(labels or ()) == 2
    are_shares = not ((values < 0) | (values > 1)).any()
    if getattr(loss, "from_logits", False) or (is_pair and not are_shares):
        is_binary = values.shape[1] == 1 or "Binary" in type(loss).__name__
        values = as_floats((keras.ops.sigmoid if is_binary else keras.ops.softmax)(values))
    elif not are_shares or not (
        is_sigmoid or is_pair or (values.shape[1] > 1 and np.allclose(values.sum(1), 1, 0.02))
    ):
        return None
    is_single = values.shape[1] == 1 and len(labels or ()) != 1
    return np.concatenate([1 - values, values], axis=1) if is_single else values


def _number(output: np.ndarray, cell: int, labels: list[str] | None) -> Answer:
    *steps, column = map(int, np.unravel_index(cell, output.shape))
    name = labels[column] if labels else f"output {column}" if output.shape[-1] > 1 else "output"
    name += f" at step {', '.join(map(str, steps))}" * (math.prod(output.shape[:-1]) > 1)
    value = float(output.flat[cell])
    shown = f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
    is_class = bool(labels) and output.ndim == 1 and len(output) > 1
    return Answer(f"{name} = {shown}", "", name if is_class else value, None, name, False)


def reason_views(
    inputs: list[Input],
    scores: list[np.ndarray],
    row: int,
    subject: Subject,
    tokens: list[Names],
    titles: list[str],
) -> list[View]:
    """Words, a series, an overlay, or a table's values. The `tokens` that fit are used up."""
    views: list[View] = []
    features: list[tuple[Word, float]] = []
    for one, score, title in zip(inputs, (x[row] for x in scores), titles, strict=True):
        values, is_ids = np.atleast_1d(one.values[row]), one.embedded
        if not (one.free[row].any() or is_ids):
            continue
        is_series = subject.series is not None and values.shape[:1] == subject.series.shape[:1]
        steps = values.shape if is_ids else values.shape[:1]
        real = (values != one.padding).ravel()
        real = real if is_ids else one.free[row].reshape(len(values), -1).any(axis=1)
        names = None if is_series or (values.ndim > 2 and not is_ids) else _names(tokens, real)
        if not is_ids and (is_pictures(values) or (subject.image is not None and values.ndim > 1)):
            views.append(_overlay(values, score, subject.image, title))
        elif is_ids or (names and values.ndim > 1):
            by_step = score.reshape(math.prod(steps), -1).sum(axis=1)
            views.append(_words(names, real | (by_step != 0), by_step, title))
        elif one.lookup is not None:  # Counts of words.
            words = as_words(map(str, one.lookup.get_vocabulary()))
            features += itertools.compress(zip(words, score, strict=False), values != 0)
        elif values.ndim == 1 and not is_series and (names or len(values) <= _MOST_FEATURES):
            numbers = [f"{title or 'feature'} {n}" for n in range(len(values))]
            labels = [x.text for x in names] if names else numbers if values[1:].size else [title]
            texts = (f"{x or 'input'}={y:.4g}" for x, y in zip(labels, values, strict=True))
            features += zip(as_words(texts), np.atleast_1d(score), strict=True)
        else:
            views.append(_series(np.where(one.free[row], values, np.nan), score, subject))
    if features:
        found = np.array([score for _, score in features])
        views.append(ShadedText([word for word, _ in features], {"score": found}))
    views = [x for x in views if not isinstance(x, ShadedText) or x.words]
    # One scale for all, so that they compare.
    scale = max((x.largest for x in views if isinstance(x, ShadedText)), default=0) or 1
    return [x._replace(scale=scale) if isinstance(x, ShadedText) else x for x in views]


def _names(tokens: list[Names], real: np.ndarray) -> Names | None:
    for number, names in enumerate(tokens):
        if found := placed([names], real[None], []):
            del tokens[number]
            return found[0]
    return None


def _words(names: Names | None, shown: np.ndarray, scores: np.ndarray, title: str) -> ShadedText:
    words = Steps.of(shown, names).words
    return ShadedText(words, {"score": sum_by_word(scores[shown], words)}, title)


def _series(values: np.ndarray, scores: np.ndarray, subject: Subject) -> Series:
    values, scores = (x.reshape(len(x), -1) for x in (values, scores))
    count, steps = values.shape[1], [str(step) for step in range(len(values))]
    channels = [f"channel {n}" for n in range(count)] if count > 1 else ["series"]
    if subject.series is not None and subject.series.shape == values.shape:
        values = np.where(np.isnan(values), np.nan, subject.series)
        channels, steps = list(subject.channels), subject.steps or steps
    first, last = np.flatnonzero(~np.isnan(values).all(axis=1) | scores.any(axis=1))[[0, -1]]
    kept = slice(first, last + 1)
    return Series(values[kept], channels, steps[kept], [], scores[kept])


def _overlay(values: np.ndarray, scores: np.ndarray, image: Any, title: str) -> Overlay:
    image = as_pictures(np.nan_to_num(values[None]))[0] if image is None else image
    scores = scores.sum(axis=-1) if scores.ndim == image.ndim else scores
    captions, maps = [""], scores[None]
    if image.ndim == 4 and scores.ndim == 3:
        totals = np.broadcast_to(scores.mean(axis=(1, 2), keepdims=True), scores.shape)
        captions, maps = (
            ["each image as a whole", "its parts"],
            np.stack([mosaic(totals), mosaic(scores)]),
        )
    step = -(-max(scores.shape[-2:]) // _MOST_CELLS)
    for axis in (1, 2):
        maps = np.add.reduceat(maps, np.arange(0, maps.shape[axis], step), axis)
    is_bag = image.ndim == 4
    return Overlay(mosaic(image) if is_bag else image, captions, maps, title, True, is_bag)
