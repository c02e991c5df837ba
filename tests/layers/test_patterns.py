"""A pattern equals the same mask given whole, which NumPy makes from the table of patterns."""

import contextlib
import dataclasses
from unittest import mock

import keras
import numpy as np
import pytest
from harness import arrays, assert_all_close, assert_close, bits, built, normal, randomise
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_attn as ka
from keras_attn.ops.fast import bands, blocks, layout, packing, paths
from keras_attn.patterns import Causal, Global, Pattern, Prefix, Tiles, Window
from keras_attn.testing import backends
from keras_attn.testing.keras_rules import reloaded

BACKEND = keras.backend.backend()
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="once is enough")


@keras.saving.register_keras_serializable("tests")
class Behind(Pattern):
    """It hides a query from itself, so that some see nothing."""

    def __init__(self, steps):
        self.steps = steps

    def visible(self, query, key):
        return (key < query) & (key >= query - self.steps)


def window(size, dilation=1):
    return Window(
        size, dilation
    ), lambda q, k: (abs(q - k) <= size * dilation) & ((q - k) % dilation == 0)


def tiles(size, shift=0):
    return Tiles(size, shift), lambda q, k: (q - shift) // size == (k - shift) // size


def first(count):
    return Global(count), lambda q, k: (q < count) | (k < count)


def behind(steps):
    return Behind(steps), lambda q, k: np.isin(q - k, range(1, steps + 1))


def both(a, b):
    return a[0] & b[0], lambda q, k: a[1](q, k) & b[1](q, k)


def either(a, b):
    return a[0] | b[0], lambda q, k: a[1](q, k) | b[1](q, k)


SMALL = st.integers(1, 4)
PATTERNS = st.recursive(
    st.one_of(
        st.builds(window, SMALL, st.integers(1, 3)),
        st.builds(tiles, SMALL, st.integers(0, 5)),
        st.builds(first, SMALL),
        st.builds(behind, SMALL),
        st.builds(lambda n: (Prefix(n), lambda q, k: (k <= q) | (k < n)), SMALL),
        st.just((Causal(), lambda q, k: k <= q)),
    ),
    lambda parts: st.builds(both, parts, parts) | st.builds(either, parts, parts),
    max_leaves=3,
)


@contextlib.contextmanager
def by(way):
    """Take this way at the tests' small sizes."""
    with contextlib.ExitStack() as stack:
        if way in ("blocks", "packed"):
            limits = dict.fromkeys(paths.LIMITS, paths.Limits(8, 1200, 6, 6))
            stack.enter_context(mock.patch.dict(paths.LIMITS, limits))
            for module in (blocks, layout):
                stack.enter_context(mock.patch.object(module, "KEY_RUN", 4))
            stack.enter_context(mock.patch("keras_attn.layers.core.placing.KEY_RUN", 4))
        if way == "packed":
            stack.enter_context(mock.patch.dict(packing.LEAST_WORK, eagerly=0))
        if way == "bands":
            for module in (paths, bands):
                stack.enter_context(mock.patch.object(module, "bands_pay", return_value=True))
            stack.enter_context(mock.patch.object(bands, "band_size", return_value=4))
        yield


def pair(pattern, x, **options):
    """A layer with the pattern, and one with its weights and none."""

    def make(**own):
        bias = ka.RelativePositionBias(2)
        return built(
            ka.MultiHeadSelfAttention(
                4, 2, num_key_value_heads=2, position_bias=bias, **own, **options
            ),
            x,
        )

    return make(pattern=pattern), make()


def results(layer, x, **arguments):
    return backends.differentiate(lambda x: [layer(*x, **arguments)], [x], layer.trainable_weights)


@settings(
    max_examples=2 if BACKEND == "jax" else 14, derandomize=True, deadline=None, database=None
)
@given(
    PATTERNS,
    st.sampled_from(["blocks", "bands", "packed", "whole"]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 99),
)
@pytest.mark.slow
def test_any_mix_equals_its_mask_in_outputs_and_gradients(drawn, way, padded, packed, seed):
    (pattern, sees), rng, x = drawn, np.random.default_rng(seed), normal(3, 21, 5, seed=seed)
    real = rng.random((3, 21)) < (0.8 if padded else 1)
    texts = np.sort(rng.integers(0, 3 if packed else 1, real.shape))
    same = texts[:, :, None] == texts[:, None]
    places = (same & real[:, None] & np.tri(21, k=-1, dtype=bool)).sum(-1)
    arguments = {"mask": real if padded else None, "segment_ids": texts if packed else None}
    layer, plain = pair(pattern, x)
    whole = sees(places[:, :, None], places[:, None])
    expected = results(plain, x, attention_mask=whole, **arguments)
    with by(way):
        assert_all_close(results(layer, x, **arguments), arrays(expected), 2e-4)


@pytest.mark.parametrize(
    ("drawn", "shape", "way"),
    [
        (tiles(3, 1), (5, 7), "blocks"),
        pytest.param(window(1), (3, 3, 4), "blocks", marks=on_tensorflow),
        pytest.param(window(1, 2), (4, 5), "packed", marks=on_tensorflow),
    ],
    ids=["swin", "volume", "dilated"],
)
def test_on_a_grid_it_holds_along_every_axis(drawn, shape, way, paths_taken):
    (pattern, sees), x, real = drawn, normal(2, *shape, 5), np.ones((2, *shape), bool)
    real[1, -1] = real[1, ..., -2:] = False
    cells = np.indices(shape).reshape(len(shape), -1)
    layer, plain = pair(pattern, x)
    whole = sees(cells[:, :, None], cells[:, None]).all(0)
    np.testing.assert_array_equal(pattern.mask(shape), whole)
    expected = results(plain, x, mask=real, attention_mask=whole[None])
    with by(way):
        assert_all_close(results(layer, x, mask=real), arrays(expected), 2e-4)
    assert "blocks" in paths_taken


@on_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize(("steps", "xla"), [(None, False), (40, True)], ids=["any length", "xla"])
def test_in_a_graph(steps, xla, paths_taken):
    (pattern, sees), x = either(behind(2), first(1)), normal(2, 40, 5)
    layer, plain = pair(pattern, x)
    with by("blocks"):
        graph = backends.trace(
            lambda x: results(layer, x), [keras.Input((steps, 5))], jit_compile=xla
        )
    whole = sees(*np.indices((40, 40)))
    assert_all_close(graph(x), arrays(results(plain, x, attention_mask=whole[None])), 2e-4)
    assert paths_taken == ["blocks"]


@pytest.mark.skipif(BACKEND == "jax", reason="counts as it runs")
@pytest.mark.parametrize(
    ("pattern", "shape", "texts", "most"),
    [
        (Window(2) | Global(1), (48,), 1, 16),  # Four runs of keys, but for the first block.
        (Behind(2), (48,), 1, 16),
        (None, (48,), 4, 16),
        (Tiles(2), (8, 12), 1, 16),
    ],
    ids=repr,
)
def test_a_block_scores_only_the_keys_that_it_reaches(pattern, shape, texts, most):
    layer, x = ka.MultiHeadSelfAttention(1, pattern=pattern), normal(1, *shape, 2)
    ids = np.arange(48)[None] // 12 if texts > 1 else None
    with by("blocks"), mock.patch.object(paths, "attend", wraps=paths.attend) as attend:
        layer(x, segment_ids=ids)
    keys = [call.args[1].key.shape[2] for call in attend.call_args_list]
    assert len(keys) >= 8
    assert max(keys[2:]) <= most


def test_wiring_a_grid_of_any_size_runs_no_loop(paths_taken):
    """PyTorch infers shapes at 83 by 83 cells, where blocks would take minutes."""
    y = ka.MultiHeadSelfAttention(1, pattern=Tiles(2))(keras.Input((None, None, 2)))
    assert (y.shape, paths_taken) == ((None, None, None, 2), [])


@on_tensorflow
def test_dropout_reaches_only_what_the_pattern_shows():
    layer = ka.MultiHeadSelfAttention(1, pattern=Tiles(4) | Global(1), dropout=0.5, seed=1)
    x = normal(1, 24, 3)
    with by("blocks"):
        _, (slope,) = backends.differentiate(
            lambda x: [layer(x[0], training=True)[:, 4:8]], [x], []
        )
        assert not np.allclose(layer(x, training=True), layer(x))
    assert set(np.flatnonzero(arrays(slope)[0].any(-1))) <= {0, 4, 5, 6, 7}


@pytest.mark.skipif(BACKEND == "jax", reason="compiles each step anew")
@pytest.mark.parametrize(
    "options",
    [{"pattern": Prefix(3)}, {"pattern": [Window(1) | Global(1), Behind(2)], "causal": True}],
    ids=["prefix", "causal"],
)
def test_step_by_step(options):
    x, mask = normal(2, 7, 4), bits("1111111", "0111011")
    stack = built(ka.TransformerStack(2, 2, 3, **options), x)
    expected, cache = stack(x, mask=mask), stack.init_cache(2, 8)
    for piece in (slice(4), 4, slice(5, 7)):
        y, cache = stack.step(x[:, piece], cache, mask=mask[:, piece])
        assert_close(y, expected[:, piece], 1e-4)


@on_tensorflow
def test_a_stack_cycles_through_a_list_also_after_loading():
    cycle = [Window(1) | Global(1), None, Tiles(2, shift=1) & Behind(3)]
    stack = ka.TransformerStack(4, 2, 3, pattern=cycle)
    model, x = randomise(keras.Sequential([keras.Input((None, 4)), stack])), normal(2, 6, 4)
    loaded = reloaded(model)
    assert [repr(block.pattern) for block in loaded.layers[0].blocks] == [
        *("Window(1) | Global(1)", "None", "Tiles(2, shift=1) & Behind(steps=3)"),
        "Window(1) | Global(1)",
    ]
    assert_close(loaded(x), model(x))


class Unregistered(Behind):
    pass


@keras.saving.register_keras_serializable("tests")
class Drawn(Pattern):
    def __init__(self, rule=None):
        self.period = next(PERIODS)

    def visible(self, query, key):
        return query % self.period == key % self.period


PERIODS = iter(range(2, 200))


@on_tensorflow
@pytest.mark.parametrize(
    ("pattern", "message"),
    [(Unregistered(2), "register_keras"), (Drawn(), "another mask"), (Drawn(abs), "function")],
)
def test_what_could_not_be_loaded_is_refused_on_saving(pattern, message, tmp_path):
    layer = ka.MultiHeadSelfAttention(1, pattern=Window(1) | pattern)
    with pytest.raises(ValueError, match=f"cannot be saved.*{message}"):
        keras.Sequential([keras.Input((3, 2)), layer]).save(tmp_path / "model.keras")


class Numbers(Pattern):
    def visible(self, query, key):
        return query - key


@dataclasses.dataclass
class Unhashable(Pattern):
    size: int


def step_through_a_prefix():
    block = built(ka.TransformerBlock(1, 2, pattern=Prefix(3)), normal(1, 2, 2))
    block.step(normal(1, 2, 2), block.init_cache(1, 5))


@on_tensorflow
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Window(0), "`size` must be an integer of at least 1"),
        (lambda: Tiles(2, shift=0.5), "`shift`"),
        (lambda: Window(1) or Global(1), "Combine patterns with"),
        (lambda: ka.TransformerBlock(2, 3, pattern=Causal), "must be a `Pattern`"),
        (lambda: ka.TransformerBlock(2, 3, pattern=[Causal()]), "Only a stack"),
        (lambda: ka.TransformerBlock(2, 3, pattern=Unhashable(1)), "frozen=True"),
        (lambda: ka.TransformerBlock(2, 3, pattern=Prefix(2), causal=True), "Leave it out"),
        (lambda: ka.MultiHeadSelfAttention(1, pattern=Numbers())(normal(1, 2, 2)), "boolean"),
        (step_through_a_prefix, "all at once"),
    ],
)
def test_what_makes_no_sense_is_refused(use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use()


@on_tensorflow
def test_a_pattern_shows_itself():
    pattern = (Window(1) | Global(1)) & Causal()
    assert repr(pattern) == "(Window(1) | Global(1)) & Causal()"
    (image,) = pattern.plot(4).axes[0].images
    np.testing.assert_array_equal(image.get_array(), bits("1000", "1100", "1110", "1011"))
    assert pattern._repr_png_().startswith(b"\x89PNG")
