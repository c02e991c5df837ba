"""The views as one HTML file. Every text enters it through `_tag`, which escapes it."""

import base64
import hashlib
import html
import importlib.resources
import json
import struct
import zlib
from collections.abc import Iterable

import numpy as np

from keras_attn.explain.views import (
    Card,
    Document,
    Matrices,
    Overlay,
    ShadedText,
    View,
    shades,
    visible,
)
from keras_attn.explain.words import Word

_LEGEND = "A deeper colour is more attention. Point at a word or a cell to see its weight."
_OVERLAY_WIDTH = 220


class _Markup(str):
    """HTML that needs no more escaping."""


def whole(cards: list[Card]) -> str:
    """The page. Its policy lets it load nothing, and run no script but its own."""
    folder = importlib.resources.files("keras_attn.explain.render")
    style, script = ((folder / name).read_text("utf-8") for name in ("page.css", "page.js"))
    policy = (
        "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
        f"script-src 'sha256-{_base64(hashlib.sha256(script.encode()).digest())}'"
    )
    legend = _tag("p", _LEGEND if cards else "There is nothing to show.", class_="legend")
    return (
        '<!DOCTYPE html>\n<html><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>Attention</title>\n<style>\n{style}</style></head>\n"
        f"<body>{_tag('main', legend, *map(_card, cards))}\n"
        f'<div id="tip" role="tooltip" hidden></div>\n<script>{script}</script></body></html>\n'
    )


def framed(cards: list[Card]) -> str:
    """The page in a frame, which keeps its styles and the notebook's apart."""
    source = html.escape(whole(cards))
    style = "width: 100%; height: 480px; border: 0"
    return f'<iframe title="Attention" style="{style}" srcdoc="{source}"></iframe>'


def _tag(name: str, *children: str, **attributes: str) -> _Markup:
    """An element. `data_tip=` gives `data-tip`, and `class_=` gives `class`."""
    pairs = (f' {key.strip("_").replace("_", "-")}="{_escape(x)}"' for key, x in attributes.items())
    return _Markup(f"<{name}{''.join(pairs)}>{''.join(map(_escape, children))}</{name}>")


def _escape(text: str) -> str:
    return text if isinstance(text, _Markup) else html.escape(visible(text))


def _card(card: Card) -> _Markup:
    header = _tag("header", _tag("h2", card.title, dir="auto"), _tag("p", card.note, dir="auto"))
    return _tag("article", header, *map(_view, card.views))


def _view(view: View) -> _Markup:
    match view:
        case ShadedText():
            return _shaded_text(view)
        case Document():
            return _document(view)
        case Matrices():
            return _note(view.refusal()) if view.refusal() else _matrices(view)
        case Overlay():
            return _overlay(view)


def _note(text: str) -> _Markup:
    return _tag("p", text, class_="note")


def _shade(value: float) -> str:
    return f"--shade:{value:.3f}"


def _line(
    words: list[Word], depths: np.ndarray, tips: Iterable[str], marked: Iterable[bool]
) -> _Markup:
    """Plain inline elements, so that the browser orders and breaks them as it would the text."""
    parts = []
    for word, depth, tip, mark in zip(words, depths, tips, marked, strict=True):
        kind = "word aspect" if mark else "word"
        span = _tag("span", word.text, class_=kind, style=_shade(depth), data_tip=tip)
        parts += [" " * word.spaced, span]
    return _tag("p", *parts, class_="line", dir="auto")


def _shaded_text(view: ShadedText) -> _Markup:
    rows = []
    for (name, weights), depths in zip(view.rows.items(), view.shades(), strict=True):
        line = _line(view.words, depths, (f"{x:.3f}" for x in weights), view.marked)
        label = [_tag("span", name, class_="name")] if len(view.rows) > 1 else []
        rows.append(_tag("div", *label, line, class_="row"))
    return _tag("section", *rows)


def _document(view: Document) -> _Markup:
    rows = []
    for (words, weight, inside), (depth, depths) in zip(view.sentences, view.shades(), strict=True):
        tips = (f"{x:.3f} of the sentence, {x * weight:.4f} of the document" for x in inside)
        tip = f"of the document is in this sentence ({weight:.4f})"
        bar = _tag("span", f"{weight:.1%}", class_="bar", style=_shade(depth), data_tip=tip)
        rows.append(
            _tag("div", bar, _line(words, depths, tips, [False] * len(words)), class_="row")
        )
    return _tag("section", *rows, class_="document")


def _matrices(view: Matrices) -> _Markup:
    """The script draws these from their data, when they are first unfolded."""
    data = {
        "rows": [visible(text) for text in view.rows],
        "columns": [visible(text) for text in view.columns],
        "layers": view.weights.shape[0],
        "heads": view.weights.shape[1],
        "weights": _packed(view.weights),
        "rollout": None if view.rollout is None else _packed(view.rollout),
    }
    unfolded = {} if view.folded else {"open": ""}
    return _tag("details", _tag("summary", view.title), data_matrices=json.dumps(data), **unfolded)


def _packed(weights: np.ndarray) -> str:
    """Two bytes for each weight, which is finer than the three decimals shown."""
    return _base64(np.round(np.clip(np.nan_to_num(weights), 0, 1) * 65535).astype("<u2").tobytes())


def _overlay(view: Overlay) -> _Markup:
    figures = []
    for caption, weights in zip(view.captions, view.weights, strict=True):
        pairs = zip(weights.flat, shades(weights).flat, strict=True)
        cells = (_tag("i", style=_shade(depth), data_tip=f"{x:.3f}") for x, depth in pairs)
        picture = _tag("div", *cells, class_="picture")
        figures.append(_tag("figure", picture, _tag("figcaption", caption, dir="auto")))
    height, width, _ = view.image.shape
    style = (
        f"--image:url(data:image/png;base64,{_base64(_png(view.image))});"
        f"--ratio:{width}/{height};--columns:{view.weights.shape[2]};"
        f"--scaling:{'pixelated' if width < _OVERLAY_WIDTH else 'auto'};--width:{_OVERLAY_WIDTH}px"
    )
    return _tag("section", *figures, class_="overlay", style=style)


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


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
