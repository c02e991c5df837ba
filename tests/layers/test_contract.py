"""What every layer promises, checked eagerly. Graphs and saving have files of their own."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import MaskProbe, arrays, assert_all_close, assert_close, built, policy, randomise
from layer_cases import CASES, each

import keras_attn
from keras_attn.layers.hard import collect_samples
from keras_attn.layers.masking import with_mask

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ATTENDING = {name: case for name, case in CASES.items() if case.attends}
POISON = [np.nan, np.inf, -np.inf]


def assert_finite(nest):
    assert all(np.isfinite(x).all() for x in arrays(nest))


def all_real(masks):
    return {name: np.ones_like(mask) for name, mask in masks.items()}


def test_the_table_holds_every_public_layer():
    exported = [getattr(keras_attn, name) for name in keras_attn.__all__]
    layers = {x for x in exported if x.__module__.startswith("keras_attn.layers")}
    assert layers == {type(case.make()) for case in CASES.values()}


@each(CASES)
def test_equals_its_equations_with_no_mask(case):
    layer, (tensors, masks) = case.layer(), case.batch(b=2)
    expected = case.expect(layer, tensors, all_real(masks))
    assert_all_close(case.run(layer, tensors, {}), expected)
    assert_close(layer(*tensors, **case.options), expected[0])
    assert layer.compute_output_shape(*(x.shape for x in tensors)) == expected[0].shape


@each(CASES)
def test_padding_anywhere_and_poison_under_it_change_nothing(case):
    """The batch also holds a row with no keys and a row with no queries."""
    layer, (tensors, masks) = case.layer(), case.batch(POISON)
    results, gradients = case.with_gradients(layer, tensors, masks)

    expected = case.expect(layer, tensors, masks)
    assert_all_close(results, expected)
    for result, wanted in zip(arrays(results), expected, strict=True):
        assert not result[wanted == 0].any()
    assert_finite(gradients)
    for slot, gradient in zip(case.form.inputs, arrays(gradients), strict=False):
        assert not gradient[~masks.get(slot.mask_name, np.True_)].any()


@each({name: case for name, case in CASES.items() if case.differentiable})
def test_gradients_equal_the_slope_of_the_equations(case):
    layer, (tensors, masks) = case.layer(), case.batch(b=2, k=5)
    _, gradients = case.with_gradients(layer, tensors, masks)
    rng = np.random.default_rng(0)
    moves = [rng.normal(size=x.shape) for x in tensors]

    def loss(distance):
        moved = [x + distance * move for x, move in zip(tensors, moves, strict=True)]
        return sum(np.sin(x + 1).sum() for x in case.expect(layer, moved, masks))

    slope = sum((g * move).sum() for g, move in zip(arrays(gradients), moves, strict=False))
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-3, abs=1e-3)


@each(CASES)
@pytest.mark.parametrize("masked", [True, False], ids=["masked", "unmasked"])
def test_inputs_of_length_zero(case, masked):
    layer = case.layer()
    for axis in {axis for slot in case.form.inputs for axis in slot.axes}:
        tensors, masks = case.batch(**{"b": 2, "q": 2, axis: 0})
        masks = all_real(masks)
        results, gradients = case.with_gradients(layer, tensors, masks if masked else {})

        assert results[0].shape == layer.compute_output_shape(*(x.shape for x in tensors))
        for result, wanted in zip(arrays(results), case.expect(layer, tensors, masks), strict=True):
            if result.size:
                assert_close(result, wanted)
        assert_finite(gradients)


@each(CASES)
def test_rows_never_mix_when_all_sizes_are_equal(case):
    layer, (tensors, masks) = case.layer(), case.batch(**dict.fromkeys("bqksw", 3))
    expected = case.expect(layer, tensors, masks)
    for x in tensors:
        x[1] = np.nan
    for result, wanted in zip(arrays(case.run(layer, tensors, masks)), expected, strict=True):
        assert_close(result[::2], wanted[::2])


@each(CASES)
def test_masks_flow_from_an_embedding_through_an_lstm_and_on(case):
    tensors, masks = case.batch(b=4, q=3, k=5)
    inputs, encoded, data = [], [], []
    for (slot, width), x in zip(case.slots, tensors, strict=True):
        ids = np.random.default_rng(0).integers(1, 29, x.shape[:-1])
        data.append(ids * masks.get(slot.mask_name, 1))
        inputs.append(keras.Input([None] * len(slot.axes), dtype="int32"))
        x = keras.layers.Embedding(29, width, mask_zero=bool(slot.axes))(inputs[-1])
        is_sequence = len(slot.axes) == 1
        encoded.append(keras.layers.LSTM(width, return_sequences=True)(x) if is_sequence else x)
    layer = case.make()
    results = case.run(layer, encoded, {})
    model = randomise(keras.Model(inputs, [MaskProbe()(results[0]), *encoded, *results]))

    probed, *rest = arrays(model(data))
    assert_all_close(rest[len(data) :], case.expect(layer, rest[: len(data)], masks))
    assert_close(probed, next(iter(masks.values())) if case.form.keeps_mask else -1)


@each(CASES)
@pytest.mark.parametrize("convert", [np.asarray, lambda m: tf.constant(3 * m)], ids=["np", "int"])
def test_a_mask_given_by_hand_replaces_the_implicit_one_and_flows_on(case, convert):
    layer, (tensors, masks) = case.layer(), case.batch(b=4, q=3, k=5)
    misleading = [
        with_mask(tf.constant(x), tf.constant(~masks[slot.mask_name]) if slot.axes else None)
        for slot, x in zip(case.form.inputs, tensors, strict=True)
    ]
    results = case.run(layer, misleading, {name: convert(m) for name, m in masks.items()})

    assert_all_close(results, case.expect(layer, tensors, masks))
    passed_on = next(iter(masks.values())) if case.form.keeps_mask else -1
    assert_close(MaskProbe()(results[0]), passed_on)
    for weights in results[1:]:
        assert_close(MaskProbe()(weights), -1)


@each(CASES)
def test_wrong_masks_are_refused(case):
    layer, (tensors, masks) = case.layer(), case.batch()
    for name, mask in masks.items():
        for wrong, message in [
            (mask[..., 1:], "must have shape"),
            (mask[..., :1], "must have shape"),
            (mask[:1], "must have shape"),
            (mask[:, None], "must have shape"),
            (np.where(mask, 0, -1e9), "floating-point"),
        ]:
            with pytest.raises(ValueError, match=f"`{name}`.*{message}"):
                case.run(layer, tensors, {**masks, name: wrong})


@each(CASES)
def test_wrong_tensors_are_refused(case):
    layer, (tensors, _) = case.layer(), case.batch()
    for i, (slot, x) in enumerate(zip(case.form.inputs, tensors, strict=True)):
        wrongs = [(tf.RaggedTensor.from_tensor(x), "ragged"), (x[:, None, None, None], "shape")]
        wrongs += [(x[..., 1:], "width")] * case.attends  # Without weights any width fits.
        wrongs += [(x[:1], "batch size")] * (len(tensors) > 1)
        for wrong, message in wrongs:
            with pytest.raises(ValueError, match=f"`{slot.name}`.*{message}"):
                case.run(layer, [*tensors[:i], wrong, *tensors[i + 1 :]], {})


@each(ATTENDING)
def test_wrong_settings_are_refused(case):
    for name, value in [("dropout", 1.0), ("dropout", -0.1), ("jit_compile", "on"), ("seed", 0.5)]:
        with pytest.raises(ValueError, match=f"`{name}`.*{name}={value!r}"):
            case.make(**{name: value})


@each(CASES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mixed_precision_is_close_and_survives_large_inputs(case, dtype):
    with policy(f"mixed_{dtype}"):
        layer = case.layer()
    tensors, masks = case.batch(POISON, q=3, k=5)
    large = case.run(layer, [300 * x for x in tensors], masks)
    assert_finite(large)
    assert {x.dtype.name for x in large} == {dtype}

    results, gradients = case.with_gradients(layer, tensors, masks)
    assert_finite(gradients)
    for result, wanted in zip(arrays(results), case.expect(layer, tensors, masks), strict=True):
        # A median, because rounding may tip a hard choice or the edge of a window.
        assert np.median(abs(result - wanted)[wanted != 0]) < 0.01


@each(CASES)
def test_float64_stays_float64(case):
    with policy("float64"):
        layer = case.layer()
    tensors, masks = case.batch(b=4)
    tensors = [x.astype("float64") / 0.9 for x in tensors]
    results = case.run(layer, tensors, masks)
    assert {x.dtype.name for x in results} == {"float64"}
    assert_all_close(results, case.expect(layer, tensors, masks), 1e-11)


@each(CASES)
def test_config_round_trips(case):
    with policy("mixed_bfloat16"):
        layer = case.make(dropout=0.25, seed=3, jit_compile=False)
    config = json.dumps(layer.get_config())
    twin = type(layer).from_config(json.loads(config))
    assert json.dumps(twin.get_config()) == config

    tensors, masks = case.batch(b=2, q=2, k=5)
    with collect_samples():
        first, second = (
            case.run(built(x, *tensors), tensors, masks, training=True) for x in (layer, twin)
        )
    assert_all_close(second, arrays(first), 0)


@each(ATTENDING)
def test_dropout_acts_only_in_training_and_follows_the_seeds(case):
    tensors, masks = case.batch(POISON, q=3)

    def make(global_seed, **settings):
        keras.utils.set_random_seed(global_seed)
        return case.layer(dropout=0.5, **settings)

    layer = make(1)
    layers = [layer, layer, make(1), make(2), make(1, seed=5), make(2, seed=5)]
    with collect_samples():
        outputs = arrays([case.run(x, tensors, masks, training=True)[0] for x in layers])
    first, next_step, same_seed, other_seed, own_seed, same_own_seed = outputs

    expected = case.expect(layer, tensors, masks)
    assert_all_close(case.run(layer, tensors, masks), expected)
    assert_finite(outputs)
    for different in (expected[0], next_step, other_seed):
        assert not np.allclose(first, different, atol=1e-3)
    assert_close(first, same_seed)
    assert_close(own_seed, same_own_seed)
