import numpy as np
import pytest

from keras_attn import attention_rollout, explain_heads

# One head. The first row is padded on the left, and the second is all padding.
LAYER = np.array([[[[0, 0, 0], [0, 1, 0], [0, 0.25, 0.75]]], np.zeros((1, 3, 3))])
TOKENS = [["a", "<b>\n"], []]


@pytest.mark.parametrize("tokens", [TOKENS, [["pad", "a", "<b>\n"], ["pad"] * 3]])
def test_padding_is_left_out_whether_or_not_it_is_named(tokens):
    explained = explain_heads(tokens, {"first": LAYER, "second": LAYER}, titles=["<i>", ""])
    assert explained.tokens == TOKENS
    assert explained.weights[0].tolist() == [[[[1, 0], [0.25, 0.75]]]] * 2
    assert explained.weights[1].shape == (2, 1, 0, 0)
    assert explained.plot(heads=True).axes


def test_the_page_is_open_and_holds_tokens_and_titles_as_text(tmp_path):
    explain_heads(TOKENS, LAYER, titles=["<i>", ""]).save_html(tmp_path / "page.html")
    body = (tmp_path / "page.html").read_text("utf-8").split("<main>")[1].split("</main>")[0]
    assert all(part in body for part in ("&lt;i&gt;", r"&lt;b&gt;\u21b5", ' open=""', "is empty"))


@pytest.mark.parametrize(
    ("tokens", "weights", "titles", "message"),
    [
        (["a", "b"], LAYER, None, r"pass `\[tokens\]`"),
        ([["a"], []], LAYER, None, "all 3 steps of 'Text 1', or its 2 real"),
        (TOKENS, {"pooling": np.ones((2, 3))}, None, r"`explain_model`.*'pooling': \(2, 3\)"),
        (TOKENS, [], None, "for each layer"),
        (TOKENS, -LAYER, None, "not raw scores"),
        (TOKENS, LAYER, ["one"], "`titles` must have one entry for each row.*2 rows"),
    ],
)
def test_wrong_arguments_are_refused(tokens, weights, titles, message):
    with pytest.raises(ValueError, match=message):
        explain_heads(tokens, weights, titles=titles)


def test_weights_that_are_no_self_attention_are_passed_over():
    others = {"pool": np.ones((2, 3)), "hops": np.ones((2, 3, 3)), "cross": np.ones((2, 1, 1, 3))}
    explained = explain_heads(TOKENS, {**others, "decoder": (LAYER, 0 * LAYER), "block": LAYER})
    assert explained.weights[0].tolist() == [[[[1, 0], [0.25, 0.75]]]] * 2


@pytest.mark.parametrize("shapes", [[(2, 4, 3, 3)], [(2, 1, 5, 5)] * 3])
def test_layers_of_another_shape_are_left_out_with_a_warning(shapes):
    others = {f"other {number}": np.ones(shape) for number, shape in enumerate(shapes)}
    with pytest.warns(UserWarning, match="leaves out {'other 0'"):
        explained = explain_heads(TOKENS, {**others, "first": LAYER, "second": LAYER})
    assert explained.weights[0].tolist() == [[[[1, 0], [0.25, 0.75]]]] * 2


def test_a_layer_that_lost_the_mask_does_not_bring_padding_back():
    explained = explain_heads(TOKENS, [LAYER, np.full((2, 1, 3, 3), 1 / 3)])
    assert (explained.tokens, explained.weights[0].shape) == (TOKENS, (2, 1, 2, 2))


def test_rollout_multiplies_the_layers_with_their_residuals():
    # With the identity, these are [[1, 0], [1/8, 7/8]] and [[1/2, 1/2], [0, 1]].
    second = np.array([[[0, 0, 0], [0, 0, 1], [0, 0, 1]], np.zeros((3, 3))])
    rolled = attention_rollout({"first": LAYER, "second": second, "pooling": np.ones((2, 3))})
    assert rolled[0].tolist() == [[0, 0, 0], [0, 9 / 16, 7 / 16], [0, 1 / 8, 7 / 8]]
    assert not rolled[1].any()
    assert attention_rollout({"encoder": [LAYER, second]}).tolist() == rolled.tolist()
    with pytest.raises(ValueError, match="one stack"):
        attention_rollout([LAYER, np.ones((2, 1, 4, 4))])
