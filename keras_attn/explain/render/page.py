"""The views as one HTML file."""

import hashlib
import html
import importlib.resources
import struct
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from keras_attn.explain.render import fitting
from keras_attn.explain.render.markup import Markup, as_json, encoded, note, packed, signed, tag
from keras_attn.explain.render.page_series import series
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
)
from keras_attn.explain.words import Word

_LEGEND = "The deeper the colour, the more it counted. Point at anything to see its number."
_OVERLAY_WIDTH = 220
_MOST_PIXELS = 4 * _OVERLAY_WIDTH


def whole(cards: list[Card]) -> str:
    """The page. Its policy lets it load nothing, and run no script but its own."""
    folder = importlib.resources.files("keras_attn.explain.render")
    style = (folder / "page.css").read_text("utf-8")
    script = "".join((folder / name).read_text("utf-8") for name in ("page.js", "series.js"))
    policy = (
        "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
        f"script-src 'sha256-{encoded(hashlib.sha256(script.encode()).digest())}'"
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
    decided = _part("decided", DECIDED, card.key, card.reasons)
    return tag("article", header, decided, _part("looked", LOOKED, ["attention"], card.views))


def _part(kind: str, title: str, key: Iterable[str], views: Sequence[View]) -> str:
    swatches = (tag("bdi", text, class_="swatch") for text in key)
    heading = tag("div", tag("h3", title), *swatches, class_="key")
    return tag("div", heading, *map(_view, views), class_=kind) if views else ""


def _view(view: View) -> Markup:
    match view:
        case ShadedText():
            return _shaded_text(view)
        case Document():
            return _document(view)
        case Matrices():
            return _matrices(view)
        case Overlay():
            return _overlay(view)
        case Series():
            return series(view)


def _section(title: str, *children: str, **attributes: str) -> Markup:
    return tag("section", title and tag("h4", title), *children, **attributes)


def _shade(value: float) -> str:
    return f"--shade:{abs(value):.3f}" + ";--tint:var(--against)" * int(value < 0)


def _line(words: list[Word], depths: np.ndarray, tips: Iterable[str]) -> Markup:
    """Plain inline elements, so that the browser orders and breaks them as it would the text."""
    parts = []
    for word, depth, tip in zip(words, depths, tips, strict=True):
        kind = "word aspect" if word.marked else "word"
        span = tag("span", word.label, class_=kind, style=_shade(depth), data_tip=tip)
        parts += [" " * word.spaced, span]
    return tag("p", *parts, class_="line", dir="auto")


def _shaded_text(view: ShadedText) -> Markup:
    rows = []
    for (name, weights), depths in zip(view.rows.items(), view.shades(), strict=True):
        line = _line(view.words, depths, (signed(x) if view.scale else f"{x:.3f}" for x in weights))
        label = [tag("span", name, class_="name")] if len(view.rows) > 1 else []
        rows.append(tag("div", *label, line, class_="row"))
    return _section(view.title, *rows)


def _document(view: Document) -> Markup:
    rows = []
    for (words, weight, inside), (depth, depths) in zip(view.sentences, view.shades(), strict=True):
        tips = (f"{x:.3f} of the sentence, {x * weight:.4f} of the document" for x in inside)
        tip = f"of the document is in this sentence ({weight:.4f})"
        bar = tag("span", f"{weight:.1%}", class_="bar", style=_shade(depth), data_tip=tip)
        rows.append(tag("div", bar, _line(words, depths, tips), class_="row"))
    return _section(view.title, *rows, class_="document")


def _matrices(view: Matrices) -> Markup:
    """The script draws these from their data, when they are first unfolded."""
    fitted = fitting.fitted(view)
    data = {
        "rows": fitted.rows._asdict(),
        "columns": fitted.columns._asdict(),
        "layers": view.weights.shape[0],
        "heads": view.weights.shape[1],
        "long": fitted.is_long,
        "layerNames": view.layers,
        "headName": view.head_name,
        "weights": packed(fitted.weights),
        "rollout": None if fitted.rollout is None else packed(fitted.rollout),
    }
    unfolded = {} if view.folded else {"open": ""}
    summary = tag("summary", view.title)
    return tag("details", summary, note(fitted.note), data_matrices=as_json(data), **unfolded)


def _overlay(view: Overlay) -> Markup:
    picture = tag("div", tag("canvas"), class_="picture")
    bare = [tag("figure", tag("div", class_="bare"))] * view.is_shown_bare
    figures = (
        tag("figure", picture, tag("figcaption", caption, dir="auto")) for caption in view.captions
    )
    height, width, _ = view.image.shape
    every, shown = -(-width // _MOST_PIXELS), _OVERLAY_WIDTH * (1 + view.wide)
    style = (
        f"--image:url(data:image/png;base64,{encoded(_png(view.image[::every, ::every]))});"
        f"--ratio:{width}/{height};--width:{shown}px;"
        f"--scaling:{'pixelated' if width < shown else 'auto'}"
    )
    maps = {"weights": packed(view.weights), "shades": packed(view.shades())}
    data = as_json({"grid": view.weights.shape[1:], "signed": view.signed, **maps})
    return _section(
        view.title, tag("div", *bare, *figures, class_="overlay", style=style, data_overlay=data)
    )


def _png(image: np.ndarray) -> bytes:
    """Encode `(height, width, 3)` bytes, so that a page needs no imaging library."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    height, width, _ = image.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # Eight bits a channel, RGB.
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in image))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )
