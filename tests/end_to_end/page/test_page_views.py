"""The views of `explain_model` in headless Chromium."""

import keras
import numpy as np
import pytest
from explain.small_models import SERIES, Script, case, explanations, spiked
from explain.tiny_models import HOSTILE
from pointing import number, opacities, pixels, tip

import keras_attn as ka


def raw(view, maker):
    """Each layer's weights for the first row."""
    model, inputs, _ = case(view, maker)
    return [x[0] for x in ka.attention_weights(model, inputs).values()]


def rollout(first, second):
    eye = np.eye(first.shape[-1])
    return (second.mean(axis=0) + eye) @ (first.mean(axis=0) + eye) / 4


def tip_at(page, lane, share):
    """The tip's lines, each as a name and a value, at that share of the lane's width."""
    box = lane.bounding_box()
    tip(page, lane, position={"x": share * box["width"], "y": 5})
    return page.locator("#tip p").evaluate_all(
        "all => all.map(x => [x.firstChild.textContent, x.lastChild.textContent.trim()])"
    )


def drawn_at(svg, x, y):
    """Whether the bars are filled at a step, at a height from 0 to 1."""
    return svg.locator("path").evaluate(f"p => p.isPointInFill(new DOMPoint({x}, {100 - 100 * y}))")


@pytest.mark.parametrize("view", ["pooling", "rows"])
def test_pooling_shades_the_tokens_in_a_row_for_each_hop_or_head(show, view):
    (weights,) = raw(view, "ours")
    page = show(explanations(view, "ours")[0])
    words = page.locator(".word")
    np.testing.assert_allclose(opacities(words), weights.ravel() / weights.max(), atol=0.01)
    assert tip(page, words.last) == f"<b>slow</b> {weights.ravel()[-1]:.3f}"
    names = [f"hop {n}" for n in (1, 2, 3)]
    assert page.locator(".name").all_inner_texts() == names * (view == "rows")


@pytest.mark.parametrize(("view", "maker"), [("grid", "ours"), ("grid", "keras"), ("vit", "keras")])
def test_a_grid_or_patches_lie_over_the_image(show, view, maker):
    layers = raw(view, maker)
    page = show(explanations(view, maker)[0])
    if view == "vit":
        picture, expected = page.locator("figure", has_text="rollout"), rollout(*layers)[0, 1:]
    else:
        picture = page.locator("figure").last
        expected = layers[0][-1].mean(axis=(0, 1)) if maker == "keras" else layers[0]
    expected, canvas = expected.reshape(2, 3), picture.locator("canvas")
    veil = pixels(canvas)[..., 3] / 255
    np.testing.assert_allclose(veil, 0.7 * expected / expected.max(), atol=0.01)
    assert expected[0, 2] == number(tip(page, canvas, position={"x": 210, "y": 5}))
    assert page.locator(".bare").first.is_visible()


def test_a_document_has_sentences_and_words(show):
    item = explanations("document", "ours")[0]
    page = show(item)
    assert page.locator(".line").all_inner_texts() == ["the food was good", "but <b>slow</b>"]
    assert page.locator(".bar").all_inner_texts() == [f"{x:.1%}" for x in item.sentence_weights]
    assert f"{item.weights[-1]:.4f} of the document" in tip(page, page.locator(".word").last)


def test_a_series_has_its_weights_beneath_and_its_values_on_hover(show):
    weights = raw("series", "ours")[0].ravel()
    page = show(explanations("series", "ours")[0])
    lines, bars = page.locator(".values").first, page.locator(".bars")
    assert [lines.bounding_box()[x] for x in ("x", "width")] == [
        bars.bounding_box()[x] for x in ("x", "width")
    ]
    step, *rest = tip_at(page, lines, 17.5 / 24)
    assert [step[0], rest[0][0], rest[1][0]] == ["step 17", "load", "<i>$x$</i>"]
    np.testing.assert_allclose(
        [float(x) for _, x in rest], [*SERIES[0, 17], weights[17]], atol=6e-4
    )
    height = weights[17] / weights.max()
    assert [drawn_at(bars, 17.5, height + x) for x in (-0.01, 0.01)] == [True, False]


def test_a_patch_spans_its_steps(show):
    first, second, pooling = raw("patches", "ours")
    page = show(explanations("patches", "ours")[0])
    found = [float(x) for _, x in tip_at(page, page.locator(".bars").last, 11.5 / 24)[3:]]
    received = [x.mean(axis=(0, 1)) for x in (first, second)]
    expected = [*received, pooling.ravel(), pooling.ravel() @ rollout(first, second)]
    np.testing.assert_allclose(found, np.array(expected)[:, 2], atol=6e-4)
    cursor, lane = (page.locator(x).last.bounding_box() for x in (".cursor", ".bars"))
    steps = np.array([cursor["x"] - lane["x"], cursor["width"]]) * 24 / lane["width"]
    np.testing.assert_allclose(steps, [8, 4], atol=0.1)


def test_overlapping_patches_and_a_strip_of_queries_keep_their_places_and_their_labels(show):
    model = Script(lambda x, it: it(x[:, :3], x[:, 4::4]), ka.LuongAttention("dot", name="<b>"))
    names = {"tokens": [[HOSTILE] * 24], "query_tokens": [[HOSTILE] * 3], "channels": [HOSTILE] * 2}
    (item,) = ka.explain_model(
        model, SERIES[:1], series=SERIES[:1], patch=(8, 4), titles=[HOSTILE], method=None, **names
    )
    page = show(item, bypass_csp=True)
    strip, canvas = (page.locator(x).bounding_box() for x in (".strip", ".strip canvas"))
    steps = np.array([canvas["x"] - strip["x"], canvas["width"]]) * 24 / strip["width"]
    np.testing.assert_allclose(steps, [2, 20], atol=0.1)
    lightness = pixels(page.locator(".strip canvas")).sum(axis=2)
    assert np.corrcoef(lightness.ravel(), item.weights.ravel())[0, 1] < -0.99
    lines = tip_at(page, page.locator(".strip"), 8 / 24)
    assert [name for name, _ in lines] == [*[HOSTILE] * 3, "<b>", f"↳ {HOSTILE}"]
    assert item.weights[0, 1] == number(lines[-1][1])
    assert (page.evaluate("window.ran"), page.locator("img, b, [onmouseover]").count()) == (None, 0)


def test_a_spike_in_10000_steps_is_drawn_and_found_in_a_small_page(show, tmp_path):
    explained = spiked()
    page = show(explained)
    lines = tip_at(page, page.locator(".bars"), 0.702)  # Two pixels off.
    weight = np.exp(10) / (np.exp(10) + 9999)
    assert [lines[0][0], lines[1][1], lines[2][1]] == ["step 7001", "10", f"{weight:.3f}"]
    assert [drawn_at(page.locator(".bars"), x, 0.99) for x in (7001, 7020)] == [True, False]
    assert tip_at(page, page.locator(".values"), 0.25)[1] == ["series", "missing"]
    path = page.locator(".values path").get_attribute("d")
    assert (path.count("M"), "7001.5,4.0" in path) == (2, True)
    assert (tmp_path / "page.html").stat().st_size < 400_000


def test_a_matrix_of_2000_a_side_is_reduced_to_fit(show, tmp_path):
    x = np.zeros((1, 2000, 1), "float32")
    x[0, 1500] = 30  # Its own query sees only itself. The others see all alike.
    explained = ka.explain_model(
        Script(lambda x, it: it([x, x]), keras.layers.Attention()), x, method=None
    )
    page = show(explained)
    canvas = page.locator(".matrix canvas")
    side, place = canvas.bounding_box()["width"], (1500 // 7 + 0.5) / 286
    text = tip(page, canvas, position={"x": place * side, "y": place * side})
    assert text.startswith("1498 … 1504 → 1498 … 1504 ")
    assert number(text) == (1 + 6 * 7 / 2000) / 7
    assert side < 600
    assert (tmp_path / "page.html").stat().st_size < 400_000
