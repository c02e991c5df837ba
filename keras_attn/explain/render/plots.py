"""The views as a matplotlib figure. Only `plot` imports this module."""

import io
import itertools
import textwrap
import unicodedata
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, transforms
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.textpath import text_to_path

from keras_attn.explain import views
from keras_attn.explain.render import fitting
from keras_attn.explain.views import Card, Line, Matrices, Overlay, Series, Text, shades, visible
from keras_attn.explain.words import as_text

_INK, _GREY, _RULE = "#1c2430", "#586272", "#d9dee5"  # As in page.css.
_ORANGE, _SKY = (230 / 255, 159 / 255, 0.0), (86 / 255, 180 / 255, 233 / 255)
_FOR, _AGAINST = (77 / 255, 184 / 255, 94 / 255), (176 / 255, 116 / 255, 230 / 255)
_ORANGES = LinearSegmentedColormap.from_list("attention", ["white", "#e69f00", "#6e3200"])
_LUMINOSITY = (0.3, 0.59, 0.11)  # Of red, green and blue, as in CSS.
_WIDTH, _MARGIN, _LINE, _WORDS, _GUTTER, _THUMBNAIL = 640, 7, 19, 11, 70, 60  # In points.
_MOST_INPUTS = 50
# Matplotlib's own font has Arabic and Hebrew, but no Chinese, Japanese or Korean.
_FALLBACK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Noto Sans SC", "Source Han Sans SC", "PingFang SC"),
    *("Hiragino Sans GB", "Microsoft YaHei", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei"),
    *("Droid Sans Fallback", "Arial Unicode MS"),
)
_STYLE: dict[Any, Any] = {
    **{"text.parse_math": False, "text.usetex": False, "text.color": _INK, "font.size": 9},
    **{"axes.edgecolor": _RULE, "axes.titlesize": 9, "axes.titlepad": 3, "axes.grid": False},
    **{"xtick.color": _GREY, "ytick.color": _GREY, "figure.facecolor": "white"},
}


class _Sheet(Figure):
    """Filled from the top, in points. Matplotlib's layout takes seconds for a few dozen panels."""

    def __init__(self) -> None:
        super().__init__()
        self.set_layout_engine("none")
        self.used, self.points = 4.0, transforms.Affine2D()

    def write(self, left: float, text: str, size: float, fill: Any = "none", **style: Any) -> float:
        """On the present line. Returns where the next text may start."""
        box = {"facecolor": fill, "edgecolor": style.pop("edge", "none"), "pad": 1.5}
        style |= {"size": size, "bbox": box, "transform": self.points + self.transFigure}
        self.text(left, -self.used - 13, visible(text), **style)
        return left + _width(text, size)

    def paragraph(self, text: str, size: float = 9, colour: str = _GREY) -> None:
        for line in textwrap.wrap(text, int(0.95 * _WIDTH * len(text) / _width(text, size)) or 1):
            self.write(_MARGIN, line, size, color=colour)
            self.used += size + 8

    def panel(self, left: float, width: float, height: float) -> Any:
        """From the present line down."""
        box = left, -self.used - height, width, height
        return self.add_axes(box, xticks=[], yticks=[], anchor="NW")

    def finish(self) -> None:
        self.set_size_inches(_WIDTH / 72, self.used / 72)
        self.points.scale(1 / _WIDTH, 1 / self.used).translate(0, 1)
        for axes in self.axes:
            axes.set_position(axes.get_position(original=True).transformed(self.points))

    def _repr_png_(self) -> bytes:  # Pyplot does not hold this figure, so a notebook needs telling.
        self.savefig(file := io.BytesIO(), format="png")
        return file.getvalue()


def draw(cards: list[Card], heads: bool) -> Figure:
    if not 0 < len(cards) <= _MOST_INPUTS:
        raise ValueError(
            f"A plot holds 1 to {_MOST_INPUTS} inputs, but there are {len(cards):,}. Plot a "
            "slice, such as `explanations[:5].plot()`, or use `save_html`."
        )
    installed = set(font_manager.get_font_names())
    fonts = [*matplotlib.rcParams["font.family"], *(x for x in _FALLBACK_FONTS if x in installed)]
    with matplotlib.rc_context(_STYLE | {"font.family": fonts}):
        sheet = _Sheet()
        for card in cards:
            sheet.paragraph(card.title, 14, _INK)
            sheet.paragraph(card.note)
            key = zip(card.key, (_FOR, _AGAINST), strict=False)
            _part(sheet, views.DECIDED, key, card.reasons, heads)
            _part(sheet, views.LOOKED, [("attention", _ORANGE)], card.views, heads)
            sheet.used += 10
        sheet.finish()
    return sheet


def _part(sheet: _Sheet, title: str, key: Any, shown: Any, heads: bool) -> None:
    if shown:
        sheet.used += 3
        left = sheet.write(_MARGIN, title, 10.5)
        for text, colour in key:
            left = sheet.write(left + 10, fitting.shortened(text, 48), 9, (*colour, 0.7))
        sheet.used += _LINE + 2
    for view in (x for x in shown if heads or not getattr(x, "folded", False)):
        sheet.paragraph(getattr(view, "title", ""))
        match view:
            case Text():
                for line, (tint, depths) in zip(view.lines, view.shades(), strict=True):
                    sheet.write(_MARGIN, line.name, 9, (*_SKY, float(tint)))
                    _words(sheet, line, _colours(depths, bool(view.scale)))
            case Matrices():
                _matrices(sheet, view, heads)
            case Overlay():
                _overlay(sheet, view)
            case Series():
                _series(sheet, view)
        sheet.used += 4


def _colours(depths: np.ndarray, signed: bool, opacity: float = 1) -> np.ndarray:
    """With a last axis of red, green, blue and opacity."""
    depths = np.asarray(depths, "float64")[..., None]
    hues = np.where(depths < 0, _AGAINST, _FOR if signed else _ORANGE)
    return np.concatenate([hues, opacity * abs(depths)], axis=-1)


def _width(text: str, size: float = 9) -> float:
    """With the room around it."""
    font = font_manager.FontProperties(size=size)
    return 1.03 * text_to_path.get_text_width_height_descent(visible(text), font, False)[0] + 4


def _words(sheet: _Sheet, line: Line, colours: np.ndarray) -> None:
    """In lines, which start at the right if their script does."""
    words, start = line.words, _GUTTER if line.name else _MARGIN
    leftward = bool(_runs_leftward(as_text(words)))
    widths = [_width(word.label, _WORDS) for word in words]
    rows: list[list[int]] = [[]]
    for index, width in enumerate(widths):
        if rows[-1] and start + sum(widths[x] for x in rows[-1]) + width > _WIDTH - _MARGIN:
            rows.append([])
        rows[-1].append(index)
    for row in rows:
        # Reverse each run of words that goes against the line, such as English inside Arabic.
        runs = itertools.groupby(row, lambda index: _runs_leftward(words[index].text))
        order = [x for way, run in runs for x in list(run)[:: -1 if way == (not leftward) else 1]]
        left = _WIDTH - _MARGIN - sum(widths[x] for x in row) if leftward else start
        for index in order[:: -1 if leftward else 1]:
            edge = _INK if words[index].marked else "none"
            left = sheet.write(left, words[index].label, _WORDS, tuple(colours[index]), edge=edge)
        sheet.used += _LINE


def _runs_leftward(text: str) -> bool | None:
    """Whether the first letter is of a right-to-left script. None if there is no letter."""
    kinds = (unicodedata.bidirectional(sign) for sign in text)
    return next((kind != "L" for kind in kinds if kind in ("L", "R", "AL")), None)


def _label(axis: Any, marks: Any, offset: float = 0, letters: int = 24, **style: Any) -> None:
    places, texts = zip(*marks, strict=True)
    labels = [visible(fitting.shortened(text, letters)) for text in texts]
    axis.set_ticks(np.add(places, offset), labels, **style)


def _heat(axes: Any, weights: np.ndarray, is_long: bool = False, **style: Any) -> None:
    """The largest weight is the deepest orange; or if `is_long`, a typical row's largest."""
    top = (is_long and np.sort(weights.max(axis=1))[len(weights) // 2]) or np.inf
    depths = shades(np.minimum(weights, top))
    axes.imshow(depths, cmap=_ORANGES, vmin=0, vmax=1, aspect="auto", **style)


def _matrices(sheet: _Sheet, view: Matrices, heads: bool) -> None:
    view, (down, across), is_long, note = fitting.fitted(view)
    sheet.paragraph(note)
    rows, columns = (list(x.ticks or enumerate(x.labels)) for x in (down, across))
    left, above = (max(_width(fitting.shortened(x)) for _, x in y) for y in (rows, columns))
    left, above = (max(left, above / 2), 12) if across.ticks else (left, above)
    cell = min(0.7 * across.cell, (_WIDTH - left - 30) / len(across.labels))
    sheet.used += above + 6
    axes = sheet.panel(left + 10, cell * len(across.labels), 0.7 * down.cell * len(down.labels))
    sheet.used += 0.7 * down.cell * len(down.labels) + 4
    _heat(axes, view.weights.mean(axis=(0, 1)), is_long)
    axes.tick_params(labeltop=True, labelbottom=False, length=0, labelcolor=_INK)
    _label(axes.yaxis, rows)
    turned: dict[str, Any] = {} if across.ticks else {"rotation": 90, "size": min(9, cell)}
    _label(axes.xaxis, columns, **turned)
    layers = {f"layer {number}": layer for number, layer in enumerate(view.weights, 1)}
    layers |= {} if view.rollout is None else {"rollout": view.rollout[None]}
    if heads and (len(layers), view.weights.shape[1]) != (1, 1):
        side = min(_THUMBNAIL, (_WIDTH - 30) / view.weights.shape[1])
        sheet.used += 16
        for name, layer in layers.items():
            for column, weights in enumerate(layer):
                axes = sheet.panel(24 + column * side, 0.9 * side, 0.9 * side)
                _heat(axes, weights, is_long)
                axes.set_title(f"{view.head_name} {column + 1}" * (name == "layer 1"), size=8)
                axes.set_ylabel(name * (column == 0))
            sheet.used += side


def _overlay(sheet: _Sheet, view: Overlay) -> None:
    grey = np.repeat((view.image @ _LUMINOSITY).round().astype("uint8")[..., None], 3, axis=2)
    grey = 140 + grey // 9 * 4 if view.signed else grey  # Paler, so that both colours show.
    tiles = [("", [view.image])] * view.is_shown_bare
    for caption, depths in zip(view.captions, view.shades(), strict=True):
        tiles.append((caption, [grey, _colours(depths, view.signed, 0.9 if view.signed else 0.7)]))
    (height, width), across = grey.shape[:2], 2 if view.wide else 4
    side = (_WIDTH - _MARGIN) / across - 10
    tall = side * min(height / width, 2)
    for start in range(0, len(tiles), across):
        for column, (caption, layers) in enumerate(tiles[start : start + across]):
            axes = sheet.panel(_MARGIN + column * (side + 10), side, tall)
            axes.set_xlabel(visible(fitting.shortened(caption[::-1])[::-1]))  # Keep its number.
            for pixels in layers:
                axes.imshow(pixels, extent=(0, width, height, 0))
        sheet.used += tall + 20


def _series(sheet: _Sheet, view: Series) -> None:
    view, note = fitting.fitted_series(view)

    def lane(height: float, title: str = "", colour: str = _INK) -> Any:
        sheet.used += 16 if title else 8
        axes = sheet.panel(80, _WIDTH - 93, height)
        axes.set_title(visible(fitting.shortened(title, 100)), loc="left", color=colour)
        axes.set_xlim(0, len(view.steps))
        sheet.used += height
        return axes

    for number, name in enumerate(view.channels):
        axes = lane(36 if view.channels[2:] else 84, name)
        if view.scores is not None:
            ground = _colours(fitting.peaks(shades(view.scores).T[[number]]), True, 0.9)
            axes.imshow(ground, extent=(0, len(view.steps), -0.05, 1.05), aspect="auto")
        steps, heights, scale = fitting.line(view.values[:, number])
        gaps = np.pad(np.isnan(heights), 1, constant_values=True)
        alone = {"markersize": 2, "markevery": list(gaps[:-2] & gaps[2:])}  # Between two gaps.
        axes.plot(steps + 0.5, heights, ".-", color=_INK, linewidth=0.9, **alone)
        _label(axes.yaxis, zip((1, 0), scale, strict=True))
    for track in view.tracks:
        axes, tops = lane(40, track.title, _GREY), fitting.peaks(track.weights)
        edges = np.linspace(*track.extent, len(tops) + 1)
        axes.stairs(tops, edges, fill=True, color=_ORANGE, linewidth=0.6)
        _label(axes.yaxis, [(0, "0"), (tops.max(), f"{tops.max():.2g}")])
        if track.rows:
            height, labelled = fitting.strip_labels(track.rows)
            axes, extent = lane(0.7 * height), (*track.extent, len(track.rows), 0)
            _heat(axes, fitting.peaks(track.row_weights), extent=extent)
            _label(axes.yaxis, labelled, 0.5, letters=12)
    _label(axes.xaxis, fitting.ticks(view.steps, 800 / len(view.steps)), 0.5)
    sheet.used += 20
    sheet.paragraph(note)
