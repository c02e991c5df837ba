"""A series in a plot: a lane for each channel and each track, all on one axis of steps."""

import numpy as np

from keras_attn.explain.render import fitting
from keras_attn.explain.render.canvas import GREY, INK, RULE, SMALL, WIDTH, Canvas
from keras_attn.explain.views import Series, Track, shades

_LEFT, _BARS, _TINY = 60, 40, 8
_ROOM = WIDTH - _LEFT


def series(canvas: Canvas, view: Series) -> None:
    """Draw the lanes from the top down."""
    view, note = fitting.fitted_series(view)
    step = _ROOM / len(view.steps)
    height = 84 if len(view.channels) < 3 else 34
    for name, values in zip(view.channels, view.values.T, strict=True):
        bottom = _lane(canvas, name, INK, fitting.range_labels(values), height)
        steps, heights = fitting.line(values)
        canvas.line(_LEFT + (steps + 0.5) * step, bottom - 2 - (height - 4) * heights)
    for track in view.tracks:
        _track(canvas, track, step)
    for place, text in fitting.ticks(view.steps, 1.5 * step):
        x = _LEFT + (place + 0.5) * step
        canvas.box(x - 0.3, canvas.y, 0.6, 3, facecolor=GREY)
        canvas.write(x, canvas.y + 9, text, _TINY, color=GREY, ha="center")
    canvas.y += 16
    canvas.paragraph(note, SMALL, GREY)


def _lane(canvas: Canvas, title: str, colour: str, scale: list[str], height: float) -> float:
    """A heading, two axes and their scale. Returns the bottom."""
    canvas.write(_LEFT, canvas.y + 11, fitting.shortened(title, 110), SMALL, color=colour)
    top, canvas.y = canvas.y + 20, canvas.y + 20 + height
    canvas.box(_LEFT - 0.7, top, 0.7, height, facecolor=RULE)
    canvas.box(_LEFT, canvas.y, _ROOM, 0.7, facecolor=RULE)
    for y, text in zip((top + 4, canvas.y - 4), scale, strict=True):
        _scale_label(canvas, y, text)
    return canvas.y


def _scale_label(canvas: Canvas, y: float, text: str) -> None:
    letters = next(n for n in range(14, 0, -1) if _fits(canvas, fitting.shortened(text, n)))
    canvas.write(_LEFT - 4, y, fitting.shortened(text, letters), _TINY, color=GREY, ha="right")


def _fits(canvas: Canvas, text: str) -> bool:
    return canvas.measure(text, _TINY) <= _LEFT


def _track(canvas: Canvas, track: Track, step: float) -> None:
    bottom = _lane(canvas, track.title, GREY, [f"{track.weights.max():.2g}", "0"], _BARS)
    heights = shades(fitting.peaks(track.weights, _ROOM))
    edges = np.clip(_LEFT + step * np.linspace(*track.extent, len(heights) + 1), _LEFT, WIDTH)
    canvas.bars(edges, bottom, _BARS * heights, fitting.bar_gap(len(heights)) * _ROOM)
    if not track.rows:
        return
    pixels, labelled = fitting.strip_labels(track.rows)
    top, row = bottom + 4, 0.7 * pixels
    inside = np.flatnonzero(np.diff(edges) > 0)  # A last patch may run past the series.
    strip = fitting.peaks(track.row_weights, _ROOM)[:, inside]
    canvas.heat(edges[0], top, edges[-1] - edges[0], row * len(track.rows), strip)
    for number, name in labelled:
        _scale_label(canvas, top + (number + 0.5) * row, name)
    canvas.y = top + row * len(track.rows)
