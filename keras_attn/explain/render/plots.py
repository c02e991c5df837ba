"""The views as a matplotlib figure. Only `plot` imports this module."""

import itertools
import textwrap

import numpy as np
from matplotlib.figure import Figure

from keras_attn.explain.render.canvas import GREY, INK, Canvas, runs_leftward, stands_upright
from keras_attn.explain.views import Card, Document, Matrices, Overlay, ShadedText, shades
from keras_attn.explain.words import Word, as_text

_ORANGE, _SKY = (230 / 255, 159 / 255, 0.0), (86 / 255, 180 / 255, 233 / 255)  # The page's.
_MOST_INPUTS = 50
_LONGEST_LABEL = 24  # In characters. The rest are in points.
_WIDTH, _LINE, _GUTTER, _CELL, _THUMBNAIL, _PICTURE = 620, 19, 60, 16, 52, 145
_LARGE, _NORMAL, _SMALL = 12, 11, 9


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
    return canvas.finish()


def _header(canvas: Canvas, card: Card) -> None:
    _paragraph(canvas, card.title, _LARGE, INK)
    _paragraph(canvas, card.note, _SMALL, GREY)
    canvas.y += 3


def _paragraph(canvas: Canvas, text: str, size: int, colour: str) -> None:
    fitting = int(len(text) * _WIDTH / max(canvas.measure(text, size), 1)) if text else 1
    for line in textwrap.wrap(text, max(fitting, 1)):
        canvas.write(0, canvas.y + 0.75 * size, line, size, color=colour)
        canvas.y += 1.5 * size


def _shaded_text(canvas: Canvas, view: ShadedText) -> None:
    named = len(view.rows) > 1
    for name, depths in zip(view.rows, view.shades(), strict=True):
        if named:
            canvas.write(0, canvas.y + _LINE / 2, name, _SMALL, color=GREY)
        _words(canvas, _GUTTER * named, view.words, depths, view.marked)


def _document(canvas: Canvas, view: Document) -> None:
    for (words, weight, _), (depth, depths) in zip(view.sentences, view.shades(), strict=True):
        top = canvas.y
        _words(canvas, _GUTTER, words, depths, np.zeros(len(words), bool))
        canvas.box(0, top + 1, _GUTTER - 14, canvas.y - top - 2, facecolor=(*_SKY, float(depth)))
        canvas.write(_GUTTER - 18, top + _LINE / 2, f"{weight:.1%}", _SMALL, ha="right")


def _words(
    canvas: Canvas, left: float, words: list[Word], depths: np.ndarray, marked: np.ndarray
) -> None:
    """Shaded words in lines, which start at the right if their script does."""
    leftward = bool(runs_leftward(as_text(words)))
    widths = [canvas.measure(word.text, _NORMAL) + 2 for word in words]
    for line in _wrapped(words, widths, _WIDTH - left):
        along, before = 0.0, None
        for index in _in_drawing_order(words, line, leftward):
            along += 0 if before is None else 3 * words[max(before, index)].spaced
            width, before = widths[index], index
            x = _WIDTH - along - width if leftward else left + along
            canvas.box(
                x, canvas.y + 2, width, _LINE - 3, facecolor=(*_ORANGE, float(depths[index]))
            )
            canvas.write(x + 1, canvas.y + _LINE / 2, words[index].text, _NORMAL)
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
    if view.refusal():
        _paragraph(canvas, view.refusal(), _SMALL, GREY)
        return
    if heads:
        canvas.y += 6
        _paragraph(canvas, view.title, _NORMAL, GREY)
    right, top = _labelled_matrix(canvas, view)
    if heads and view.weights.shape[:2] != (1, 1):
        canvas.y = max(canvas.y, _head_grid(canvas, right + 20, top, view))


def _labelled_matrix(canvas: Canvas, view: Matrices) -> tuple[float, float]:
    """Draw the mean of all layers and heads. Returns its top right corner."""
    rows, columns = ([_shortened(text) for text in side] for side in (view.rows, view.columns))
    left, above = (max(canvas.measure(x, _SMALL) for x in side) + 6 for side in (rows, columns))
    top = canvas.y + above
    for index, text in enumerate(rows):
        canvas.write(left - 4, top + (index + 0.5) * _CELL, text, _SMALL, ha="right")
    for index, text in enumerate(columns):
        _column_label(canvas, left + (index + 0.5) * _CELL, top - 4, text)
    width, height = _CELL * len(columns), _CELL * len(rows)
    _heat(canvas, left, top, width, height, view.weights.mean(axis=(0, 1)))
    canvas.y = top + height
    return left + width, top


def _column_label(canvas: Canvas, x: float, bottom: float, text: str) -> None:
    if not stands_upright(text):
        canvas.write(x, bottom, text, _SMALL, rotation=90, rotation_mode="anchor")
        return
    for place, sign in enumerate(reversed(text)):
        canvas.write(x, bottom - (place + 0.5) * _SMALL, sign, _SMALL, ha="center")


def _head_grid(canvas: Canvas, x: float, y: float, view: Matrices) -> float:
    """A row of small pictures for each layer, and one for the rollout. Returns the bottom."""
    rows = {f"layer {number}": layer for number, layer in enumerate(view.weights, 1)}
    if view.rollout is not None:
        rows["rollout"] = view.rollout[None]
    lefts = x + 40 + (_THUMBNAIL + 5) * np.arange(view.weights.shape[1])
    for number, left in enumerate(lefts, 1):
        canvas.write(
            left + _THUMBNAIL / 2, y - 8, f"head {number}", _SMALL, color=GREY, ha="center"
        )
    for name, layer in rows.items():
        canvas.write(x, y + _THUMBNAIL / 2, name, _SMALL, color=GREY)
        for left, weights in zip(lefts, layer, strict=False):
            _heat(canvas, left, y, _THUMBNAIL, _THUMBNAIL, weights)
        y += _THUMBNAIL + 5
    return y


def _heat(
    canvas: Canvas, x: float, y: float, width: float, height: float, weights: np.ndarray
) -> None:
    canvas.picture(x, y, width, height, shades(weights), cmap="Blues", vmin=0, vmax=1)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _overlay(canvas: Canvas, view: Overlay) -> None:
    height = _PICTURE * view.image.shape[0] / view.image.shape[1]
    across = _WIDTH // _PICTURE
    for step, (caption, weights) in enumerate(zip(view.captions, view.weights, strict=True)):
        x, y = (step % across) * (_PICTURE + 10), canvas.y + (step // across) * (height + _LINE)
        veil = np.dstack([np.broadcast_to(_ORANGE, (*weights.shape, 3)), 0.7 * shades(weights)])
        for pixels in (view.image, veil):
            canvas.picture(x, y, _PICTURE, height, pixels)
        canvas.write(x + _PICTURE / 2, y + height + 9, _shortened(caption), _SMALL, ha="center")
    canvas.y += -(-len(view.weights) // across) * (height + _LINE)
