"""Reading a page in the browser."""

import numpy as np
import pytest


def tip(page, target, **options):
    target.hover(**options)
    assert page.locator("#tip").is_visible()
    return page.locator("#tip").inner_text()


def cell_tip(page, row, column):
    position = {"x": 24 * column + 12, "y": 24 * row + 12}
    return tip(page, page.locator(".matrix canvas").first, position=position)


def number(text):
    return pytest.approx(float(text.split()[-1]), abs=6e-4)


def opacities(elements):
    colours = elements.evaluate_all("all => all.map(x => getComputedStyle(x).backgroundColor)")
    return [float(x[:-1].split(",")[3]) if x.startswith("rgba") else 1.0 for x in colours]


def pixels(canvas):
    """`(height, width, 4)` bytes."""
    width, data = canvas.evaluate(
        """x => [x.width, x.getContext("2d").getImageData(0, 0, x.width, x.height).data.join()]"""
    )
    return np.array(data.split(","), int).reshape(-1, width, 4)
