"""What `explain_model` makes of each kind of layer. `end_to_end/page` has how it looks."""

import functools

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import softmax
from small_models import (
    DOCUMENTS,
    IDS,
    IMAGES,
    MAKERS,
    SERIES,
    TARGETS,
    KerasBlock,
    KerasPooling,
    Script,
    block,
    case,
    chained,
    embedding,
    explanations,
    named,
)

import keras_attn as ka
from keras_attn import attention_weights

assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)
explain_model = functools.partial(ka.explain_model, method=None)
both = pytest.mark.parametrize("maker", MAKERS)


def views(item):
    """The kind and the title of each view."""
    return [(type(view).__name__, getattr(view, "title", "")) for view in item._card.views]


@both
@pytest.mark.parametrize(
    ("view", "shape"),
    [("pooling", (3,)), ("rows", (3, 3)), ("alignment", (2, 3)), ("heads", (2, 3, 3))],
)
def test_a_padded_row_has_the_weights_of_its_own_run(view, shape, maker):
    model, _, _ = case(view, maker)
    alone = (IDS[1:, :3], TARGETS[1:, :2]) if view == "alignment" else IDS[1:, :3]
    item = explanations(view, maker)[1]
    assert (item.tokens, item.weights.shape) == (["food", "was", "good"], shape)
    assert item.target_tokens == (["Essen", "gut"] if view == "alignment" else None)
    for name, weights in attention_weights(model, alone).items():
        assert_close(item.layers[name], weights.reshape(shape))


def test_tokens_may_name_the_padding_too_and_without_them_steps_are_numbered():
    model, ids = case("pooling", "keras")[0], np.array([[0, 0, 3, 4]])
    assert explain_model(model, ids, tokens=np.array([list("abcd")])).tokens == [["c", "d"]]
    assert explain_model(model, ids, tokens=[[b"c", 7]]).tokens == [["c", "7"]]
    assert explain_model(model, ids).tokens == [["2", "3"]]


def test_a_real_key_with_no_weight_is_not_taken_for_padding():
    model = chained(embedding(), ka.HardAttention("dot"))
    (item,) = explain_model(model, IDS[1:], tokens=named(IDS[1:]))
    assert item.weights.shape == (3, 3)
    model = Script(lambda x, it: it(x[:, :1], x), ka.LocalAttention(1))
    assert (explain_model(model, SERIES)[0].weights > 0).tolist() == [True] * 2 + [False] * 22


@both
def test_a_row_of_nothing_but_padding_says_so(maker):
    (item,) = explain_model(case("heads", maker)[0], 0 * IDS[:1], tokens=[[]])
    assert (item.tokens, views(item), item._card.note) == ([], [], "Every step is padding.")


def test_padding_given_as_an_attention_mask_is_taken_out():
    def run(ids, embed, attend):
        x = embed(ids)
        return attend(x, x, attention_mask=(ids > 0)[:, None])

    model = Script(run, layers.Embedding(9, 4), layers.MultiHeadAttention(2, 3))
    assert explain_model(model, IDS)[1].weights.shape == (2, 3, 3)


def test_padding_that_a_layer_attends_to_is_shown_and_measured():
    model = Script(lambda ids, embed, it: it(0 * embed(ids)), embedding(), KerasPooling(name="p"))
    first, second = explain_model(model, IDS, tokens=named(IDS))
    assert second.tokens == ["food", "was", "good", "<pad>", "<pad>", "<pad>"]
    assert (first._card.note, second._card.note[:17]) == ("", "Padding takes 50%")


@pytest.mark.parametrize(("maker", "query_tokens"), [("keras", [list("xyz")]), ("ours", None)])
def test_a_decoder_is_named_by_the_query_tokens_though_the_lengths_agree(maker, query_tokens):
    def run(x, encoder, decoder, *cross):
        memory = encoder(x)
        return cross[0](decoder(-x), memory) if cross else decoder(-x, memory)

    decoder = [KerasBlock(causal=True), layers.MultiHeadAttention(2, 3)]
    if maker == "ours":
        decoder = [ka.TransformerBlock(2, 4, causal=True, cross_attention=True)]
    model = Script(run, block(maker, "encoder"), *decoder)
    (item,) = explain_model(model, SERIES[:1, :3], tokens=[list("abc")], query_tokens=query_tokens)
    target = "xyz" if query_tokens else "012"
    sides = [("".join(view.rows), "".join(view.columns)) for view in item._card.views]
    assert sides == [(target, "abc"), ("abc", "abc"), (target, target)]


@both
def test_the_steps_of_a_decoding_loop_are_one_alignment(maker):
    def run(x, it):
        if maker == "keras":
            return [it([x[:, step : step + 1], x]) for step in range(3)]
        return [it.attend(x[:, step], it.prepare(x)) for step in range(3)]

    layer = layers.Attention() if maker == "keras" else ka.LuongAttention("dot")
    layer.build([SERIES.shape] * 2 if maker == "keras" else SERIES.shape)
    item = explain_model(Script(run, layer), SERIES, query_tokens=[list("xyz")] * 2)[1]
    assert item.target_tokens == list("xyz")
    assert_close(item.weights, softmax(SERIES[1, :3] @ SERIES[1].T, axis=-1))


def test_a_layer_used_on_two_inputs_has_a_view_for_each():
    parts = KerasBlock(name="b"), ka.AttentionPooling(name="p")
    model = Script(lambda x, *them: [them[1](them[0](y)) for y in (x, -x)], *parts)
    titles = ["p", "p:1", "Self-attention in b/attention", "Self-attention in b/attention:1"]
    assert [title for _, title in views(explain_model(model, SERIES)[0])] == titles


def test_a_stack_over_a_masked_grid_has_each_weight_in_its_cell():
    grid = np.random.default_rng(0).normal(size=(1, 2, 3, 4)).astype("float32")
    grid[:, :, 2] = 0
    model = chained(layers.Masking(), ka.TransformerStack(2, 2, 4, name="stack"))
    overlay = explain_model(model, grid)[0]._card.views[0]
    alone = attention_weights(model, grid[:, :, :2])["stack/block_1"].mean(axis=(0, 1, 2))
    assert overlay.captions == ["stack/block_0", "stack/block_1", "rollout"]
    assert_close(overlay.weights[1], np.pad(alone.reshape(2, 2), [(0, 0), (0, 1)]))


def test_a_stack_whose_heads_differ_has_one_rollout():
    model = chained(KerasBlock(), ka.MultiHeadSelfAttention(1))
    first, second = explain_model(model, SERIES)[0]._card.views
    one, other = (x[0].mean(axis=0) + np.eye(24) for x in attention_weights(model, SERIES).values())
    assert first.rollout is None
    assert_close(second.rollout, other @ one / 4)


def test_parallel_branches_are_not_chained_and_their_rollouts_join():
    def run(x, left, right, last):
        return last(left(x) + right(2 * x))

    model = Script(run, *(block("ours", name) for name in "abc"))
    left, right, last = explain_model(model, SERIES)[0]._card.views
    a, b, c = ((x[0].mean(0) + np.eye(24)) / 2 for x in attention_weights(model, SERIES).values())
    assert (left.rollout, right.rollout) == (None, None)
    assert_close(last.rollout, c @ (a + b) / 2)


def test_steps_that_cannot_reach_the_output_get_no_credit():
    model = Script(lambda x, it: it(it(x))[:, 5], KerasBlock(causal=True))
    tracks = explain_model(model, SERIES, series=SERIES)[0]._card.views[0].tracks
    assert [np.flatnonzero(track.weights).tolist() for track in tracks] == [[0, 1, 2, 3, 4, 5]] * 3


@pytest.mark.parametrize("over_variables", [True, False])
def test_attention_over_variables_is_told_from_that_over_as_many_patches(over_variables):
    def run(x, it):
        return it(
            keras.ops.swapaxes(x, 1, 2) if over_variables else keras.ops.reshape(x, (2, 2, 24))
        )

    model = Script(run, ka.MultiHeadSelfAttention(2))
    item = explain_model(model, SERIES, series=SERIES, channels=["load", "price"])[0]
    assert item.tokens == (["load", "price"] if over_variables else ["0", "1"])
    assert views(item)[0][0] == ("Matrices" if over_variables else "Series")


def test_a_gate_is_bars_for_its_channels_and_a_map_over_the_image():
    model = chained(ka.CBAM(1, 3, name="gate"))
    channels, places = attention_weights(model, IMAGES)["gate"]
    bars, overlay = explain_model(model, IMAGES)[1]._card.views
    assert_close(bars.tracks[0].weights, channels[1])
    assert_close(overlay.weights[0], places[1])
    assert_close(overlay.image / 255, IMAGES[1], atol=0.01)


@pytest.mark.parametrize("leading", [4, 9])
def test_a_grid_may_follow_any_number_of_tokens(leading):
    x = np.random.default_rng(0).normal(size=(2, leading + 24, 4)).astype("float32")
    item = explain_model(chained(ka.MultiHeadSelfAttention(2)), x, images=IMAGES, grid=(4, 6))[0]
    assert_close(item._card.views[0].weights, item.weights[:, 0, leading:].reshape(2, 4, 6))


@pytest.mark.parametrize("shift", [0, 1])
def test_windows_that_ran_as_rows_are_put_back_in_their_places(shift):
    def windows(x):
        x = np.roll(x, (-shift, -shift), (0, 1)).reshape(2, 2, 3, 2)
        return x.swapaxes(1, 2).reshape(6, 4, 1).astype("float32")

    def run(x, it):  # Swin hides from each other the patches that the shift brought together.
        part = windows(np.add.outer(2 * (np.arange(4) < shift), np.arange(6) < shift))
        x = keras.ops.array(windows(x[0, ..., 0]))
        return it(x, attention_mask=part == part.swapaxes(1, 2))

    image = np.full((1, 4, 6, 1), 1, "float32")
    image[0, 1, 4] = 3  # All in its window attend to it.
    model = Script(run, ka.LuongAttention("dot"))
    (overlay,) = explain_model(model, image, grid=(4, 6))[0]._card.views
    assert np.unravel_index(overlay.weights[0].argmax(), (4, 6)) == (1, 4)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (lambda: ka.AttentionPooling(groups=2), "group"),
        (lambda: ka.RecurrentMemoryAttention(3), "episode"),
    ],
)
def test_rows_are_named_for_what_they_are(layer, name):
    model = Script(lambda x, it: it(x) if name == "group" else it(x[:, 0], x), layer())
    assert explain_model(model, SERIES)[0]._card.views[0].lines[1].name == f"{name} 2"


def test_a_hand_written_softmax_over_a_column_is_a_pooling():
    class Own(keras.Layer):
        def call(self, hidden_states, return_attention_scores=False):
            weights = keras.ops.softmax(hidden_states[..., :1], axis=1)
            return (hidden_states, weights) if return_attention_scores else hidden_states

    assert_close(explain_model(chained(Own()), SERIES)[0].weights, softmax(SERIES[0, :, 0]))


@both
def test_a_document_has_both_levels(maker):
    item = explanations("document", maker)[0]
    *words, sentences = keras.tree.flatten(
        list(attention_weights(case("document", maker)[0], DOCUMENTS).values())
    )
    words, sentences = np.ravel([x[0] for x in words]).reshape(3, 4), sentences[0].ravel()
    assert item.sentences == ["the food was good", "but <b>slow</b>"]
    assert_close(item.sentence_weights, sentences[:2])
    assert_close(item.weights, (words * sentences[:, None])[DOCUMENTS[0] > 0])


def test_a_document_whose_sentences_ran_as_one_batch_takes_its_words_in_one_list():
    def run(ids, embed, words, sentences):
        return sentences(keras.ops.reshape(words(embed(keras.ops.reshape(ids, (6, 4)))), (2, 3, 4)))

    model = Script(run, embedding(), ka.AttentionPooling(), ka.AttentionPooling())
    assert explain_model(model, DOCUMENTS, tokens=[list("abcdef")] * 2)[1].sentences == [
        "a b c d",
        "e f",
    ]


def test_a_model_that_runs_each_channel_as_a_row_has_a_row_for_each():
    def run(x, it):
        return it(
            [keras.ops.ones((4, 1, 1)), keras.ops.reshape(x.numpy().swapaxes(1, 2), (4, 24, 1))]
        )

    item = explain_model(Script(run, layers.Attention()), SERIES, series=SERIES)[1]
    (track,) = item._card.views[0].tracks
    assert_close(track.row_weights, softmax(SERIES[1].T, axis=-1))


def test_a_series_loses_its_padding_and_keeps_its_masked_steps_in_place():
    x = np.array([[[-9], [1], [2], [-9], [3], [-9]]], "float32")
    model = chained(layers.Masking(-9), ka.AttentionPooling())
    (item,) = explain_model(model, x, series=x[..., 0])
    (view,) = item._card.views
    assert (item.tokens, view.steps) == (["1", "2", "4"], ["1", "2", "3", "4"])
    assert_close(view.values[:, 0], [1, 2, np.nan, 3])
    assert_close(view.tracks[0].weights, np.insert(item.weights, 2, 0))


def test_a_dataset_gives_what_one_batch_does():
    model, _, arguments = case("pooling", "keras")
    whole = explanations("pooling", "keras")
    parts = explain_model(model, iter([IDS[:1], IDS[1:, :4]]), **arguments)
    assert (parts.predictions, parts.tokens) == (["Input 1", "Input 2"], whole.tokens)
    assert_close(parts[1].weights, whole[1].weights)


def test_weights_that_have_no_view_are_named():
    def run(x, by_row, *pool):
        return by_row(x, x), [it(x[:, 0]) for it in pool]

    by_row = layers.MultiHeadAttention(1, 2, attention_axes=2, name="by_row")
    with pytest.warns(UserWarning, match=r"no view for \['by_row'\]"):
        explain_model(Script(run, by_row, ka.AttentionPooling()), IMAGES)


def test_nan_in_the_weights_is_pointed_out(tmp_path):
    x = np.where(SERIES > 2, np.nan, SERIES)
    explained = explain_model(case("series", "keras")[0], x, series=x)
    explained.save_html(tmp_path / "page.html")
    assert "Some weights are NaN" in (tmp_path / "page.html").read_text("utf-8")
    assert explained[0].plot()._repr_png_()


@pytest.mark.parametrize(
    ("view", "change", "message"),
    [
        ("pooling", {"tokens": ["the food", "was"]}, "split a text"),
        ("pooling", {"tokens": [["a"], ["b"]]}, r"\[1, 1\] tokens.*'pool' 6 \(real: \[6, 3\]\)"),
        ("pooling", {"tokens": named(IDS) * 2}, "one entry for each row"),
        ("pooling", {"titles": ["one"]}, "one entry for each row"),
        ("pooling", {"channels": ["a"]}, "describe `series`"),
        ("pooling", {"grid": (2, 3)}, "describes `images`"),
        ("alignment", {"query_tokens": [["a"], ["b"]]}, "`query_tokens` must name all the queries"),
        ("document", {"tokens": [[["a"]]] * 2}, r"\[1, 1\] tokens.*real: \[6, 6\]"),
        ("series", {"series": SERIES[0, :, 0]}, r"series\[None\]"),
        ("series", {"series": [["a"]]}, "array of numbers"),
        ("series", {"series": SERIES[:, :2]}, "No layer attends over the 2 steps"),
        ("series", {"channels": ["a"]}, "each of the 2"),
        ("series", {"patch": 4}, "length, stride"),
        ("patches", {"patch": (4, 8)}, "6 keys"),
        ("vit", {"grid": (3, 3)}, "has more cells"),
    ],
)
def test_wrong_arguments_are_refused(view, change, message):
    model, inputs, arguments = case(view, "ours")
    with pytest.raises(ValueError, match=message):
        explain_model(model, inputs, **{**arguments, **change})
