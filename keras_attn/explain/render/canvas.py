"""A matplotlib figure that is filled from the top down, in points, and cut to size."""

import io
import textwrap
import unicodedata
from typing import Any

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path

from keras_attn.explain.views import shades, visible

INK, GREY, RULE, BLUE = "#1c2430", "#586272", "#d9dee5", "#0072b2"
ORANGE, SKY = (230 / 255, 159 / 255, 0.0), (86 / 255, 180 / 255, 233 / 255)  # As in page.css.
WIDTH = 620
LARGE, NORMAL, SMALL = 12, 11, 9
_MARGIN = 10
_POINTS_PER_INCH = 72
# Matplotlib's own font has Arabic and Hebrew, but no Chinese, Japanese or Korean.
_FALLBACK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Noto Sans SC", "Source Han Sans SC", "PingFang SC"),
    *("Hiragino Sans GB", "Microsoft YaHei", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei"),
    *("Droid Sans Fallback", "Arial Unicode MS"),
)


class _Figure(Figure):
    """Pyplot does not hold this figure, so a notebook needs telling how to show it."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


class Canvas:
    """Every text is drawn by `write`, which never reads it as mathematics or TeX.

    Attributes:
        y: How far down the canvas is filled.
    """

    def __init__(self) -> None:
        self.y = 0.0
        self._right = 0.0
        self._figure = _Figure(facecolor="white")
        self._figure.set_layout_engine("none")  # Whatever the user's defaults are.
        self._axes = self._figure.add_axes((0, 0, 1, 1))
        self._axes.set_axis_off()
        installed = set(font_manager.get_font_names())
        self._fonts = [*rcParams["font.family"], *(x for x in _FALLBACK_FONTS if x in installed)]

    def measure(self, text: str, size: float) -> float:
        """The width of `text`."""
        font = font_manager.FontProperties(family=self._fonts, size=size)
        return text_to_path.get_text_width_height_descent(visible(text), font, ismath=False)[0]

    def write(self, x: float, y: float, text: str, size: float, **style: Any) -> None:
        """Write `text` from `x`, on a line whose middle is at `y`."""
        style = {"color": INK, "va": "center_baseline", **style}
        plain: dict[str, Any] = {"parse_math": False, "usetex": False}
        self._axes.text(x, y, visible(text), size=size, family=self._fonts, **plain, **style)
        if not style.keys() & {"ha", "rotation"}:
            self._reach(x + self.measure(text, size))
        elif style.get("ha") == "center":
            self._reach(x + self.measure(text, size) / 2)

    def paragraph(self, text: str, size: int, colour: str) -> None:
        """Write `text` in lines, and move down past it."""
        fitting = int(len(text) * WIDTH / max(self.measure(text, size), 1)) if text else 1
        for line in textwrap.wrap(text, max(fitting, 1)):
            self.write(0, self.y + 0.75 * size, line, size, color=colour)
            self.y += 1.5 * size

    def line(self, x: np.ndarray, y: np.ndarray) -> None:
        """A line that breaks at NaN, with a dot for a point between two breaks."""
        gaps = np.pad(np.isnan(y), 1, constant_values=True)
        alone = list(gaps[:-2] & gaps[2:])
        self._axes.plot(x, y, ".-", color=BLUE, linewidth=0.9, markersize=2, markevery=alone)

    def bars(self, edges: np.ndarray, bottom: float, heights: np.ndarray, gap: float) -> None:
        """Bars that rise from `bottom`, between `edges`, with a `gap` on each side."""
        sides = np.stack([edges[:-1] + gap, edges[1:] - gap], axis=1).ravel()
        tops = bottom - np.stack([heights, 0 * heights], axis=1).ravel()[:-1]
        outline = 0 if gap else 0.6  # It keeps a single narrow bar in sight.
        self._axes.stairs(tops, sides, baseline=bottom, fill=True, color=ORANGE, linewidth=outline)

    def heat(self, x: float, y: float, width: float, height: float, weights: np.ndarray) -> None:
        """Weights as a picture, in which the largest is the deepest blue."""
        self.picture(x, y, width, height, shades(weights), cmap="Blues", vmin=0, vmax=1)

    def box(self, x: float, y: float, width: float, height: float, **style: Any) -> None:
        """A rectangle from its top left corner."""
        self._axes.add_artist(Rectangle((x, y), width, height, **{"linewidth": 0, **style}))
        self._reach(x + width)

    def picture(
        self, x: float, y: float, width: float, height: float, pixels: np.ndarray, **style: Any
    ) -> None:
        """An array as an outlined picture, from its top left corner."""
        extent = (x, x + width, y + height, y)
        # Shrinking without smoothing would drop whole columns.
        smoothing = "none" if pixels.shape[1] <= width else "hanning"
        self._axes.imshow(pixels, extent=extent, interpolation=smoothing, aspect="auto", **style)
        self.box(x, y, width, height, fill=False, edgecolor=RULE, linewidth=0.8)

    def finish(self) -> Figure:
        """The figure, as large as what was drawn."""
        self._axes.set(xlim=(-_MARGIN, self._right + _MARGIN), ylim=(self.y + _MARGIN, -_MARGIN))
        width, height = ((x + 2 * _MARGIN) / _POINTS_PER_INCH for x in (self._right, self.y))
        self._figure.set_size_inches(width, height)
        return self._figure

    def _reach(self, x: float) -> None:
        self._right = max(self._right, x)


def stands_upright(text: str) -> bool:
    """Whether `text` is written down a column without turning it, as Chinese is."""
    return all(unicodedata.east_asian_width(sign) in "WF" for sign in text)


def runs_leftward(text: str) -> bool | None:
    """Whether the first letter is of a right-to-left script. None if there is no letter."""
    kinds = (unicodedata.bidirectional(sign) for sign in text)
    return next((kind != "L" for kind in kinds if kind in ("L", "R", "AL")), None)
