"""`check_padding` on models as users write them: sound ones pass, and a leak is named."""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops
from light_layers import Pool

from keras_attn import (
    AttentionPooling,
    LuongAttention,
    PositionalEncoding,
    SqueezeExcitation,
    TransformerBlock,
)
from keras_attn.testing import check_padding

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")

RIGHT = np.array([[3, 4, 5, 6, 7], [8, 9, 2, 0, 0], [0, 0, 0, 0, 0]])
LEFT = RIGHT[:, ::-1].copy()
REAL = RIGHT != 0
FLOATS = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")


@pytest.fixture(autouse=True)
def _seed():
    random.seed(0)  # Keras's initializers take their seeds from it.


def embed(ids, **options):
    return layers.Embedding(10, 4, **{"mask_zero": True, **options})(ids)


def on_ids(body, length=None, **options):
    ids = keras.Input((length,), dtype="int32", name="ids")
    return keras.Model(ids, body(embed(ids, **options)))


def pool(x, **given):
    return Pool(name="pool")(x, **given)


def average(x):
    return layers.GlobalAveragePooling1D()(x)


def positions(x):
    steps = layers.Lambda(lambda x: ops.cumsum(ops.ones_like(x[..., 0], "int32"), axis=1))(x)
    return embed(steps, mask_zero=False)


def fixed_positions():
    return FLOATS[:1]


class Mean(keras.Layer):
    def call(self, x):
        return ops.mean(x, axis=1)


class Subclassed(keras.Model):
    def __init__(self, keeps_mask, fixed=False):
        super().__init__()
        self.embed = layers.Embedding(10, 4, mask_zero=True)
        self.pool = Pool(find_mask=False)
        self.keeps_mask, self.fixed = keeps_mask, fixed

    def call(self, ids):
        x = self.embed(ids) + (fixed_positions() if self.fixed else 1.0)
        return self.pool(x, mask=ops.not_equal(ids, 0) if self.keeps_mask else None)


SOUND = {
    "sequence": lambda x: TransformerBlock(2, 4, dropout=0.5)(PositionalEncoding()(x)),
    "the cure": lambda x: AttentionPooling()(PositionalEncoding(learned=True, max_length=5)(x)),
    "found in a nested model": lambda x: keras.Sequential([Pool()])(x * 2),
    "two outputs": lambda x: {"steps": layers.Dense(3)(x), "pooled": pool(x)},
    "weights": lambda x: layers.MultiHeadAttention(1, 2)(x, x, return_attention_scores=True),
    "nested": lambda x: keras.Sequential([layers.Dense(3), layers.GlobalAveragePooling1D()])(x),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes(name):
    check_padding(on_ids(SOUND[name], 5), np.concatenate([RIGHT, LEFT[1:2]]))


def nested_leak(x):
    inner = [layers.Conv1D(4, 1, name="conv"), layers.GlobalAveragePooling1D()]
    return keras.Sequential(inner, name="inner")(x)


def after_keras_attention(x):
    attended = layers.MultiHeadAttention(1, 2, name="attention")(x, x)
    return layers.GRU(2)(layers.Add()([x, attended]), training=False)


LEAKS = {
    "times": (lambda x: average(x * 2), r"operation 'multiply.*by hand.*\n.*GlobalAverage"),
    "Conv1D": (
        lambda x: pool(layers.Conv1D(4, 3, padding="same", name="c")(x)),
        r"layer 'c' \(Conv1D\).*window",
    ),
    "max": (lambda x: layers.GlobalMaxPooling1D(name="m")(x), r"layer 'm' .*AttentionPooling"),
    "mean": (lambda x: ops.mean(x, axis=1), r"operation 'mean.*counts padding"),
    "own layer": (lambda x: Mean(name="mine")(x), r"layer 'mine' \(Mean\).*supports_masking"),
    "nested": (nested_leak, r"layer 'inner/conv'"),
    "before nested": (
        lambda x: keras.Sequential([layers.GlobalAveragePooling1D()])(ops.tanh(x)),
        r"operation 'tanh",
    ),
    "stripped": (after_keras_attention, r"layer 'attention'.*takes the mask off"),
    "second output": (lambda x: [pool(x), ops.sum(x, axis=1)], r"operation 'sum"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_named_with_its_cure(name):
    body, message = LEAKS[name]
    with pytest.raises(AssertionError, match=f"In row 1, .*\nThe mask is lost at the {message}"):
        check_padding(on_ids(body), LEFT if name == "stripped" else RIGHT)


def test_a_mask_that_is_all_true_is_a_lost_one():
    ids = keras.Input((None,), dtype="int32")
    both = layers.Concatenate(name="c")([embed(ids), embed(ids, mask_zero=False)])
    with pytest.raises(AssertionError, match=r"lost at the layer 'c' \(Concatenate\)"):
        check_padding(keras.Model(ids, average(both)), RIGHT)


def test_positions_that_count_the_padding_are_named():
    model = on_ids(lambda x: pool(x + positions(x)))
    check_padding(model, RIGHT)
    with pytest.raises(AssertionError, match=r"joined at the operation 'add.*learned=True"):
        check_padding(model, LEFT)


def test_a_harmless_loss_of_the_mask_is_not_blamed():
    ids = keras.Input((None,), dtype="int32")
    x = embed(ids)
    harmless = pool(x + 1.0, mask=ops.not_equal(ids, 0))
    both = layers.Concatenate()([harmless, layers.GlobalMaxPooling1D(name="max")(x)])
    with pytest.raises(AssertionError, match="lost at the layer 'max'"):
        check_padding(keras.Model(ids, both), RIGHT)


def test_a_valid_convolution_that_shortens_the_steps_is_not_blamed():
    check_padding(on_ids(layers.Conv1D(4, 2)), RIGHT)
    with pytest.raises(AssertionError, match="first changes a result at the layer 'mean'"):
        check_padding(on_ids(lambda x: Mean(name="mean")(layers.Conv1D(4, 2)(x))), RIGHT)


def test_steps_that_a_stride_thins_or_repeats_are_compared_at_their_end():
    check_padding(on_ids(layers.MaxPooling1D(2)), RIGHT)
    check_padding(on_ids(layers.UpSampling1D(2)), np.concatenate([RIGHT, LEFT]))
    with pytest.raises(AssertionError, match=r"changes by.*\n.*AveragePooling1D"):
        check_padding(on_ids(layers.AveragePooling1D(2, padding="same")), RIGHT)
    with pytest.raises(AssertionError, match=r"changes its shape.*\n.*Flatten"):
        check_padding(on_ids(layers.Flatten()), RIGHT)


def test_the_size_of_the_leak_is_reported():
    model = keras.Sequential([layers.Masking(), Mean()])
    with pytest.raises(AssertionError, match="changes by 3 when"):  # 6 alone, and 3 padded.
        check_padding(model, np.array([[[6.0], [0.0]]]))
    check_padding(model, np.array([[[6.0], [0.0]]]), tolerance=0.6)


@pytest.mark.parametrize("length", [None, 5])
def test_an_embedding_that_makes_no_mask_is_named(length):
    model = on_ids(layers.Flatten() if length else pool, length, mask_zero=False, name="words")
    with pytest.raises(AssertionError, match=r"'words' \(Embedding\).*mask_zero=True"):
        check_padding(model, RIGHT)


def test_a_model_of_one_length_is_checked_with_noise():
    flat = on_ids(lambda x: layers.Dense(2)(layers.Flatten(name="flat")(x)), 5)
    with pytest.raises(AssertionError, match=r"(?s)noise.*lost at the layer 'flat'"):
        check_padding(flat, RIGHT)
    with pytest.raises(AssertionError, match=r"lost at the operation 'add"):
        check_padding(on_ids(lambda x: average(x + fixed_positions()), 5), RIGHT)
    check_padding(on_ids(lambda x: pool(x + fixed_positions()), 5), RIGHT)


def test_a_model_of_one_length_with_no_mask_is_not_passed():
    model = keras.Sequential([keras.Input((5, 4)), layers.Flatten(), layers.Dense(1)])
    with pytest.raises(ValueError, match="cannot be checked"):
        check_padding(model, FLOATS * REAL[..., None])


@pytest.mark.parametrize("fixed", [False, True])
def test_a_subclassed_model(fixed):
    check_padding(Subclassed(keeps_mask=True, fixed=fixed), RIGHT)
    with pytest.raises(AssertionError, match="cannot be named"):
        check_padding(Subclassed(keeps_mask=False, fixed=fixed), RIGHT)


def test_floats_are_padded_with_the_value_of_masking():
    series = np.where(REAL[..., None], FLOATS, -1.0)
    series[1, 0] = 0  # A reading, which must stay.
    check_padding(keras.Sequential([layers.Masking(-1.0), layers.GRU(2)]), series)
    with pytest.raises(AssertionError, match=r"'pool'.*No mask reaches it.*Masking"):
        check_padding(keras.Sequential([Pool(name="pool")]), FLOATS * REAL[..., None])


@pytest.mark.parametrize("length", [None, 5])
def test_a_mask_input_marks_the_inputs_beside_it(length):
    x, valid = keras.Input((length, 4), name="x"), keras.Input((length,), dtype="bool", name="ok")
    extra = keras.Input((3,), name="extra")
    batch = {"x": FLOATS, "ok": REAL, "extra": np.eye(3) * 2}
    moved = x + fixed_positions() if length else x

    def model(**given):
        return keras.Model([x, valid, extra], layers.Concatenate()([pool(moved, **given), extra]))

    check_padding(model(mask=valid), batch)
    unused = keras.Model([x, valid, extra], [pool(moved), ops.any(valid, axis=1), extra * 1])
    with pytest.raises(AssertionError, match=r"(?s)'ok' and 'x'.*your mask input"):
        check_padding(unused, batch)


@pytest.mark.parametrize("columns", [3, 4])
def test_a_grid_is_cut_along_both_axes(columns):
    x, valid = keras.Input((None, None, 4)), keras.Input((None, None), dtype="bool")
    batch = [np.stack([FLOATS] * 2)[:, :, :columns], np.ones((2, 3, columns), bool)]
    batch[1][1, :, 2:] = False
    check_padding(keras.Model([x, valid], SqueezeExcitation(2)(x, mask=valid)), batch)
    with pytest.raises(AssertionError, match=r"(?s)In row 1.*run without.*No mask reaches it"):
        check_padding(keras.Model([x, valid], [pool(x), ops.any(valid, axis=(1, 2))]), batch)


def test_segment_ids_and_a_padding_id_of_one_follow_the_mask():
    ids, kinds, mask = (keras.Input((None,), dtype="int32") for _ in range(3))
    x = embed(ids, mask_zero=False) + embed(kinds, mask_zero=False)
    model = keras.Model([ids, kinds, mask], pool(x, mask=mask))
    segments = np.array([[0, 0, 1, 1, 1]] * 3)
    check_padding(model, [np.where(REAL, RIGHT, 1), segments, REAL.astype(int)])


def test_two_texts_are_each_cut_by_their_own_padding():
    first, second = (keras.Input((None,), dtype="int32") for _ in range(2))
    batch = [RIGHT[:2], np.array([[1, 2, 0, 0, 0], [0, 0, 3, 4, 5]])]
    query, memory = embed(first), embed(second)
    check_padding(keras.Model([first, second], LuongAttention()(query, memory)), batch)
    leaky = LuongAttention(find_mask=False)(query, layers.Conv1D(4, 1, name="conv")(memory))
    with pytest.raises(AssertionError, match=r"(?s)In row 0.*lost at the layer 'conv'"):
        check_padding(keras.Model([first, second], leaky), batch)


def test_no_padding_is_an_error_and_real_steps_says_where_it_is():
    model, ids = on_ids(pool), np.where(REAL, RIGHT, 1)
    with pytest.raises(ValueError, match=r"nothing to check.*real_steps"):
        check_padding(model, ids)
    with pytest.raises(AssertionError, match="leaks padding"):
        check_padding(model, ids, real_steps=REAL)
    with pytest.raises(ValueError, match=r"real_steps.*\(3, 4\)"):
        check_padding(model, ids, real_steps=REAL[:, :4])


@pytest.mark.parametrize("inputs", [["a b"], np.array(["a b"]), [[1, 0]]], ids=repr)
def test_what_is_no_batch_of_numbers_is_refused(inputs):
    with pytest.raises(ValueError, match="one padded batch of numbers"):
        check_padding(on_ids(pool), inputs)


def test_the_model_is_left_as_it_was():
    ids = keras.Input(batch_shape=(3, 5), dtype="int32")
    x = layers.BatchNormalization()(embed(ids), training=True)
    model = keras.Model(ids, layers.GRU(2, stateful=True)(x))
    before, config = [ops.convert_to_numpy(x) for x in model.variables], model.get_config()
    check_padding(model, RIGHT)
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(ops.convert_to_numpy(variable), value)
    assert model.get_config() == config
