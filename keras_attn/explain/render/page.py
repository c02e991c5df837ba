"""The views as one HTML file. Every text enters it through `tag`, which escapes it."""

import base64
import hashlib
import html
import importlib.resources
import json
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_attn.explain import views
from keras_attn.explain.render import fitting
from keras_attn.explain.views import Card, Matrices, Overlay, Series, Text, Track, visible

_LEGEND = "The deeper the colour, the more it counted. Point at anything to see its number."
_OVERLAY_WIDTH, _SERIES_WIDTH = 220, 900


class Markup(str):
    """HTML that needs no more escaping."""


def tag(name: str, *children: str, **attributes: str) -> Markup:
    """An element. `data_tip=` gives `data-tip`, and `class_=` gives `class`."""
    pairs = (f' {key.strip("_").replace("_", "-")}="{_escape(x)}"' for key, x in attributes.items())
    return Markup(f"<{name}{''.join(pairs)}>{''.join(map(_escape, children))}</{name}>")


def _escape(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(visible(text))


def whole(cards: list[Card]) -> str:
    """The page. Its policy lets it load nothing, and run no script but its own."""
    folder = importlib.resources.files("keras_attn.explain.render")
    style = (folder / "page.css").read_text("utf-8")
    script = "".join((folder / name).read_text("utf-8") for name in ("page.js", "series.js"))
    policy = (
        "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
        f"script-src 'sha256-{_encoded(hashlib.sha256(script.encode()).digest())}'"
    )
    legend = tag("p", _LEGEND if cards else "There is nothing to show.", class_="legend")
    return (
        '<!DOCTYPE html>\n<html><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>Explanations</title>\n<style>\n{style}</style></head>\n"
        f"<body>{tag('main', legend, *map(_card, cards))}\n"
        f'<div id="tip" role="tooltip" hidden></div>\n<script>{script}</script></body></html>\n'
    )


def framed(cards: list[Card]) -> str:
    """The page in a frame, which keeps its styles and the notebook's apart."""
    source = html.escape(whole(cards))
    style = "width: 100%; height: 480px; border: 0"
    return f'<iframe title="Explanations" style="{style}" srcdoc="{source}"></iframe>'


def _card(card: Card) -> Markup:
    header = tag("header", tag("h2", card.title, dir="auto"), tag("p", card.note, dir="auto"))
    decided = _part("decided", views.DECIDED, card.key, card.reasons)
    return tag("article", header, decided, _part("looked", views.LOOKED, ["attention"], card.views))


def _part(kind: str, title: str, key: Iterable[str], shown: Sequence[views.View]) -> str:
    swatches = (tag("bdi", text, class_="swatch") for text in key)
    heading = tag("div", tag("h3", title), *swatches, class_="key")
    draw: dict[type, Any] = {Text: _text, Matrices: _matrices, Overlay: _overlay, Series: _series}
    return tag("div", heading, *(draw[type(x)](x) for x in shown), class_=kind) if shown else ""


def _text(view: Text) -> Markup:
    """Plain inline elements, so that the browser orders and breaks them as it would the text."""
    rows = []
    for (name, words, weights), (tint, depths) in zip(view.lines, view.shades(), strict=True):
        total, parts, label = weights.sum(), [], name and tag("span", name, class_="name")
        tips = (f"{x:+.2g}" if 0 < abs(x) < 0.01 else f"{x:+.3f}" for x in weights)
        if view.is_document:
            shares = zip(weights / (total or 1), weights, strict=True)
            tips = (f"{x:.3f} of the sentence, {y:.4f} of the document" for x, y in shares)
            tip = f"of the document is in this sentence ({total:.4f})"
            label = tag("span", name, class_="bar", style=_shade(tint), data_tip=tip)
        elif not view.scale:
            tips = (f"{x:.3f}" for x in weights)
        for word, depth, tip in zip(words, depths, tips, strict=True):
            kind = "word aspect" if word.marked else "word"
            span = tag("span", word.label, class_=kind, style=_shade(depth), data_tip=tip)
            parts += [" " * word.spaced, span]
        rows.append(tag("div", label, tag("p", *parts, class_="line", dir="auto"), class_="row"))
    heading = view.title and tag("h4", view.title)
    return tag("section", heading, *rows, class_="document" * view.is_document)


def _shade(value: float) -> str:
    return f"--shade:{abs(value):.3f}" + ";--tint:var(--against)" * int(value < 0)


def _matrices(view: Matrices) -> Markup:
    """The script draws these from their data, when they are first unfolded."""
    view, (rows, columns), is_long, note = fitting.fitted(view)
    data = {"rows": rows._asdict(), "columns": columns._asdict(), "long": is_long}
    data |= {"layers": len(view.weights), "layerNames": view.layers, "rollout": view.rollout}
    data |= {"heads": view.weights.shape[1], "headName": view.head_name, "weights": view.weights}
    unfolded, summary = {} if view.folded else {"open": ""}, tag("summary", view.title)
    return tag("details", summary, _note(note), data_matrices=_json(data), **unfolded)


def _overlay(view: Overlay) -> Markup:
    picture = tag("div", tag("canvas"), class_="picture")
    figures = [tag("figure", tag("div", class_="bare"))] * view.is_shown_bare
    figures += [tag("figure", picture, tag("figcaption", x, dir="auto")) for x in view.captions]
    height, width, _ = view.image.shape
    every, shown = -(-width // (4 * _OVERLAY_WIDTH)), _OVERLAY_WIDTH * (1 + view.wide)
    style = (
        f"--image:url(data:image/png;base64,{_encoded(_png(view.image[::every, ::every]))});"
        f"--ratio:{width}/{height};--width:{shown}px;"
        f"--scaling:{'pixelated' if width < shown else 'auto'}"
    )
    data = {"grid": view.weights.shape[1:], "signed": view.signed, "weights": view.weights}
    script = _json(data | {"shades": view.shades()})
    overlay = tag("div", *figures, class_="overlay", style=style, data_overlay=script)
    return tag("section", view.title and tag("h4", view.title), overlay)


def _png(image: np.ndarray) -> bytes:
    """Encode `(height, width, 3)` bytes, so that a page needs no imaging library."""
    header = struct.pack(">IIBBBBB", image.shape[1], len(image), 8, 2, 0, 0, 0)  # 8-bit RGB.
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in image))
    chunks = b"IHDR" + header, b"IDAT" + rows, b"IEND"
    framed = (struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _series(view: Series) -> Markup:
    """Lines and bars are SVG. The script paints the strips, and reads the data on hover."""
    view, note = fitting.fitted_series(view)
    count, lanes = len(view.steps), []
    ground = "" if view.scores is None else tag("canvas", class_="ground")
    for name, values in zip(view.channels, view.values.T, strict=True):
        steps, heights, scale = fitting.line(values)
        # A line starts anew after each gap, and "h0" makes a dot of a value between two.
        moves = np.where(np.isnan([np.nan, *heights[:-1]]), "M{0},{1:.1f}h0", "L{0},{1:.1f}")
        points = zip(moves, steps + 0.5, 96 - 92 * heights, strict=True)
        path = "".join(move.format(x, y) for move, x, y in points if not np.isnan(y))
        lane = _lane(scale, 48 if view.channels[2:] else 120, ground, _svg(path, count, "values"))
        lanes += [tag("h4", name, dir="auto"), lane]
    lanes += [x for number, track in enumerate(view.tracks) for x in _track(track, number, count)]
    ticks = fitting.ticks(view.steps, _SERIES_WIDTH / count)
    marks = (tag("bdi", text, style=f"left:{(step + 0.5) / count:.3%}") for step, text in ticks)
    data = view._asdict() | {
        "values": _encoded(view.values.astype("<f8").tobytes()),
        "scores": None if view.scores is None else view.scores.T,
        "tracks": [track._asdict() | {"extent": track.extent} for track in view.tracks],
    }
    lanes += [tag("div", *marks, class_="ticks"), tag("i", class_="cursor", hidden="")]
    return tag("section", tag("div", *lanes, class_="series", data_series=_json(data)), _note(note))


def _track(track: Track, number: int, steps: int) -> Iterable[Markup]:
    heights, (left, right) = views.shades(fitting.peaks(track.weights)), track.extent
    width, gap = (right - left) / len(heights), (len(heights) <= 100) * steps / fitting.COLUMNS
    path = "".join(
        f"M{left + i * width + gap:.2f},100v{-100 * y:.1f}h{width - 2 * gap:.3f}V100z"
        for i, y in enumerate(heights)
    )
    bars = _svg(path, steps, "bars" if gap else "bars narrow")
    yield tag("h4", track.title, class_="weights")
    yield _lane([f"{track.weights.max():.2g}", "0"], 56, bars, data_track=str(number))
    if track.rows:
        height, labelled = fitting.strip_labels(track.rows)
        place = f"margin-left:{left / steps:.3%};width:{(right - left) / steps:.3%}"
        strip = tag("div", tag("canvas", style=place), class_="strip")
        yield _lane([name for _, name in labelled], height, strip, data_track=str(number))


def _lane(scale: list[str], height: int, *drawings: str, **attributes: str) -> Markup:
    labels = tag("div", *(tag("bdi", text) for text in scale), class_="scale")
    return tag("div", labels, *drawings, class_="lane", style=f"height:{height}px", **attributes)


def _svg(path: str, steps: int, kind: str) -> Markup:
    box = {"viewBox": f"0 0 {steps} 100", "preserveAspectRatio": "none"}
    return tag("svg", tag("path", d=path), class_=kind, **box)


def _note(text: str) -> str:
    return text and tag("p", text, class_="note")


def _json(data: dict[str, Any]) -> str:
    """For the script. A weight is two bytes, as a share of its array's largest."""

    def plain(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            shares = np.round(views.shades(x) * 32767).astype("<i2").tobytes()
            return {"top": float(abs(np.nan_to_num(x)).max(initial=0)), "shares": _encoded(shares)}
        return visible(x) if isinstance(x, str) else x

    return json.dumps(keras.tree.map_structure(plain, data), separators=(",", ":"))


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()
