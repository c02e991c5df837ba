"""A series in the page: a lane for each channel and each track, all on one axis of steps."""

import itertools

import numpy as np

from keras_attn.explain.render import fitting
from keras_attn.explain.render.markup import Markup, as_json, encoded, note, packed, tag
from keras_attn.explain.views import Series, Track, shades

_WIDTH = 900


def series(view: Series) -> Markup:
    """Lines and bars are SVG. The script paints the strips, and reads the data on hover."""
    view, remark = fitting.fitted_series(view)
    count = len(view.steps)
    height = 120 if len(view.channels) < 3 else 48
    ground = Markup("") if view.scores is None else tag("canvas", class_="ground")
    pairs = zip(view.channels, view.values.T, strict=True)
    lanes = [_channel(*pair, height, ground) for pair in pairs]
    lanes += [_track(track, number, count) for number, track in enumerate(view.tracks)]
    marks = (
        tag("bdi", text, style=f"left:{(step + 0.5) / count:.3%}")
        for step, text in fitting.ticks(view.steps, _WIDTH / count)
    )
    data = {
        "steps": view.steps,
        "channels": view.channels,
        "values": encoded(view.values.astype("<f8").tobytes()),
        "scores": None if view.scores is None else packed(view.scores.T),
        "tracks": [
            track._asdict()
            | {"weights": packed(track.weights), "row_weights": packed(track.row_weights)}
            | {"extent": track.extent}
            for track in view.tracks
        ],
    }
    axis, cursor = tag("div", *marks, class_="ticks"), tag("i", class_="cursor", hidden="")
    chart = tag("div", *lanes, axis, cursor, class_="series", data_series=as_json(data))
    return tag("section", chart, note(remark))


def _lane(drawing: Markup, scale: list[str], height: int, **attributes: str) -> Markup:
    labels = tag("div", *(tag("bdi", text) for text in scale), class_="scale")
    return tag("div", labels, drawing, class_="lane", style=f"height:{height}px", **attributes)


def _svg(path: str, steps: int, kind: str) -> Markup:
    box = {"viewBox": f"0 0 {steps} 100", "preserveAspectRatio": "none"}
    return tag("svg", tag("path", d=path), class_=kind, **box)


def _channel(name: str, values: np.ndarray, height: int, ground: Markup) -> Markup:
    points = zip(*fitting.line(values), strict=True)
    runs = (run for gap, run in itertools.groupby(points, lambda x: np.isnan(x[1])) if not gap)
    # "h0" makes a dot of a value between two gaps.
    path = "".join(
        "M" + " ".join(f"{step + 0.5},{96 - 92 * y:.1f}" for step, y in run) + "h0" for run in runs
    )
    lane = _lane(
        Markup(ground + _svg(path, len(values), "values")), fitting.range_labels(values), height
    )
    return Markup(tag("h4", name, dir="auto") + lane)


def _track(track: Track, number: int, steps: int) -> Markup:
    heights = shades(fitting.peaks(track.weights))
    left, right = track.extent
    width = (right - left) / len(heights)
    gap = fitting.bar_gap(len(heights)) * steps
    path = "".join(
        f"M{left + i * width + gap:.2f},100v{-100 * y:.1f}h{width - 2 * gap:.3f}V100z"
        for i, y in enumerate(heights)
    )
    scale = [f"{track.weights.max():.2g}", "0"]
    parts = [
        _lane(
            _svg(path, steps, "bars" if gap else "bars narrow"), scale, 56, data_track=str(number)
        )
    ]
    if track.rows:
        height, labelled = fitting.strip_labels(track.rows)
        place = f"margin-left:{left / steps:.3%};width:{(right - left) / steps:.3%}"
        strip = tag("div", tag("canvas", style=place), class_="strip")
        names = [name for _, name in labelled]
        parts.append(_lane(strip, names, height * len(track.rows), data_track=str(number)))
    return Markup(tag("h4", track.title, class_="weights") + "".join(parts))
