"""Constructors refuse what they cannot use, naming the argument and the value."""

import re
from functools import partial

import keras
import numpy as np
import pytest
from harness import normal

import keras_attn as ka

block = partial(ka.TransformerBlock, num_heads=2, ff_dim=3)
local = partial(ka.LocalAttention, window=2)
memory = partial(ka.RecurrentMemoryAttention, units=2)
structured = partial(ka.StructuredSelfAttention, units=2, hops=3)
multi = partial(ka.MultiDimensionalAttention, groups=2)
heads = partial(ka.MultiHeadSelfAttention, num_heads=6)


def decoder(**options):
    parts = {"cell": keras.layers.GRUCell(2), "attention": ka.LuongAttention()}
    return ka.AttentionDecoder(**{**parts, **options})


SIZES = [
    (ka.BahdanauAttention, "units"),
    (partial(ka.LuongAttention, "concat"), "units"),
    (partial(ka.LuongAttention, "location"), "max_length"),
    (local, "window"),
    (multi, "groups"),
    (partial(ka.MultiHeadCrossAttention, num_heads=2), "num_heads key_dim num_key_value_heads"),
    (heads, "num_heads key_dim window num_key_value_heads"),
    (block, "num_heads ff_dim key_dim window num_key_value_heads"),
    (ka.AttentionPooling, "units groups"),
    (structured, "units hops"),
    (ka.HierarchicalAttention, "units"),
    (memory, "units episodes"),
]


def assert_refused(make, name, value):
    with pytest.raises(ValueError, match=f"`{name}`.*{re.escape(f'{name}={value!r}')}"):
        make(**{name: value})


@pytest.mark.parametrize(("make", "name"), [(m, n) for m, names in SIZES for n in names.split()])
def test_a_size_is_a_whole_number_of_at_least_one(make, name):
    for value in (0, -1, 2.0, True, "2"):
        assert_refused(make, name, value)


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (ka.LuongAttention, "score", "additive"),
        (ka.LuongAttention, "units", 4),
        (ka.LuongAttention, "max_length", 4),
        (ka.LuongAttention, "gate", "yes"),
        (partial(ka.LuongAttention, "location"), "max_length", None),
        (local, "mode", "global"),
        (local, "units", 4),
        (ka.HardAttention, "estimator", "gumbel"),
        (multi, "score", "dot"),
        (multi, "units", 4),
        (heads, "num_key_value_heads", 4),
        (heads, "rotary", "yes"),
        (block, "attention_dropout", 1),
        (block, "epsilon", 0),
        (block, "norm_first", None),
        (structured, "penalty", -1),
        (structured, "penalty", float("nan")),
        (partial(ka.HierarchicalAttention, 2), "encoder", "rnn"),
        (memory, "score", "dot"),
        (memory, "start", "ones"),
        (decoder, "style", "vaswani"),
        (decoder, "coverage_penalty", -1),
        (decoder, "cell", keras.layers.GRU(2)),
        (decoder, "attention", ka.AttentionPooling()),
    ],
)
def test_wrong_options_are_refused(make, name, value):
    assert_refused(make, name, value)


def test_numpy_integers_serve_as_sizes_and_seeds(tmp_path):
    layer = ka.TransformerBlock(np.int64(2), np.int32(3), seed=np.int64(5))
    keras.Sequential([keras.Input((3, 4), 1), layer]).save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").layers[0].seed == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": keras.Input((3,))}, "`mask`.*floating-point"),
        ({"mask": keras.Input((5,), dtype=bool)}, "`mask` must have shape"),
    ],
)
def test_a_functional_model_is_refused_as_it_is_built(options, message):
    with pytest.raises(ValueError, match=message):
        ka.AttentionPooling()(keras.Input((3, 2)), **options)


def test_a_symbolic_ragged_input_and_an_unknown_width_are_refused():
    with pytest.raises(ValueError, match="ragged"):
        ka.AttentionPooling()(keras.Input((None, 2), ragged=True))
    with pytest.raises(ValueError, match="known width"):
        ka.AttentionPooling()(keras.Input((3, None)))


def test_a_mask_may_not_be_a_list():
    with pytest.raises(ValueError, match=r"`mask`.*a list"):
        ka.AttentionPooling()(normal(1, 2, 3), mask=[[True, False]])
