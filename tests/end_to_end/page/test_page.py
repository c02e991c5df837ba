"""The page, in headless Chromium."""

import keras
import numpy as np
import pytest
from explain.small_models import IMAGES, SERIES, Script, case
from explain.tiny_models import HOSTILE, by_word, by_word_pair, encoder_weights, model
from pointing import cell_tip, number, opacities, pixels, tip

from keras_attn import explain_images, explain_model

TEXT = "the menu was good"


def test_words_are_shaded_by_weight_and_hover_shows_it(show):
    (explained,) = model("aspect").explain(TEXT, "menu", method=None)
    page = show(explained)
    words = page.locator(".word")
    assert page.locator(".name").all_inner_texts() == ["episode 1", "episode 2", "episode 3"]
    assert page.locator(".line").all_inner_texts() == [TEXT] * 3
    assert page.locator(".aspect").all_inner_texts() == ["menu"] * 3
    expected = explained.weights / explained.weights.max()
    np.testing.assert_allclose(opacities(words), expected.ravel(), atol=0.01)
    assert tip(page, words.nth(6)) == f"was {explained.weights[1, 2]:.3f}"
    page.locator("h2").hover()
    assert page.locator("#tip").is_hidden()


def test_the_answer_leads_and_then_its_words_are_green_for_it_and_purple_against(show):
    (explained,) = model("lstm").explain(TEXT)
    page, scores = show(explained), explained.scores
    assert page.locator("h2, h3").all_inner_texts() == [
        explained.prediction,
        "What decided",
        "Where the model looked",
    ]
    words = page.locator(".decided .word")
    np.testing.assert_allclose(opacities(words), abs(scores) / abs(scores).max(), atol=0.01)
    colours = words.evaluate_all("all => all.map(x => getComputedStyle(x).backgroundColor)")
    assert ["77, 184, 94" in colour for colour in colours] == list(scores > 0)
    assert set(np.sign(scores)) == {-1, 1}
    assert scores[1] == number(tip(page, words.nth(1)))


@pytest.mark.parametrize("x", [SERIES[:1], IMAGES[:1, ..., :1] - 0.5], ids=["series", "image"])
def test_signed_scores_lie_under_a_series_and_over_an_image(show, x):
    summed = Script(lambda x: keras.ops.sum(keras.ops.reshape(x, (len(x), -1)), axis=1))
    page = show(explain_model(summed, x, baseline=0))
    canvas, scores = page.locator(".decided canvas").last, np.atleast_2d(x[0, ..., -1])
    drawn = pixels(canvas)
    signs = np.where(drawn[..., 1] > drawn[..., 2], 1, -1)
    np.testing.assert_allclose(signs * drawn[..., 3] / 255, 0.9 * scores / abs(x).max(), atol=0.02)
    assert f"{scores[0, 0]:+.3f}" in tip(page, canvas, position={"x": 5, "y": 5}, force=True)


def test_controls_choose_layer_head_and_rollout(show):
    pieces, rollout, pooling = encoder_weights(TEXT)
    layers = by_word_pair(pieces, TEXT)
    page = show(model("transformer").explain(TEXT, method=None))
    assert by_word(pooling @ rollout, TEXT)[1] == number(tip(page, page.locator(".word").nth(5)))
    page.locator("summary").click()
    assert cell_tip(page, 1, 3).startswith("menu → good ")

    def assert_shown(expected):
        assert expected[1, 3] == number(cell_tip(page, 1, 3))
        lightness = pixels(page.locator(".matrix canvas")).sum(axis=2).ravel()
        assert np.corrcoef(lightness, expected.ravel())[0, 1] < -0.99

    assert_shown(layers.mean(axis=(0, 1)))
    page.get_by_label("Layer").select_option(label="2: encoder/block_1")
    assert_shown(layers[1].mean(axis=0))
    page.locator("select[name=head]").select_option(label="1")
    assert_shown(layers[1, 0])
    page.get_by_title("layer 1, head 2").click()
    assert_shown(layers[0, 1])
    assert page.locator("[aria-pressed=true]").get_attribute("title") == "layer 1, head 2"
    page.get_by_label("Layer").select_option(label="rollout")
    assert_shown(by_word_pair(rollout, TEXT))
    assert page.locator("select[name=head]").is_disabled()


def test_an_alignment_has_the_source_across_and_one_head_needs_no_controls(show):
    (explained,) = model("recurrent").explain(TEXT, max_length=3, length_penalty=5)
    page = show(explained)
    assert page.locator(".columns bdi").all_text_contents() == [*TEXT.split(), "<end>"]
    assert explained.weights[1, 3] == number(cell_tip(page, 1, 3))
    assert page.locator("select").count() == 0


def test_an_overlay_has_each_weight_in_its_place(show):
    weights = [[0.05, 0.1, 0.5, 0.15, 0.2, 0.0]]
    page = show(explain_images(np.ones((1, 20, 30)), weights, grid=(2, 3)))
    box = page.locator(".picture").bounding_box()
    assert box["width"] / box["height"] == pytest.approx(1.5, abs=0.01)
    top_right = {"x": box["width"] - 5, "y": 5}
    assert tip(page, page.locator(".picture"), position=top_right).strip() == "0.500"
    veil = pixels(page.locator(".picture canvas"))[..., 3] / 255
    np.testing.assert_allclose(veil, np.reshape(weights, (2, 3)) * 1.4, atol=0.01)


@pytest.mark.parametrize("view", ["document", "alignment", "table", "image"])
def test_no_script_from_the_text_runs_even_without_the_pages_policy(show, view):
    if view == "image":
        explained = explain_images(np.ones((1, 2, 2)), [[1]], grid=(1, 1), tokens=[[HOSTILE]])
    elif view == "table":
        names = {"tokens": [[HOSTILE] * 2], "labels": [HOSTILE] * 2, "titles": HOSTILE}
        explained = explain_model(Script(keras.ops.softmax), SERIES[:1, 0], baseline=0, **names)
    else:
        made, inputs, names = case(view, "ours")
        names = keras.tree.map_structure(lambda _: HOSTILE, names)
        explained = explain_model(made, inputs, method=None, **names)[0]
    page = show(explained, bypass_csp=True)
    for summary in page.locator("details:not([open]) summary").element_handles():
        summary.click()
    page.locator(".word, .matrix canvas, .picture").first.hover()
    assert HOSTILE in "".join(page.locator(".line, .matrix, figcaption").all_text_contents())
    assert page.evaluate("window.ran") is None
    assert (page.locator("script").count(), page.locator("img, [onmouseover]").count()) == (1, 0)


def test_right_to_left_and_chinese_text_keep_their_order_and_spacing(show):
    texts = ["איפה my card שלי", "今天卡丢了，好吃。"]
    page = show(model("transformer").explain(texts, method=None))
    assert page.locator(".row:first-of-type .line").all_inner_texts() == texts
    words = page.locator(".line").first.locator(".word").all()
    across = [word.inner_text() for word in sorted(words, key=lambda x: x.bounding_box()["x"])]
    assert across == ["שלי", "my", "card", "איפה"]


def test_a_document_of_2000_words_is_small(show, tmp_path):
    (explained,) = explain_model(
        case("document", "ours")[0],
        np.arange(2000).reshape(1, 200, 10) % 7 + 1,
        tokens=[["service"] * 2000],
        method=None,
    )
    page = show(explained)
    last = tip(page, page.locator(".word").last)
    assert last.endswith(f"{explained.weights[-1]:.4f} of the document")
    assert (page.locator(".word").count(), page.locator(".bar").count()) == (2000, 200)
    expected = explained.sentence_weights / explained.sentence_weights.max()
    np.testing.assert_allclose(opacities(page.locator(".bar")), expected, atol=0.01)
    assert (tmp_path / "page.html").stat().st_size < 400_000


def test_a_long_text_keeps_its_shading_and_has_its_square_of_weights_reduced(show):
    page = show(model("transformer").explain("food " * 301, method=None))
    assert page.locator(".word").count() == 2 * 301
    page.locator("summary").click()
    assert pixels(page.locator(".matrix canvas")).shape[:2] == (151, 151)
    assert "summed over 2 keys" in page.locator(".note").inner_text()


def test_in_a_notebook_it_is_a_working_frame_that_fits(show):
    text = '<b>"$x$" &amp; food'
    cell = model("transformer").explain(text, method=None)._repr_html_()
    page = show(f"<!DOCTYPE html><meta charset=utf-8><p id=other>Another cell</p>{cell}{cell}")
    frame = page.frames[2]
    assert frame.locator(".line").first.inner_text() == text
    frame.locator("summary").click()
    frame.locator(".matrix canvas").wait_for()
    page.wait_for_function(
        """() => {
          const [folded, open] = [0, 1].map(i => frames[i].innerHeight);
          return folded < 300 && open > folded && open >= frames[1].document.body.offsetHeight;
        }""",
        timeout=5000,
    )
    assert page.locator("#other").evaluate("x => getComputedStyle(x).marginTop") != "0px"
