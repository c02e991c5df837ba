import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from keras_attn import explain_images

IMAGES, WEIGHTS = np.zeros((2, 5, 7)), np.arange(2 * 4 * 6).reshape(2, 4, 6) / 100


def test_keys_are_laid_out_row_by_row():
    _, second = explain_images(IMAGES, WEIGHTS, grid=(2, 3), tokens=[range(4), list("abcd")])
    assert (second.prediction, second.tokens) == ("a b c d", list("abcd"))
    np.testing.assert_allclose(second.weights[0], [[0.24, 0.25, 0.26], [0.27, 0.28, 0.29]])
    assert explain_images(IMAGES, WEIGHTS[:, 0], grid=(2, 3))[0].weights.shape == (1, 2, 3)


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        ([[0.2, 0.4]], [[[51] * 3, [102] * 3]]),
        ([[[9, 20, 200]], [[0, 3, 4]]], [[[9, 20, 200]], [[0, 3, 4]]]),
        ([[-2.0, -1.0, 3.0]], [[[0] * 3, [51] * 3, [255] * 3]]),
    ],
)
def test_the_page_holds_the_image_as_a_png(pixels, expected, tmp_path):
    explain_images([pixels], [[1.0]], grid=(1, 1)).save_html(tmp_path / "page.html")
    encoded = re.search(r"base64,([^)]+)", (tmp_path / "page.html").read_text("utf-8"))[1]
    assert np.array(Image.open(io.BytesIO(base64.b64decode(encoded)))).tolist() == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": IMAGES[0]}, r"image\[None\]"),
        ({"images": IMAGES * np.nan}, "NaN"),
        ({"weights": WEIGHTS[:1]}, "For 2 images"),
        ({"weights": -WEIGHTS}, "raw scores"),
        ({"grid": (3, 3)}, "3 × 3 grid"),
        ({"grid": 6}, "rows, columns"),
        ({"tokens": [["a"], ["b"]]}, "a list of 4"),
    ],
)
def test_wrong_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        explain_images(**{"images": IMAGES, "weights": WEIGHTS, "grid": (2, 3), **change})
