"""The views as a matplotlib figure: a column of panels. Only `plot` imports this module."""

import functools
import io
import itertools
import textwrap
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnchoredOffsetbox, HPacker, TextArea, VPacker
from matplotlib.textpath import text_to_path

from keras_attn.explain.render import fitting
from keras_attn.explain.views import (
    DECIDED,
    LOOKED,
    Card,
    Document,
    Matrices,
    Overlay,
    Series,
    ShadedText,
    View,
    shades,
    visible,
)
from keras_attn.explain.words import Word, as_text

_INK, _GREY, _RULE = "#1c2430", "#586272", "#d9dee5"  # As in page.css.
_ORANGE, _SKY = (230 / 255, 159 / 255, 0.0), (86 / 255, 180 / 255, 233 / 255)
_FOR, _AGAINST = (77 / 255, 184 / 255, 94 / 255), (176 / 255, 116 / 255, 230 / 255)
_ORANGES = LinearSegmentedColormap.from_list("attention", ["white", "#e69f00", "#6e3200"])
_LUMINOSITY = (0.3, 0.59, 0.11)  # Of red, green and blue, as in CSS.
_WIDTH, _LINE, _WORDS, _GUTTER, _THUMBNAIL = 640, 19, 11, 64, 56  # In points.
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


class _Panel(NamedTuple):
    """`draw` fills a subfigure of this height in points."""

    height: float
    draw: Callable[[Any], Any]


class _Figure(Figure):
    """Pyplot does not hold this figure, so a notebook needs telling how to show it."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def draw(cards: list[Card], heads: bool) -> Figure:
    """The cards, one under another."""
    if not 0 < len(cards) <= _MOST_INPUTS:
        raise ValueError(
            f"A plot holds 1 to {_MOST_INPUTS} inputs, but there are {len(cards):,}. Plot a "
            "slice, such as `explanations[:5].plot()`, or use `save_html`."
        )
    installed = set(font_manager.get_font_names())
    fonts = [*matplotlib.rcParams["font.family"], *(x for x in _FALLBACK_FONTS if x in installed)]
    with matplotlib.rc_context(_STYLE | {"font.family": fonts}):
        panels = [x for card in cards for x in _card(card, heads) if x.height]
        heights = [panel.height for panel in panels]
        figure = _Figure((_WIDTH / 72, sum(heights) / 72))
        # The constrained engine takes seconds for a few dozen panels, whose heights we know.
        figure.set_layout_engine("none")
        places = figure.subfigures(len(panels), squeeze=False, height_ratios=heights, hspace=0)
        for panel, place in zip(panels, places.flat, strict=True):
            place.patch.set_visible(False)
            panel.draw(place)
    return figure


def _card(card: Card, heads: bool) -> Iterator[_Panel]:
    yield _paragraph(card.title, 14, _INK)
    yield _paragraph(card.note)
    key = zip(card.key, (_FOR, _AGAINST), strict=True)
    parts = (DECIDED, key, card.reasons), (LOOKED, [("attention", _ORANGE)], card.views)
    for title, swatches, views in (part for part in parts if part[2]):
        texts = [_text(fitting.shortened(x, 48), 9, (*colour, 0.7)) for x, colour in swatches]
        line = HPacker(children=[_text(title, 10.5), *texts], sep=14)
        yield _Panel(4, lambda place: None)
        yield _Panel(_LINE + 2, functools.partial(_pin, lines=[line]))
        for view in views:
            yield from _view(view, heads)
    yield _Panel(10, lambda place: None)


def _view(view: View, heads: bool) -> Iterator[_Panel]:
    if isinstance(view, Series):
        yield from _series(view)
    elif heads or not getattr(view, "folded", False):
        yield _paragraph(view.title)
    match view:
        case ShadedText():
            for name, depths in zip(view.rows, view.shades(), strict=True):
                yield _words(
                    view.words, depths, name * (len(view.rows) > 1), signed=bool(view.scale)
                )
        case Document():
            for line, (depth, depths) in zip(view.sentences, view.shades(), strict=True):
                yield _words(line.words, depths, f"{line.weight:.1%}", depth)
        case Matrices() if heads or not view.folded:
            yield from _matrices(view, heads)
        case Overlay():
            yield _overlay(view)


def _colours(depths: np.ndarray, signed: bool, opacity: float = 1) -> np.ndarray:
    """With a last axis of red, green, blue and opacity."""
    depths = np.asarray(depths, "float64")[..., None]
    hues = np.where(depths < 0, _AGAINST, _FOR if signed else _ORANGE)
    return np.concatenate([hues, opacity * abs(depths)], axis=-1)


def _width(text: str, size: float) -> float:
    font = font_manager.FontProperties(size=size)
    return text_to_path.get_text_width_height_descent(visible(text), font, ismath=False)[0]


def _text(text: str, size: float, fill: Any = "none", **style: Any) -> TextArea:
    box = {"facecolor": fill, "edgecolor": "none", "pad": 1.5} | style.pop("box", {})
    return TextArea(visible(text), textprops={"size": size, "bbox": box, **style})


def _pin(place: Any, lines: list[Any], left: float = 0, leftward: bool = False) -> None:
    """Lines of text from the top of a subfigure, against its left or its right edge."""
    side = "right" if leftward else "left"
    column = VPacker(children=lines, align=side, sep=_LINE - _WORDS - 1)  # type: ignore[arg-type]
    at = {"bbox_to_anchor": (1 if leftward else left / _WIDTH, 1), "loc": f"upper {side}"}
    frame = {"bbox_transform": place.transSubfigure, "frameon": False, "pad": 0.1}
    place.add_artist(AnchoredOffsetbox(child=column, **at, **frame))  # type: ignore[arg-type]


def _paragraph(text: str, size: float = 9, colour: str = _GREY) -> _Panel:
    letters = len(text) * 0.92 * _WIDTH / max(_width(text, size), 1) if text else 1
    lines = [_text(x, size, color=colour) for x in textwrap.wrap(text, int(letters) or 1)]
    return _Panel((size + 9) * len(lines), lambda place: _pin(place, lines))


def _words(
    words: list[Word], depths: np.ndarray, name: str = "", tint: float = 0, signed: bool = False
) -> _Panel:
    """Shaded words in lines, which start at the right if their script does."""
    leftward, left = bool(_runs_leftward(as_text(words))), _GUTTER * bool(name)

    def word(index: int) -> TextArea:
        outline = {"edgecolor": _INK} if words[index].marked else {}
        return _text(
            words[index].label, _WORDS, tuple(_colours(depths[index], signed)), box=outline
        )

    def line(indices: list[int]) -> HPacker:
        # Reverse each run of words that goes against the line, such as English inside Arabic.
        runs = itertools.groupby(indices, lambda index: _runs_leftward(words[index].text))
        order = [x for way, run in runs for x in list(run)[:: -1 if way == (not leftward) else 1]]
        return HPacker(children=[word(x) for x in order[:: -1 if leftward else 1]], sep=5)

    lines: list[list[int]] = []
    used = float("inf")
    for index, width in enumerate(1.03 * _width(x.label, _WORDS) + 5 for x in words):
        used += width
        if used > _WIDTH - left - 20:
            lines.append([])
            used = width
        lines[-1].append(index)

    def draw(place: Any) -> None:
        _pin(place, [_text(name, 9, (*_SKY, float(tint)))])
        _pin(place, list(map(line, lines)), left, leftward)

    return _Panel(_LINE * len(lines) + 3, draw)


def _runs_leftward(text: str) -> bool | None:
    """Whether the first letter is of a right-to-left script. None if there is no letter."""
    kinds = (unicodedata.bidirectional(sign) for sign in text)
    return next((kind != "L" for kind in kinds if kind in ("L", "R", "AL")), None)


def _cells(place: Any, shape: tuple[int, int], margins: tuple[float, ...], **options: Any) -> Any:
    """A grid in a subfigure. `margins` leave points for labels: left, top and bottom."""
    (left, top, bottom), height = margins, place.bbox.height * 72 / place.dpi
    edges = {"left": left / _WIDTH, "right": 0.98, "top": 1 - top / height}
    return place.add_gridspec(*shape, bottom=bottom / height, **edges, **options)


def _label(axis: Any, marks: Any, offset: float = 0, letters: int = 24, **style: Any) -> None:
    """`marks` are pairs of a place and a text."""
    places, texts = zip(*marks, strict=True)
    axis.set_ticks(
        np.add(places, offset), [visible(fitting.shortened(x, letters)) for x in texts], **style
    )


def _heat(axes: Any, weights: np.ndarray, **style: Any) -> None:
    """Weights as a picture, in which the largest is the deepest orange."""
    axes.imshow(shades(weights), cmap=_ORANGES, vmin=0, vmax=1, **style)
    axes.set(xticks=[], yticks=[])


def _matrices(view: Matrices, heads: bool) -> Iterator[_Panel]:
    fit = fitting.fitted(view)
    yield _paragraph(fit.note)
    rows, columns = (list(x.ticks or enumerate(x.labels)) for x in (fit.rows, fit.columns))
    cell = min(fit.rows.cell * 0.7, (_WIDTH - 100) / len(fit.columns.labels))
    left, above = (max(_width(fitting.shortened(x), 9) for _, x in y) for y in (rows, columns))
    left, above = (max(left, above / 2), 10) if fit.columns.ticks else (left, above)

    def mean(place: Any) -> None:
        axes = place.add_subplot(_cells(place, (1, 1), (left + 16, above + 10, 4))[0], anchor="NW")
        _heat(axes, fit.clipped(fit.weights.mean(axis=(0, 1))))
        axes.tick_params(labeltop=True, labelbottom=False, length=0, labelcolor=_INK)
        _label(axes.yaxis, rows, size=min(9, cell) if not fit.rows.ticks else 9)
        turned: dict[str, Any] = {} if fit.columns.ticks else {"rotation": 90, "size": min(9, cell)}
        _label(axes.xaxis, columns, **turned)

    yield _Panel(cell * len(fit.rows.labels) + above + 14, mean)
    layers = {f"layer {number}": layer for number, layer in enumerate(fit.weights, 1)}
    layers |= {} if fit.rollout is None else {"rollout": fit.rollout[None]}

    def grid(place: Any) -> None:
        cells = _cells(place, (len(layers), max(fit.weights.shape[1], 9)), (24, 16, 2))
        for row, (name, layer) in enumerate(layers.items()):
            for column, weights in enumerate(layer):
                axes = place.add_subplot(cells[row, column])
                _heat(axes, fit.clipped(weights), aspect="auto")
                axes.set_title(f"{view.head_name} {column + 1}" * (row == 0), size=8)
                axes.set_ylabel(name * (column == 0))

    if heads and (len(layers), fit.weights.shape[1]) != (1, 1):
        yield _Panel(_THUMBNAIL * len(layers) + 16, grid)


def _overlay(view: Overlay) -> _Panel:
    grey = np.repeat((view.image @ _LUMINOSITY).round().astype("uint8")[..., None], 3, axis=2)
    grey = 140 + grey // 9 * 4 if view.signed else grey  # Paler, so that both colours show.
    tiles = [("", [view.image])] * view.is_shown_bare
    for caption, depths in zip(view.captions, view.shades(), strict=True):
        tiles.append((caption, [grey, _colours(depths, view.signed, 0.9 if view.signed else 0.7)]))
    (height, width), across = grey.shape[:2], 2 if view.wide else 4
    rows, tile = -(-len(tiles) // across), (_WIDTH / across - 12) * min(height / width, 2)

    def draw(place: Any) -> None:
        cells = _cells(place, (rows, across), (7, 2, 22), wspace=0.06, hspace=22 / tile)
        for number, (caption, layers) in enumerate(tiles):
            axes = place.add_subplot(cells[number], xticks=[], yticks=[], anchor="NW")
            axes.set_xlabel(
                visible(fitting.shortened(caption[::-1])[::-1])
            )  # Names end in numbers.
            for pixels in layers:
                axes.imshow(pixels, extent=(0, width, height, 0))

    return _Panel(rows * (tile + 22) + 2, draw)


def _series(view: Series) -> Iterator[_Panel]:
    """A lane for each channel and each track, all on one axis of steps."""
    view, note = fitting.fitted_series(view)
    heights: list[float] = [84 if len(view.channels) < 3 else 36] * len(view.channels)
    for track in view.tracks:
        strip = 0.7 * fitting.strip_labels(track.rows)[0] * len(track.rows)
        heights += [40, strip] if strip else [40]

    def draw(place: Any) -> None:
        spacing = {"height_ratios": heights, "hspace": 19 / np.mean(heights)}
        cells = _cells(place, (len(heights), 1), (80, 19, 20), **spacing)
        lanes = iter(cells.subplots(sharex=True, squeeze=False).flat)
        for number, name in enumerate(view.channels):
            axes, values = next(lanes), view.values[:, number]
            if view.scores is not None:
                ground = _colours(fitting.peaks(shades(view.scores).T[[number]]), True, 0.9)
                axes.imshow(ground, extent=(0, len(values), -0.05, 1.05), aspect="auto")
            steps, y = fitting.line(values)
            gaps = np.pad(np.isnan(y), 1, constant_values=True)
            alone = {"markersize": 2, "markevery": list(gaps[:-2] & gaps[2:])}  # Between two gaps.
            axes.plot(steps + 0.5, y, ".-", color=_INK, linewidth=0.9, **alone)
            axes.set_title(visible(fitting.shortened(name, 100)), loc="left")
            _label(axes.yaxis, zip((1, 0), fitting.range_labels(values), strict=True))
        for track in view.tracks:
            axes, tops = next(lanes), fitting.peaks(track.weights)
            edges = np.linspace(*track.extent, len(tops) + 1)
            axes.stairs(tops, edges, fill=True, color=_ORANGE, linewidth=0.6)
            axes.set_title(visible(fitting.shortened(track.title, 100)), loc="left", color=_GREY)
            _label(axes.yaxis, [(0, "0"), (tops.max(), f"{tops.max():.2g}")])
            if track.rows:
                axes, extent = next(lanes), (*track.extent, len(track.rows), 0)
                _heat(axes, fitting.peaks(track.row_weights), extent=extent, aspect="auto")
                _label(axes.yaxis, fitting.strip_labels(track.rows)[1], 0.5, letters=12)
        axes.set_xlim(0, len(view.steps))
        _label(axes.xaxis, fitting.ticks(view.steps, 800 / len(view.steps)), 0.5)

    yield _Panel(sum(heights) + 19 * len(heights) + 20, draw)
    yield _paragraph(note)
