"""HTML elements. Every text enters a page through `tag`, which escapes it."""

import base64
import html
import json
from typing import Any

import numpy as np

from keras_attn.explain.views import visible


class Markup(str):
    """HTML that needs no more escaping."""


def tag(name: str, *children: str, **attributes: str) -> Markup:
    """An element. `data_tip=` gives `data-tip`, and `class_=` gives `class`."""
    pairs = (f' {key.strip("_").replace("_", "-")}="{_escape(x)}"' for key, x in attributes.items())
    return Markup(f"<{name}{''.join(pairs)}>{''.join(map(_escape, children))}</{name}>")


def _escape(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(visible(text))


def signed(score: float) -> str:
    """With its sign, and two digits however small it is."""
    return f"{score:+.3f}" if abs(score) >= 0.01 or not score else f"{score:+.2g}"


def note(text: str) -> str:
    """A remark in small type, or nothing."""
    return text and tag("p", text, class_="note")


def as_json(data: Any) -> str:
    """Data for the script, with its texts made `visible`."""

    def plain(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: plain(item) for key, item in x.items()}
        if isinstance(x, list | tuple):
            return [plain(item) for item in x]
        return visible(x) if isinstance(x, str) else x

    return json.dumps(plain(data), separators=(",", ":"))


def packed(weights: np.ndarray) -> dict[str, Any]:
    """Two bytes for each weight, as a share of the largest, which is finer than what is shown."""
    weights = np.nan_to_num(weights)
    top = float(abs(weights).max(initial=0)) or 1.0
    return {"top": top, "shares": encoded(np.round(weights / top * 32767).astype("<i2").tobytes())}


def encoded(data: bytes) -> str:
    """In base 64."""
    return base64.b64encode(data).decode()
