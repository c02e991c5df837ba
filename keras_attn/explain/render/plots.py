"""The views as a matplotlib figure. Only `plot` imports this module."""

import itertools

import numpy as np
from matplotlib.figure import Figure

from keras_attn.explain.render.canvas import (
    GREY,
    INK,
    LARGE,
    NORMAL,
    ORANGE,
    SKY,
    SMALL,
    WIDTH,
    Canvas,
    runs_leftward,
    stands_upright,
)
from keras_attn.explain.render.fitting import Axis, Fitted, fitted, shortened
from keras_attn.explain.render.plot_series import series
from keras_attn.explain.views import Card, Document, Matrices, Overlay, Series, ShadedText, shades
from keras_attn.explain.words import Word, as_text

_MOST_INPUTS = 50
_LINE, _GUTTER, _CELL, _THUMBNAIL, _PICTURE = 19, 60, 16, 52, 145  # In points.
_POINTS_PER_PIXEL = 2 / 3
_LUMINOSITY = (0.3, 0.59, 0.11)  # Of red, green and blue, as in CSS.


def draw(cards: list[Card], heads: bool) -> Figure:
    """The cards, one under another."""
    if not 0 < len(cards) <= _MOST_INPUTS:
        raise ValueError(
            f"A plot holds 1 to {_MOST_INPUTS} inputs, but there are {len(cards):,}. Plot a "
            "slice, such as `explanations[:5].plot()`, or use `save_html`."
        )
    canvas = Canvas()
    for card in cards:
        canvas.y += 14 if canvas.y else 0
        _header(canvas, card)
        for view in card.views:
            match view:
                case ShadedText():
                    _shaded_text(canvas, view)
                case Document():
                    _document(canvas, view)
                case Matrices() if heads or not view.folded:
                    _matrices(canvas, view, heads)
                case Overlay():
                    _overlay(canvas, view)
                case Series():
                    series(canvas, view)
    return canvas.finish()


def _header(canvas: Canvas, card: Card) -> None:
    canvas.paragraph(card.title, LARGE, INK)
    canvas.paragraph(card.note, SMALL, GREY)
    canvas.y += 3


def _title(canvas: Canvas, title: str) -> None:
    if title:
        canvas.y += 6
        canvas.paragraph(title, SMALL, GREY)
        canvas.y += 3


def _shaded_text(canvas: Canvas, view: ShadedText) -> None:
    _title(canvas, view.title)
    named = len(view.rows) > 1
    for name, depths in zip(view.rows, view.shades(), strict=True):
        if named:
            canvas.write(0, canvas.y + _LINE / 2, name, SMALL, color=GREY)
        _words(canvas, _GUTTER * named, view.words, depths, view.marked)


def _document(canvas: Canvas, view: Document) -> None:
    _title(canvas, view.title)
    for (words, weight, _), (depth, depths) in zip(view.sentences, view.shades(), strict=True):
        top = canvas.y
        _words(canvas, _GUTTER, words, depths, np.zeros(len(words), bool))
        canvas.box(0, top + 1, _GUTTER - 14, canvas.y - top - 2, facecolor=(*SKY, float(depth)))
        canvas.write(_GUTTER - 18, top + _LINE / 2, f"{weight:.1%}", SMALL, ha="right")


def _words(
    canvas: Canvas, left: float, words: list[Word], depths: np.ndarray, marked: np.ndarray
) -> None:
    """Shaded words in lines, which start at the right if their script does."""
    leftward = bool(runs_leftward(as_text(words)))
    widths = [canvas.measure(word.text, NORMAL) + 2 for word in words]
    for line in _wrapped(words, widths, WIDTH - left):
        along, before = 0.0, None
        for index in _in_drawing_order(words, line, leftward):
            along += 0 if before is None else 3 * words[max(before, index)].spaced
            width, before = widths[index], index
            x = WIDTH - along - width if leftward else left + along
            canvas.box(x, canvas.y + 2, width, _LINE - 3, facecolor=(*ORANGE, float(depths[index])))
            canvas.write(x + 1, canvas.y + _LINE / 2, words[index].text, NORMAL)
            if marked[index]:
                canvas.box(x, canvas.y + _LINE - 2.5, width, 1.5, facecolor=INK)
            along += width
        canvas.y += _LINE


def _wrapped(words: list[Word], widths: list[float], room: float) -> list[list[int]]:
    lines: list[list[int]] = []
    used = float("inf")
    for index, (word, width) in enumerate(zip(words, widths, strict=True)):
        used += width + 3 * word.spaced
        if used > room:
            lines.append([])
            used = width
        lines[-1].append(index)
    return lines


def _in_drawing_order(words: list[Word], line: list[int], leftward: bool) -> list[int]:
    """Reverse each run of words that goes against the line, such as English inside Arabic."""
    order = []
    for way, run in itertools.groupby(line, lambda index: runs_leftward(words[index].text)):
        order += list(run)[:: -1 if way == (not leftward) else 1]
    return order


def _matrices(canvas: Canvas, view: Matrices, heads: bool) -> None:
    fit = fitted(view)
    _title(canvas, view.title if heads or view.layers else "")
    canvas.paragraph(fit.note, SMALL, GREY)
    right, top = _labelled_matrix(canvas, fit)
    if heads and (view.weights.shape[:2] != (1, 1) or fit.rollout is not None):
        canvas.y = max(canvas.y, _head_grid(canvas, right + 20, top, fit, view.head_name))


def _labelled_matrix(canvas: Canvas, fit: Fitted) -> tuple[float, float]:
    """Draw the mean of all layers and heads. Returns its top right corner."""
    (rows, height), (columns, width) = map(_labels, (fit.rows, fit.columns))
    left, above = (max(canvas.measure(x, SMALL) for _, x in side) + 6 for side in (rows, columns))
    top = canvas.y + (16 if fit.columns.ticks else max(above, 16))
    if fit.columns.ticks:
        left = max(left, above / 2)
    for along, text in rows:
        canvas.write(left - 4, top + along, text, SMALL, ha="right")
    for along, text in columns:
        if fit.columns.ticks:
            canvas.write(left + along, top - 8, text, SMALL, ha="center")
        else:
            _column_label(canvas, left + along, top - 4, text)
    canvas.heat(left, top, width, height, fit.clipped(fit.weights.mean(axis=(0, 1))))
    canvas.y = top + height
    return left + width, top


def _labels(axis: Axis) -> tuple[list[tuple[float, str]], float]:
    """Where each label stands along the axis, and the axis's length."""
    cell = axis.cell * _POINTS_PER_PIXEL if axis.ticks else _CELL
    marks = axis.ticks or enumerate(axis.labels)
    return [((index + 0.5) * cell, shortened(x)) for index, x in marks], cell * len(axis.labels)


def _column_label(canvas: Canvas, x: float, bottom: float, text: str) -> None:
    if not stands_upright(text):
        canvas.write(x, bottom, text, SMALL, rotation=90, rotation_mode="anchor")
        return
    for place, sign in enumerate(reversed(text)):
        canvas.write(x, bottom - (place + 0.5) * SMALL, sign, SMALL, ha="center")


def _head_grid(canvas: Canvas, x: float, y: float, view: Fitted, head_name: str) -> float:
    """A row of small pictures for each layer, and one for the rollout. Returns the bottom."""
    rows = {f"layer {number}": layer for number, layer in enumerate(view.weights, 1)}
    if view.rollout is not None:
        rows["rollout"] = view.rollout[None]
    lefts = x + 40 + (_THUMBNAIL + 5) * np.arange(view.weights.shape[1])
    for number, left in enumerate(lefts, 1):
        canvas.write(
            left + _THUMBNAIL / 2, y - 8, f"{head_name} {number}", SMALL, color=GREY, ha="center"
        )
    for name, layer in rows.items():
        canvas.write(x, y + _THUMBNAIL / 2, name, SMALL, color=GREY)
        for left, weights in zip(lefts, layer, strict=False):
            canvas.heat(left, y, _THUMBNAIL, _THUMBNAIL, view.clipped(weights))
        y += _THUMBNAIL + 5
    return y


def _overlay(canvas: Canvas, view: Overlay) -> None:
    _title(canvas, view.title)
    height = _PICTURE * view.image.shape[0] / view.image.shape[1]
    across = WIDTH // _PICTURE
    grey = np.repeat((view.image @ _LUMINOSITY).round().astype("uint8")[..., None], 3, axis=2)
    tiles = [("", [view.image])] * view.has_colour
    for caption, weights in zip(view.captions, view.weights, strict=True):
        veil = np.dstack([np.broadcast_to(ORANGE, (*weights.shape, 3)), 0.7 * shades(weights)])
        tiles.append((caption, [grey, veil]))
    for place, (caption, layers) in enumerate(tiles):
        x, y = (place % across) * (_PICTURE + 10), canvas.y + (place // across) * (height + _LINE)
        for pixels in layers:
            canvas.picture(x, y, _PICTURE, height, pixels)
        canvas.write(x + _PICTURE / 2, y + height + 9, shortened(caption), SMALL, ha="center")
    canvas.y += -(-len(tiles) // across) * (height + _LINE)
