import io
import sys

import keras
import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text
from small_models import IMAGES, SERIES, Script, case, explanations, spiked

from keras_attn import attention_weights, explain_heads, explain_images, explain_model


def texts(figure):
    return {text.get_text(): text for text in figure.findobj(Text) if text.get_visible()}


def images(figure):
    return [image for axes in figure.axes for image in axes.images]


def assert_inside(figure):
    figure.draw_without_rendering()
    for name, text in texts(figure).items():
        corners = text.get_window_extent().corners()
        assert not name or all(figure.bbox.contains(*corner) for corner in corners), name


def scaled(weights):
    return weights / weights.max()


def test_each_hop_is_a_row_shaded_by_its_weights():
    explained = explanations("rows", "ours")[1]
    figure = explained.plot()
    words = [x for x in figure.findobj(Text) if x.get_text() in explained.tokens]
    shades = [word.get_bbox_patch().get_facecolor()[3] for word in words]
    np.testing.assert_allclose(shades, scaled(explained.weights).ravel(), atol=1e-6)
    assert {"hop 1", "hop 3", "Input 2", "food", "was", "good"} <= texts(figure).keys()
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_series_is_green_where_it_raised_the_output_and_purple_where_it_lowered_it():
    x = np.array([[[2], [-1], [0]]], "float32")
    (ground,) = images(explain_model(Script(lambda x: keras.ops.sum(x, 1)), x, baseline=0).plot())
    _, green, blue, opacity = ground.get_array()[0].T
    np.testing.assert_allclose(np.sign(green - blue) * opacity, [0.9, -0.45, 0], atol=1e-5)


def test_an_alignment_is_a_matrix_with_the_source_across():
    explained = explanations("alignment", "ours")[1]
    (image,) = images(explained.plot())
    np.testing.assert_allclose(image.get_array(), scaled(explained.weights), atol=1e-6)
    assert [x.get_text() for x in image.axes.get_xticklabels()] == ["food", "was", "good"]


def test_the_grid_has_every_head_and_the_rollout():
    first, second = (x[0] for x in attention_weights(*case("heads", "ours")[:2]).values())
    rollout = (second.mean(axis=0) + np.eye(6)) @ (first.mean(axis=0) + np.eye(6))
    expected = [np.mean([*first, *second], axis=0), *first, *second, rollout]
    drawn = images(explanations("heads", "ours")[0].plot(heads=True))
    for image, weights in zip(drawn, expected, strict=True):
        np.testing.assert_allclose(image.get_array(), scaled(weights), atol=1e-5)


def test_an_overlay_is_as_opaque_as_its_weights():
    figure = explain_images(np.zeros((1, 4, 4)), [[0.8, 0.2]], grid=(1, 2)).plot()
    picture, veil = figure.axes[0].images
    assert picture.get_extent() == veil.get_extent()
    np.testing.assert_allclose(veil.get_array()[..., 3], [[0.7, 0.175]], atol=1e-6)


def test_hebrew_runs_from_the_right_around_english():
    model, ids, _ = case("pooling", "ours")
    tokens = ["איפה", "my", "card", "שלי"]
    figure = explain_model(model, ids[:1, :4], tokens=[tokens], method=None).plot()
    figure.draw_without_rendering()
    drawn = texts(figure)
    order = sorted(tokens, key=lambda word: drawn[word].get_window_extent().x0)
    assert order == ["שלי", "my", "card", "איפה"]


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("view", ["document", "alignment", "vit", "patches"])
def test_each_view_names_its_layer_and_its_text_stays_text_inside_the_figure(view):
    model, inputs, _ = case(view, "ours")
    hostile = ["$x$", "$\\nosuch$", "<script>", "\x01", "good " * 14, "food " * 14]
    names = {
        "document": {"tokens": [hostile] * 2},
        "alignment": {"tokens": [hostile] * 2, "query_tokens": [hostile[:4]] * 2},
        "patches": {"series": SERIES, "channels": hostile[:2]},
    }.get(view, {"images": IMAGES})
    titles = [" ".join(hostile)] * 2 if view != "vit" else hostile[:2]
    item = explain_model(model, inputs, titles=titles, method=None, **names)[0]
    figure, file = item.plot(), io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg")
    assert ">$x$</text>" in file.getvalue()
    assert not any(sign in file.getvalue() for sign in ("<script", "\x01"))
    assert any(list(item.layers)[-1] in text for text in texts(figure))
    assert not any("Self-attention in" in text for text in texts(figure))  # It is folded.
    assert_inside(figure)


@pytest.mark.parametrize("count", [0, 51])
def test_too_few_or_too_many_inputs_are_refused(count):
    with pytest.raises(ValueError, match="1 to 50 inputs"):
        explain_images(np.zeros((51, 1, 1)), np.ones((51, 1)), grid=(1, 1))[:count].plot()


def test_without_matplotlib_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "keras_attn.explain.render.plots", raising=False)
    with pytest.raises(ImportError, match=r"keras-attn\[examples\]"):
        explanations("pooling", "ours").plot()


def test_a_spike_in_a_long_series_stands_over_its_weight_and_a_gap_stays_open():
    lane, track = spiked().plot().axes
    x, y = lane.lines[0].get_data()
    bars = track.patches[0].get_data()
    assert (x[np.nanargmax(y)], bars.edges[bars.values.argmax()]) == (7001.5, 7000)
    np.testing.assert_allclose(x[np.isnan(y)][[0, -1]], [2000, 3000], atol=30)


def test_a_long_causal_matrix_is_not_left_pale_by_its_first_row():
    causal = np.tri(600, dtype="float32") / np.arange(1, 601)[:, None]
    (image,) = explain_heads([range(600)], causal[None, None]).plot().axes[0].images
    assert image.get_array().shape == (300, 300)
    assert image.get_array()[-1, 0] == pytest.approx(0.5, abs=0.01)  # 1/600 beside 1/300.
