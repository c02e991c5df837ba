"""A user's own score. The contract holds one in `LuongAttention`; here are the other layers."""

from functools import partial as bind

import keras
import numpy as np
import pytest
import reference as ref
from harness import Case, assert_close, floats, normal
from layer_cases import GROUPED_VALUES, READING_HEADS, decoder, each, scored
from own_scores import Distance

import keras_attn as ka

LOCAL = scored(
    lambda **x: ka.LocalAttention(3, Distance(0.25), mode="predictive", units=19, **x),
    ref.distance,
    align=bind(ref.predictive, window=3),
)
HOLDERS = {
    "local": LOCAL,
    "hard": scored(lambda **x: ka.HardAttention(Distance(0.25), **x), ref.distance, align=ref.best),
    "groups": Case(
        lambda **x: ka.MultiDimensionalAttention(3, Distance(0.25, groups=3), **x),
        GROUPED_VALUES,
        READING_HEADS,
        bind(ref.multi_dimensional, score=ref.distance, groups=3),
    ),
    "decoder": decoder("luong", bind(keras.layers.GRUCell, 23), [ref.gru], LOCAL),
}


@each(HOLDERS)
def test_each_query_layer_takes_it_and_so_does_its_config(case):
    assert case.check("padding", "config") == ["padding", "config"]


def test_the_default_is_a_dot_product():
    layer = ka.LuongAttention(ka.CustomScore())
    assert_close(layer(floats([[np.log(3), 0]]), floats([[[1, 0], [0, 4]]])), [[3 / 4, 1]])


def test_two_layers_share_one_score():
    score, x = Distance(), normal(2, 3, 5)
    first, second = ka.LuongAttention(score), ka.LocalAttention(9, score)
    assert_close(first(x), second(x))
    assert len(score.weights) == 3


def test_prepare_and_attend_equal_the_call_under_mixed_precision():
    layer, x = (
        ka.LuongAttention(Distance(dtype="mixed_float16"), dtype="mixed_float16"),
        normal(2, 3, 5),
    )
    called = layer(x)
    assert_close(layer.attend(x, layer.prepare(x)), called, 0)


def score(**members):
    return type("Mine", (ka.CustomScore,), members)()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Distance, "an instance of your own subclass of `keras_attn.CustomScore`"),
        (lambda: lambda q, k: q @ k, "an instance of your own subclass"),
        (lambda: score(pairwise=lambda self, q, k: q), "`Mine.pairwise` must be a `@staticmethod`"),
        (lambda: score(pairwise=staticmethod(lambda q, k: q[..., :1])), r"gave \(2, 1, 3, 1\)"),
        (
            lambda: score(key_features=lambda self, k: k[..., 1:]),
            "Mine.pairwise` must take.*raised",
        ),
        (lambda: score(query_features=lambda self, q: q[..., 0]), "query_features` must give one"),
        (lambda: score(pairwise_parameters=lambda self: 2.0), "must return a tuple"),
        (lambda: Distance(groups=2), r"to \(2, 1, 3, 5\).*gave \(2, 2, 3, 5\)"),
    ],
)
def test_a_wrong_score_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        ka.LuongAttention(make())(normal(1, 2, 7))


@pytest.mark.parametrize("option", ["units", "max_length"])
def test_options_of_the_named_scores_are_refused(option):
    with pytest.raises(ValueError, match=f"`{option}`"):
        ka.LuongAttention(Distance(), **{option: 3})
