"""The gates on grids. The contract holds them on sequences."""

from functools import partial as bind

import keras
import numpy as np
import pytest
import reference as ref
from harness import arrays, assert_all_close, assert_close, assign, built, floats, normal

import keras_attn as ka
from keras_attn.testing.keras_rules import reloaded

GATES = {
    "squeeze": (bind(ka.SqueezeExcitation, 2), ref.squeeze_excitation),
    "cbam": (bind(ka.CBAM, 2, 3), bind(ref.cbam, kernel_size=3)),
    "skip": (bind(ka.AttentionGate, 3), ref.attention_gate),
}


def with_margins(x):
    """`x` with a line of NaN before and two after, along each axis of places, and its mask."""
    margins = [(0, 0), *[(1, 2)] * (x.ndim - 2)]
    return np.pad(x, [*margins, (0, 0)], constant_values=np.nan), np.pad(x[..., 0] < 99, margins)


@pytest.mark.parametrize("places", [(5, 7), (4, 3, 7)], ids=["image", "volume"])
@pytest.mark.parametrize("name", GATES)
def test_a_grid_gives_the_equations_with_or_without_padding(name, places):
    make, equations = GATES[name]
    inputs = [normal(1, *places, 6), normal(1, *(n // 2 for n in places), 5)][
        : 1 + (name == "skip")
    ]
    layer = built(make(), *inputs)
    expected = [x[None] for x in equations(ref.Weights(layer), *(x[0] for x in inputs))]
    assert_all_close(layer(*inputs, return_attention_scores=True), expected)

    padded, masks = zip(*map(with_margins, inputs), strict=True)
    names = ["skip_mask", "signal_mask"] if name == "skip" else ["mask"]
    found = layer(*padded, **dict(zip(names, masks, strict=True)))
    assert_close(found, np.nan_to_num(with_margins(expected[0])[0]))


def test_a_signal_is_interpolated_between_the_middles_of_its_cells():
    skip, signal = np.ones((1, 4, 1), "float32"), floats([[[0], [4]]])
    gate = built(ka.AttentionGate(1, use_bias=False), skip, signal)
    assign(gate, skip_kernel=0, signal_kernel=1, output_kernel=1)
    assert_close(gate(skip, signal)[0, :, 0], ref.sigmoid(np.array([0, 1, 3, 4])))
    # A signal with no mask lies over the whole skip, padding and all.
    found = gate(skip, signal, skip_mask=np.array([[True, True, False, False]]))
    assert_close(found[0, :, 0], [*ref.sigmoid(np.array([0, 1])), 0, 0])


def test_a_mask_given_by_hand_goes_on_from_a_skip_in_a_functional_model():
    x, mask = keras.Input((3, 1)), keras.Input((3,), dtype=bool)
    gated = ka.AttentionGate(2)(x, x, skip_mask=mask)
    weights = ka.AttentionPooling()(gated, return_attention_scores=True)[1]
    found = keras.Model([x, mask], weights)([normal(1, 3, 1), np.array([[False, True, False]])])
    assert_close(found, [[0, 1, 0]])


def test_a_narrow_gate_after_a_relu_never_starts_dead():
    """With Glorot's start alone, its one hidden unit would be off for half of the seeds."""
    x = abs(normal(2, 8, 8, 16))
    for seed in range(10):
        keras.utils.set_random_seed(seed)
        (gates,) = arrays(ka.SqueezeExcitation()(x, return_attention_scores=True)[1])
        assert (gates[0] != gates[1]).any()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: ka.SqueezeExcitation(0.25), "`ratio` must be an integer"),
        (lambda: ka.CBAM(kernel_size=4), "`kernel_size` must be odd"),
        (lambda: built(ka.CBAM(), normal(1, 2, 3))(normal(1, 2, 2, 3)), "`inputs` must have shape"),
        (lambda: ka.AttentionGate(2)(normal(1, 2, 2, 3), normal(1, 2, 3)), "`signal` must have"),
    ],
)
def test_what_cannot_work_is_refused(use, message):
    with pytest.raises(ValueError, match=message):
        use()


@pytest.mark.parametrize("name", GATES)
def test_channels_first_is_refused_but_a_saved_model_still_opens(name, request):
    x, count = keras.Input((2, 3, 4), 1), 1 + (name == "skip")
    model, images = keras.Model(x, GATES[name][0]()(*[x] * count)), normal(1, 2, 3, 4)
    keras.config.set_image_data_format("channels_first")
    request.addfinalizer(lambda: keras.config.set_image_data_format("channels_last"))
    with pytest.raises(ValueError, match='set_image_data_format\\("channels_last"'):
        GATES[name][0]()(*[x] * count)
    assert_close(reloaded(model)(images), model(images))
