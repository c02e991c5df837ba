"""`attribute` and `faithfulness`, on every backend."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops
from small_models import IDS, IMAGES, SERIES, Script

import keras_attn as ka
from keras_attn import attribute, faithfulness

assert_close = functools.partial(np.testing.assert_allclose, atol=2e-5)
BY_GATES = ["integrated_gradients", "gradient_input", "occlusion"]
TABLE = np.array([[1, 2, -3], [4, 0, 6]], "float32")
KERNEL = np.array([[1, -1], [2, 5], [-1, 0.5]], "float32")
VALUES = np.array([7, 1, -2, 3, 0.5, -1, 4], "float32")  # Of each id. That of padding is not 0.


def linear():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    model.set_weights([KERNEL, np.ones(2)])
    return model


def table(**options):
    """An embedding whose two features sum to `VALUES`."""
    return layers.Embedding(7, 2, weights=np.outer(VALUES, [0.25, 0.75]), **options)


def total(x):
    return ops.sum(ops.reshape(x, (x.shape[0], -1)), axis=1, keepdims=True)


def numpy(x):
    return ops.convert_to_numpy(x)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("method", BY_GATES)
def test_a_linear_model_gives_weight_times_input(method):
    # The predicted classes are 0 and 1: the outputs are [9, 8.5] and [-1, 0].
    assert_close(attribute(linear(), TABLE, baseline=0, method=method), TABLE * KERNEL.T)
    found = attribute(linear(), TABLE, target=[1, 0], method=method, batch_size=5)
    assert_close(found, (TABLE - TABLE.mean(axis=0)) * KERNEL.T[::-1])


def test_one_cell_of_a_forecast_is_explained_from_each_channels_mean_past_gaps_and_padding():
    x = np.array([[[101, -7], [103, np.nan], [108, -3], [0, 0]]], "float32")

    def run(x, masking):  # Step 1, column 0 of the output is twice the sum of the readings.
        return total(ops.nan_to_num(masking(x)))[..., None] * ops.array([[[1.0, 0], [2, 0]]])

    found = attribute(Script(run, layers.Masking()), x, target=(1, 0))
    assert_close(found, [[[-6, -4], [-2, 0], [8, 4], [0, 0]]], atol=1e-4)


@pytest.mark.parametrize("method", BY_GATES)
def test_ids_are_scored_through_their_embedding_under_its_mask(method):
    parts = keras.Input((None,)), table(mask_zero=True), layers.GlobalAveragePooling1D()
    model = keras.Sequential([*parts, layers.Dense(1, kernel_initializer="ones")])
    means = VALUES[IDS] * (IDS > 0) / [[6], [3]]
    assert_close(attribute(model, IDS.astype("float32"), method=method), means)
    shifted = (VALUES[IDS] - VALUES[4]) * (IDS > 0) / [[6], [3]]
    assert_close(attribute(model, IDS, baseline=4, method=method), shifted)


def test_every_embedding_that_reads_an_id_counts_however_it_is_cut_but_not_that_of_positions():
    def run(ids, one, other, positions):
        placed = one(ids) * positions(ops.arange(6))[:, :1]
        return total(placed) + 10 * total(other(ops.flip(ids, 1)[:, :4] - 1))

    ids = IDS[:1]
    expected = VALUES[ids] * VALUES[:6] / 4 + 10 * VALUES[ids - 1] * (np.arange(6) > 1)
    assert_close(attribute(Script(run, table(), table(), table()), ids), expected, atol=1e-4)


@pytest.mark.parametrize("number", [5, 5.5])
def test_a_table_may_hold_the_ids_of_small_and_large_embeddings_beside_numbers(number):
    def run(x, small, large):
        return total(small(x[:, 0])) + total(large(x[:, 1])) + 3 * x[:, 2:]

    small = layers.Embedding(2, 1, weights=np.array([[10.0], [20.0]]))
    x = np.array([[0, 6, number], [1, 6, number - 4]], "float32")
    assert_close(attribute(Script(run, small, table()), x), [[10, 4, 6], [20, 4, -6]])


def test_two_inputs_may_be_joined_before_their_embedding():
    model = Script(lambda x, it: total(it(ops.concatenate(x, axis=1))), table())
    assert_close(np.hstack(attribute(model, [IDS[:, :2], IDS[:, 2:]])), VALUES[IDS])


def test_several_inputs_keep_their_structure_and_a_mask_gets_nothing():
    def run(x, embed):
        words = embed(x["ids"]) * ops.cast(x["mask"], "float32")[..., None]
        return {"sum": total(words) + 3 * total(x["image"]), "other": total(words)}

    inputs = {"ids": IDS, "mask": 1 * (IDS > 0), "image": IMAGES}
    baseline = {"ids": None, "mask": None, "image": 0.5}
    found = attribute(Script(run, table()), inputs, target={"sum": None}, baseline=baseline)
    assert_close(found["ids"], VALUES[IDS] * (IDS > 0))
    assert_close(found["image"], 3 * (IMAGES - 0.5))
    assert not found["mask"].any()


def test_steps_are_added_until_the_scores_sum_to_the_change():
    # The output steps up within a thousandth of the path, between the first points.
    model = Script(lambda x: ops.sigmoid(2000 * (total(x) - 1.22)))
    assert_close(attribute(model, np.array([[1.0, 3.0]]), baseline=0), [[0.25, 0.75]], rtol=0.05)


def test_an_output_that_jumps_is_pointed_out():
    with pytest.warns(UserWarning, match="miss the change"):
        attribute(Script(lambda x: total(x + 9 * ops.floor(x))), np.array([[1.7]]), baseline=0)


def test_an_input_that_no_gradient_reaches_is_occluded():
    model = Script(lambda x: total(ops.one_hot(x[0], 7) * ops.array(VALUES)) + 2 * total(x[1]))
    with pytest.warns(UserWarning, match=r"No gradient reaches inputs \[0\].*occlusion"):
        ids, numbers = attribute(model, [IDS, TABLE], baseline=[None, 0])
    assert_close(ids, VALUES[IDS] - VALUES[0])
    assert_close(numbers, 2 * TABLE)


def test_a_large_image_is_occluded_in_patches():
    image = np.zeros((1, 32, 32, 3), "float32")
    image[0, 5, 9, 1] = 12
    expected = np.zeros_like(image)
    expected[0, 4:6, 8:10] = 1
    assert_close(attribute(Script(total), image, baseline=0, method="occlusion"), expected)


def test_the_model_is_left_as_it_was_and_rows_run_in_batches():
    parts = [layers.BatchNormalization(), layers.SimpleRNN(2, stateful=True, unroll=True)]
    model = keras.Sequential([keras.Input(batch_shape=(8, 2, 2)), *parts, layers.Dropout(0.5)])
    before = [numpy(x) for x in model.variables]
    assert attribute(model, SERIES[0, :16].reshape(8, 2, 2), method="gradient_input").all()
    assert all(map(np.array_equal, before, map(numpy, model.variables)))

    sizes, embed = [], table()
    model = Script(lambda x, it: sizes.append(len(x)) or total(it(x)), embed)
    model(IDS)
    state = dict(vars(embed))
    attribute(model, np.tile(IDS, (2, 1)), batch_size=12)
    assert (max(sizes), vars(embed)) == (12, state)


def test_long_work_shows_its_progress(monkeypatch, capsys):
    attribute(linear(), TABLE, batch_size=16)
    assert not capsys.readouterr().out
    monkeypatch.setattr("keras_attn.explain.attribution._QUIET_SECONDS", -1)
    attribute(linear(), TABLE, batch_size=16)
    assert "2/2" in capsys.readouterr().out


@pytest.mark.parametrize("maker", ["ours", "keras"])
def test_attention_times_its_gradient_is_each_keys_positive_share_of_the_output(maker):
    def run(x, it):
        query = ops.ones_like(x[:, :1])
        return total(it(query, x) if maker == "ours" else it([query, x]))

    model = Script(run, ka.LuongAttention("dot") if maker == "ours" else layers.Attention())
    values = SERIES.sum(axis=2)  # Both the scores, and what each key adds to the output.
    assert_close(attribute(model, SERIES, method="attention").sum(axis=2), softmax(values))
    found = attribute(model, SERIES, method="gradient_attention").sum(axis=2)
    assert_close(found, np.maximum(softmax(values) * values, 0))


def test_rollout_starts_from_the_step_that_the_output_reads():
    def run(ids, embed, theirs, ours):
        x = embed(ids)
        return ours(x + theirs([x, x], use_causal_mask=True), use_causal_mask=True)[:, 2, :1]

    model = Script(run, table(), layers.Attention(), ka.LuongAttention("dot"))
    first, second = (x + np.eye(6) for x in ka.attention_weights(model, IDS).values())
    assert_close(attribute(model, IDS, method="rollout"), (second @ first)[:, 2] / 4)


def test_faithfulness_removes_each_methods_top_scores_and_prints_a_table():
    model = Script(lambda ids, it: total(it(ids)), table())
    ids = np.tile([[1, 2, 3, 6], [2, 2, 5, 4]], (20, 1))
    found = faithfulness(model, ids, share=0.25)
    # The first row loses its 4. The second lies below the baseline, and loses a -2.
    assert list(found) == [*sorted(BY_GATES, key=list(found).index), "random"]
    assert_close([found[name] for name in BY_GATES], np.full((3, 2), 3))
    assert found["random"].deletion == pytest.approx((6 / 4 + 4.5 / 4) / 2, abs=0.4)
    assert "occlusion                  3.000      3.000" in str(found)
    assert "<td>occlusion</td><td>3.000</td>" in found._repr_html_()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "model.keras"}, "load_model"),
        ({"inputs": TABLE[:1]}, "equal their baseline"),
        ({"inputs": TABLE[:0]}, "no rows"),
        ({"inputs": ["a text"]}, "TextVectorization"),
        ({"inputs": [TABLE, TABLE[:1]]}, "same number of rows"),
        ({"target": 2}, r"shape \(2,\)"),
        ({"target": [0, 1, 0]}, "each of the 2 rows"),
        ({"target": "good"}, "must be an index"),
        ({"model": Script(lambda x: x[..., None] * x[:, None])}, r"target=\(0, 0\)"),
        ({"model": Script(lambda x: {"a": x, "b": x})}, "target={'a': None}"),
        ({"baseline": [1, 2]}, "must broadcast"),
        ({"method": "lime"}, "must be one of"),
        ({"method": "rollout"}, "needs a layer that attends"),
    ],
)
def test_wrong_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        attribute(**{"model": linear(), "inputs": TABLE, **change})
